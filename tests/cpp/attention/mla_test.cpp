#include "kernels/mla/mla.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "kernels/gemm/gemm.h"
#include "kernels/mla/prefill.h"
#include "scene.h"

namespace tokenmill {
namespace {

class MlaTest : public SceneTest {
 protected:
  // A scene whose keys and values together take one line of the activations' type.
  static Scene scene_for(const MlaShape& shape, DType dtype, const std::vector<TestSpan>& spans,
                         int page_shift, std::int64_t unused_bytes = 0) {
    return {{{1, 1, shape.line() / 2, shape.visibility}, dtype, false, page_shift, unused_bytes},
            spans};
  }
  LatentCache cache_of(const Scene& scene) const { return {scene.cache.state, fp8_scale_}; }
  std::byte* line_at(const MlaShape& shape, const Scene& scene, std::vector<std::byte>& pool,
                     int span, int position) const {
    const int in_page = position % scene.counts.page_tokens();
    return &pool[scene.offset(span, 0, position - in_page) +
                 in_page * cache_of(scene).line_bytes(shape, scene.settings.dtype)];
  }
  void read_line(const MlaShape& shape, DType dtype, const std::byte* stored, float* line) const {
    const DType latent = fp8_scale_ > 0 ? DType::kFp8 : dtype;
    widen(stored, latent, line, shape.rank);
    for (int i = 0; i < shape.rank && fp8_scale_ > 0; ++i) line[i] *= fp8_scale_;
    widen(stored + shape.rank * size_of(latent), dtype, line + shape.rank, shape.rope_dim);
  }
  // Of one rounding, in the Euclidean norm.
  static double rounding_of(DType dtype) {
    if (dtype == DType::kF32) return 2e-6;
    return dtype == DType::kBF16 ? 1.0 / 256 : 1.0 / 2048;
  }

  void check_caching(const MlaShape& shape, DType dtype, bool interleaved,
                     QueryTemperature temperature = {}) {
    constexpr float kEpsilon = 0.1F;
    const Scene scene = scene_for(shape, dtype, {{0, 3}, {14, 4}, {7, 0}}, 2);
    Batch batch = place(scene);
    batch.positions = batch.cache_index;
    const int line = shape.line();
    const int head = 24 + shape.rope_dim;
    const auto latent = random_values(batch.rows * line, 1, 1, dtype);
    const auto gains = random_values(shape.rank, 2, 1, dtype);
    const auto projected = random_values(batch.rows * shape.heads * head, 3, 1, dtype);
    const auto angles = random_values(batch.rows * shape.rope_dim, 4);
    const CacheLatent op{batch,
                         shape,
                         upload(latent, batch.rows, dtype),
                         upload(gains, 1, dtype),
                         kEpsilon,
                         upload(projected, batch.rows, dtype),
                         upload(angles, batch.rows, DType::kF32),
                         interleaved,
                         poisoned(batch.rows, shape.heads * line, dtype),
                         cache_of(scene),
                         temperature};
    run(op, stream());

    const std::vector<float> queries = download(op.queries);
    const std::vector<float> scaled = download(op.projected);
    std::vector<std::byte> pool = download(batch.pool, batch.pool_bytes);
    for (int row = 0; row < batch.rows; ++row) {
      if (scene.positions[row] < 0) continue;
      const float* values = &latent[row * line];
      const float squares = std::inner_product(values, values + shape.rank, values, 0.0);
      std::vector<float> expected(shape.rank);
      for (int i = 0; i < shape.rank; ++i) {
        expected[i] = values[i] * gains[i] / std::sqrt(squares / shape.rank + kEpsilon);
      }
      const auto expect_rotated = [&](const float* in) {
        const int half = shape.rope_dim / 2;
        const float* cosines = &angles[row * shape.rope_dim];
        for (int i = 0; i < shape.rope_dim; ++i) {
          const int pair = i % half;
          const float low = in[interleaved ? 2 * pair : pair];
          const float high = in[interleaved ? 2 * pair + 1 : pair + half];
          expected.push_back((i < half ? low : high) * cosines[pair] +
                             (i < half ? -high : low) * cosines[half + pair]);
        }
      };
      expect_rotated(values + shape.rank);
      std::vector<float> actual(line);
      std::byte* stored = line_at(shape, scene, pool, scene.row_spans[row], scene.positions[row]);
      read_line(shape, dtype, stored, actual.data());
      std::fill_n(stored, op.cache.line_bytes(shape, dtype), std::byte{0xff});
      for (int i = 0; i < shape.rank && op.cache.fp8(); ++i) {
        // Half a step of FP8, or of its subnormals.
        ASSERT_NEAR(actual[i], expected[i],
                    std::max(std::abs(expected[i]) / 16, fp8_scale_ / 1024));
        actual[i] = expected[i];
      }
      const int rest = head - shape.rope_dim;
      for (int index = row * shape.heads; index < (row + 1) * shape.heads; ++index) {
        expected.insert(expected.end(), &projected[index * head], &projected[index * head + rest]);
        actual.insert(actual.end(), &scaled[index * head], &scaled[index * head + rest]);
        expect_rotated(&projected[index * head + rest]);
        const float* query_end = queries.data() + (index + 1) * line;
        actual.insert(actual.end(), query_end - shape.rope_dim, query_end);
      }
      const int periods = scene.positions[row] / temperature.period;
      for (std::size_t i = line; i < expected.size(); ++i) {
        expected[i] *= 1 + temperature.scale * std::log(1.0F + static_cast<float>(periods));
      }
      ASSERT_LT(relative_error(actual, expected), rounding_of(dtype)) << "row " << row;
    }
    EXPECT_TRUE(pool == scene.pool) << "something else in the cache changed";
  }

  // Fills the cache. Returns its lines by span, from position 0.
  std::vector<std::vector<float>> cache_lines(const MlaShape& shape, Scene& scene) const {
    const DType dtype = scene.settings.dtype;
    const int line = shape.line();
    std::vector<std::vector<float>> lines;
    for (const BatchSpan& span : scene.spans) {
      const auto index = static_cast<int>(lines.size());
      const int end = span.tokens > 0 ? span.start + span.tokens : 0;
      lines.push_back(random_values(end * line, 10 + index, 1, dtype));
      for (int at = shape.visibility.begin(span.start); at < end; ++at) {
        float* values = &lines[index][at * line];
        std::byte* stored = line_at(shape, scene, scene.pool, index, at);
        for (int i = 0; i < shape.rank && fp8_scale_ > 0; ++i) values[i] /= fp8_scale_;
        const DType latent = cache_of(scene).latent_type(dtype);
        narrow(values, stored, latent, shape.rank);
        narrow(values + shape.rank, stored + shape.rank * size_of(latent), dtype, shape.rope_dim);
        read_line(shape, dtype, stored, values);
      }
    }
    return lines;
  }

  void* planned(const Batch& batch, const MlaShape& shape, bool expands) {
    void* plan = poisoned(mla_plan_bytes(batch.rows, stream()) + 1);
    run(PlanMla{batch, shape, expands, plan}, stream());
    return plan;
  }

  // Head h's keys and values are the latent itself, turned by 8 * h places.
  void check_expanded(Scene scene, int chunk) {
    constexpr int kHeads = 3;
    constexpr int kWidth = kExpandedKeyDim + kExpandedValueDim;
    constexpr int kQuery = kExpandedKeyDim + kExpandedRopeDim;
    const MlaShape shape{kHeads, kWidth, kExpandedRopeDim};
    const DType dtype = scene.settings.dtype;
    const auto lines = cache_lines(shape, scene);
    Batch batch = place(scene);
    for (const BatchSpan& span : scene.spans) {
      batch.wide.context += WideSpans::context_of(span.start, span.tokens);
    }
    std::vector<float> turns(kHeads * kWidth * kWidth);
    for (int i = 0; i < kHeads * kWidth; ++i) turns[i * kWidth + (i + i / kWidth * 8) % kWidth] = 1;
    const Matrix expansion = upload(turns, kHeads * kWidth, dtype);
    const auto queries = random_values(batch.rows * kHeads * kQuery, 1, 1, dtype);
    const Matrix placed = upload(queries, batch.rows, dtype);
    AttendExpanded op{
        .batch = batch,
        .heads = kHeads,
        .plan = planned(batch, shape, true),
        .queries = {placed.col_range(0, kExpandedKeyDim), kQuery},
        .rotated_queries = {placed.col_range(kExpandedKeyDim, kExpandedRopeDim), kQuery},
        .softmax_scale = 0.15F,
        .log_sums = poisoned(batch.rows, 4, DType::kF32).col_range(0, kHeads),
        .out = poisoned(batch.rows, kHeads * kExpandedValueDim, dtype)};
    for (; op.first < batch.wide.context; op.first += chunk) {
      const Matrix gathered = poisoned(chunk, shape.line(), dtype);
      op.keys_values = poisoned(chunk, kHeads * kWidth, dtype);
      op.rotated_keys = gathered.col_range(kWidth, kExpandedRopeDim);
      run(GatherLatents{batch, cache_of(scene), op.plan, op.first, gathered}, stream());
      run(
          Gemm{
              .x = {gathered.col_range(0, kWidth)}, .weight = {expansion}, .out = {op.keys_values}},
          stream());
      run(op, stream());
    }

    const std::vector<float> out = download(op.out);
    for (int index = 0; index < batch.rows * kHeads; ++index) {
      const int row = index / kHeads;
      const int span = scene.row_spans[row];
      const float* actual = &out[index * kExpandedValueDim];
      if (span < 0 || scene.spans[span].tokens < WideSpans::kLeastTokens) {
        ASSERT_TRUE(std::isnan(*actual)) << "row " << row << " was written";
        continue;
      }
      if (index % 7 != 0) continue;  // the reference is slow
      const float* query = &queries[index * kQuery];
      const int turn = index % kHeads * 8;
      std::vector<double> sums(kExpandedValueDim);
      double mass = 0;
      for (int at = 0; at <= scene.positions[row]; ++at) {
        const float* line = &lines[span][at * shape.line()];
        const double score =
            std::inner_product(query, query + kExpandedKeyDim, line + turn, 0.0) +
            std::inner_product(query + kExpandedKeyDim, query + kQuery, line + kWidth, 0.0);
        const double weight = std::exp(score * op.softmax_scale);
        mass += weight;
        for (int i = 0; i < kExpandedValueDim; ++i) {
          sums[i] += weight * line[(kExpandedKeyDim + turn + i) % kWidth];
        }
      }
      for (double& sum : sums) sum /= mass;
      ASSERT_LT(relative_error({actual, actual + kExpandedValueDim}, {sums.begin(), sums.end()}),
                2 * rounding_of(dtype))
          << "row " << row << ", head " << index % kHeads << ", chunks of " << chunk;
    }
  }

  void check_attention(const MlaShape& shape, Scene scene, bool expands = false) {
    const DType dtype = scene.settings.dtype;
    SCOPED_TRACE(testing::Message() << shape.heads << " heads of " << shape.line() << ", "
                                    << scene.counts.rows << " rows, " << name_of(dtype));
    const int line = shape.line();
    const auto lines = cache_lines(shape, scene);
    const Batch batch = place(scene);
    const auto queries = random_values(batch.rows * shape.heads * line, 1, 1, dtype);
    const AttendAbsorbed op{batch,
                            shape,
                            upload(queries, batch.rows, dtype),
                            cache_of(scene),
                            2 / std::sqrt(static_cast<float>(line)),
                            poisoned(AttendAbsorbed::kPartialRows,
                                     shape.rank + AttendAbsorbed::kPartialExtra, DType::kF32),
                            poisoned(batch.rows, shape.heads * shape.rank, dtype),
                            planned(batch, shape, expands)};
    run(op, stream());

    const std::vector<float> out = download(op.out);
    for (int index = 0; index < batch.rows * shape.heads; ++index) {
      const int row = index / shape.heads;
      const int position = scene.positions[row];
      if (position < 0) continue;
      if (expands && scene.spans[scene.row_spans[row]].tokens >= WideSpans::kLeastTokens) continue;
      std::vector<double> sums(shape.rank);
      double mass = 0;
      for (int at = shape.visibility.begin(position); at <= position; ++at) {
        const float* key = &lines[scene.row_spans[row]][at * line];
        const double weight = std::exp(
            std::inner_product(key, key + line, &queries[index * line], 0.0) * op.softmax_scale);
        mass += weight;
        for (int i = 0; i < shape.rank; ++i) sums[i] += weight * key[i];
      }
      for (double& sum : sums) sum /= mass;
      const float* actual = &out[index * shape.rank];
      // The GPU rounds the softmax's weights as well as the result.
      ASSERT_LT(relative_error({actual, actual + shape.rank}, {sums.begin(), sums.end()}),
                2 * rounding_of(dtype))
          << "row " << row << ", head " << index % shape.heads;
    }
  }

  float fp8_scale_ = 0;
};
TM_TEST_ON_EACH_DEVICE(MlaTest);

TEST_P(MlaTest, NormalisesRotatesAndCaches) {
  for (const DType dtype : activation_types()) {
    check_caching({5, 512, 64}, dtype, true);
    check_caching({3, 40, 24}, dtype, false, {0.3F, 5});
  }
}

TEST_P(MlaTest, MultipliesEachHeadByItsOwnWeightEitherWayRound) {
  constexpr int kHeads = 3;
  constexpr int kGap = 8;  // values between the heads of x
  for (const DType dtype : activation_types()) {
    for (const auto& [rows, inputs, outputs] :
         {std::tuple{70, 24, 136}, {70, 328, 40}, {7, 328, 40}, {5, 120, 72}, {1, 512, 128}}) {
      const auto x = random_values(rows * kHeads * (inputs + kGap), 1, 1, dtype);
      const auto weight = random_values(kHeads * inputs * outputs, 2, 1, dtype);
      for (const bool transposed : {false, true}) {
        const int weight_rows = transposed ? inputs : outputs;
        const Matrix out = poisoned(rows, kHeads * outputs, dtype);
        run(HeadGemm{kHeads,
                     {upload(x, rows, dtype).col_range(0, inputs), inputs + kGap},
                     {upload(weight, kHeads * weight_rows, dtype).row_range(0, weight_rows),
                      inputs * outputs},
                     transposed,
                     {out.col_range(0, outputs), outputs}},
            stream());
        std::vector<float> expected;
        for (int index = 0; index < rows * kHeads; ++index) {
          const float* own = &weight[index % kHeads * inputs * outputs];
          for (int o = 0; o < outputs; ++o) {
            double sum = 0;
            for (int i = 0; i < inputs; ++i) {
              sum += x[index * (inputs + kGap) + i] *
                     own[transposed ? i * outputs + o : o * inputs + i];
            }
            expected.push_back(static_cast<float>(sum));
          }
        }
        EXPECT_LT(relative_error(download(out), expected), rounding_of(dtype))
            << inputs << " inputs, transposed " << transposed;
      }
    }
  }
}

// With few rows a GPU cuts the long contexts into parts.
TEST_P(MlaTest, DecodesAtFullWidth) {
  const MlaShape shape{16, 512, 64};
  for (const DType dtype : activation_types()) {
    check_attention(shape, scene_for(shape, dtype, {{0, 1}, {700, 1}, {9, 0}, {63, 2}}, 6));
  }
}

// MiniCPM3's, GLM-4.7-Flash's, Mistral Small 4's and Kimi K2's.
TEST_P(MlaTest, AttendsAtPublishedSizes) {
  for (const MlaShape shape :
       {MlaShape{40, 256, 32}, {20, 512, 64}, {32, 256, 64}, {64, 512, 64}}) {
    check_attention(shape, scene_for(shape, DType::kBF16, {{on_gpu() ? 900 : 9, 1}, {0, 3}}, 6));
  }
}

TEST_P(MlaTest, MixesPromptsAndDecodingWithAnyNumberOfHeads) {
  for (const int heads : {3, 20}) {
    const MlaShape shape{heads, 40, 16};
    check_attention(shape, scene_for(shape, DType::kF16, {{0, 100}, {300, 1}, {45, 37}}, 2));
    check_attention(shape, scene_for(shape, DType::kF16, {{5000, 1}}, 4));
  }
}

TEST_P(MlaTest, DecodesMoreRowsThanTheGpuHasBlocks) {
  const MlaShape shape{2, 16, 8};
  std::vector<TestSpan> spans{{20000, 1}};
  for (int i = 0; i < 600; ++i) spans.push_back({i * 37 % 450, i == 300 ? 70 : 1});
  for (const bool expands : {false, true}) {
    check_attention(shape, scene_for(shape, DType::kBF16, spans, 4), expands);
  }
}

TEST_P(MlaTest, ExpandsWideSpansAChunkAtATime) {
  if (on_gpu() && !prefers_expanded(stream())) GTEST_SKIP() << "it needs a Hopper GPU";
  const MlaShape shape{1, kExpandedKeyDim + kExpandedValueDim, kExpandedRopeDim};
  const std::vector<TestSpan> spans{{40, 1}, {0, 130}, {9, 63}, {330, 64}, {5, 0}, {100, 290}};
  check_expanded(scene_for(shape, DType::kBF16, spans, 4), 1280);
  check_expanded(scene_for(shape, DType::kF16, spans, 6), 384);
}

TEST_P(MlaTest, KeepsLatentsInFp8) {
  fp8_scale_ = 1.0F / 16;
  for (const DType dtype : activation_types()) {
    check_caching({5, 512, 64}, dtype, true);
    check_caching({3, 48, 24}, dtype, false);
    for (const MlaShape shape : {MlaShape{16, 512, 64}, {3, 48, 8, {75}}}) {
      check_attention(shape, scene_for(shape, dtype, {{0, 1}, {300, 1}, {9, 0}, {63, 2}}, 4));
    }
  }
  if (on_gpu() && !prefers_expanded(stream())) return;
  const MlaShape shape{1, kExpandedKeyDim + kExpandedValueDim, kExpandedRopeDim};
  check_expanded(scene_for(shape, DType::kBF16, {{40, 1}, {100, 70}}, 4), 128);
}

TEST_P(MlaTest, KeepsToAWindowPastFourGigabytes) {
  const MlaShape shape{2, 136, 8, 75};
  check_attention(shape,
                  scene_for(shape, DType::kBF16, {{70, 9}, {333, 1}}, 3, std::int64_t{1} << 32));
}

}  // namespace
}  // namespace tokenmill

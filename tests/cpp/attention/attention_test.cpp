#include "kernels/attention/attention.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <random>

#include "kernels/attention/rope_attention.h"
#include "kernels/gemm/gemv.h"
#include "scene.h"
#include "tokenmill/error.h"

namespace tokenmill {
namespace {

// A head's queries, keys or values at a position are a stretch of one table, so they depend on the
// sequence and not on the batch.
class HeadTable {
 public:
  HeadTable(std::uint64_t seed, float deviation, DType dtype)
      : values_(random_values(kStarts + kMaxHeadDim, seed, deviation, dtype)) {}

  const float* at(int sequence, int head, int position) const {
    return &values_[mix_bits((std::uint64_t{1} * sequence * 1024 + head) << 32 | position) %
                    kStarts];
  }

  // Gives every stretch of 64 values the largest magnitude 448 / 64, and FP8's precision.
  void fit_fp8() {
    for (std::size_t i = 0; i < values_.size(); ++i) {
      float value = i % 64 == 0 ? kFp8Max : 64 * values_[i];
      std::byte code{};
      narrow(&value, &code, DType::kFp8, 1);
      widen(&code, DType::kFp8, &value, 1);
      values_[i] = value / 64;
    }
  }

 private:
  static constexpr int kStarts = 8191;
  std::vector<float> values_;
};

struct AttentionCase : SceneSettings {
  bool fp8_out = false;
  float query_deviation = 2;
  bool fp8_queries = false;  // FP8 holds them exactly, when scaled to their largest
  Scaling fp8_scaling = Scaling::kTensor;
  bool short_contexts = false;
  float softcap = 0;
  bool alibi = false;
  bool sinks = false;
  // If positive, each sequence repeats five tokens of text and a bidirectional image of this many.
  int image_tokens = 0;

  // As in `SegmentRow`.
  int image_end(int position) const {
    const int period = 5 + image_tokens;
    return position % period < 5 ? 0 : (position / period + 1) * period;
  }
};

float slope_of(int head) { return std::exp2(-1.3F * static_cast<float>(head % 8 + 1)); }
// From negligible to most of the weight of a short context.
float sink_of(int head) { return static_cast<float>(head * 5 % 11) - 3; }

constexpr float kOutScale = 0.01F;

// A scene with its cache filled, and the answer in double precision.
class AttentionScene : public Scene {
 public:
  AttentionScene(const AttentionCase& test, const std::vector<TestSpan>& test_spans)
      : Scene(test, test_spans),
        test_(test),
        queries_(1, test.query_deviation, test.dtype),
        kv_(2, test.fp8_cache ? 40 : 1, cache.dtype) {
    if (test.fp8_queries) queries_.fit_fp8();
    for (int span = 0; span < counts.span_count; ++span) {
      if (spans[span].tokens == 0) continue;
      const int first = test.shape.visibility.begin(spans[span].start) & -counts.page_tokens();
      for (int at = first; at < spans[span].start + spans[span].tokens; ++at) {
        for (int part = 0; part < 2 * test.shape.kv_heads; ++part) {
          narrow(kv_.at(sequences[span], part, at), &pool[offset(span, part, at)], cache.dtype,
                 test.shape.head_dim);
        }
      }
    }
  }

  int width() const { return settings.shape.heads * settings.shape.head_dim; }
  float softmax_scale() const { return 1 / std::sqrt(static_cast<float>(settings.shape.head_dim)); }

  // [rows, width() + 8], NaN where there is no query.
  std::vector<float> queries(int rows) const {
    const std::int64_t size = settings.shape.head_dim;
    const std::int64_t stride = width() + 8;
    std::vector<float> values(rows * stride, NAN);
    for (int row = 0; row < counts.rows; ++row) {
      for (int head = 0; head < settings.shape.heads && positions[row] >= 0; ++head) {
        std::copy_n(query(row, head), size, &values[row * stride + head * size]);
      }
    }
    return values;
  }

  // The largest relative error of a row. Past a budget, rows are sampled; all must be finite.
  double worst_error(const std::vector<float>& out, double budget) const {
    double work = 0;
    for (const int position : positions) {
      work += 1.0 * width() * (position + 1 - settings.shape.visibility.begin(position));
    }
    const auto every = static_cast<std::uint64_t>(work / budget) + 1;
    double worst = 0;
    int checked = 0;
    for (int row = 0; row < counts.rows; ++row) {
      if (positions[row] < 0) continue;
      const auto first = out.begin() + std::int64_t{row} * width();
      const std::vector<float> actual(first, first + width());
      const bool sampled = checked++ == 0 || mix_bits(row) % every == 0;
      worst = std::max(worst, relative_error(actual, sampled ? expected(row) : actual));
    }
    return worst;
  }

 private:
  const float* query(int row, int head) const {
    return queries_.at(sequences[row_spans[row]], 512 + head, positions[row]);
  }

  std::vector<float> expected(int row) const {
    const AttentionShape& shape = settings.shape;
    const int sequence = sequences[row_spans[row]];
    const int first = shape.visibility.begin(positions[row]);
    const BatchSpan& span = spans[row_spans[row]];
    const int end =
        std::clamp(test_.image_end(positions[row]), positions[row] + 1, span.start + span.tokens);
    std::vector<float> out;
    for (int head = 0; head < shape.heads; ++head) {
      const int kv_head = head / (shape.heads / shape.kv_heads);
      const float* own = query(row, head);
      std::vector<double> sums(shape.head_dim);
      double total = test_.sinks ? std::exp(sink_of(head)) : 0;
      for (int at = first; at < end; ++at) {
        const float* key = kv_.at(sequence, kv_head, at);
        const float* value = kv_.at(sequence, shape.kv_heads + kv_head, at);
        double score = 0;
        for (int i = 0; i < shape.head_dim; ++i) score += double{own[i]} * key[i];
        score *= softmax_scale() * cache.key_scale;
        if (test_.softcap > 0) score = test_.softcap * std::tanh(score / test_.softcap);
        if (test_.alibi) score -= slope_of(head) * static_cast<double>(positions[row] - at);
        const double weight = std::exp(score);
        total += weight;
        for (int i = 0; i < shape.head_dim; ++i) sums[i] += weight * value[i];
      }
      for (const double sum : sums) {
        out.push_back(static_cast<float>(sum * cache.value_scale / total));
      }
    }
    return out;
  }

  AttentionCase test_;
  HeadTable queries_;
  HeadTable kv_;
};

class AttentionTest : public SceneTest {
 protected:
  PagedAttention prepare(const AttentionCase& test, const AttentionScene& scene) {
    Batch batch = place(scene);
    batch.short_contexts = test.short_contexts;
    if (test.image_tokens > 0) {
      std::vector<SegmentRow> rows;
      for (const int position : scene.positions)
        rows.push_back({.image_end = test.image_end(position)});
      batch.segment_rows = upload(rows);
    }
    const Scaling scaling = test.fp8_out ? test.fp8_scaling : Scaling::kNone;
    const auto per_head = [&](bool wanted, float (*value_of)(int)) -> const float* {
      std::vector<float> values(test.shape.heads);
      for (int head = 0; head < test.shape.heads; ++head) values[head] = value_of(head);
      return wanted ? upload(values) : nullptr;
    };
    return {batch,
            test.shape,
            upload(scene.queries(batch.rows), batch.rows, test.dtype).col_range(0, scene.width()),
            scene.cache,
            scene.softmax_scale(),
            poisoned(attention_workspace_bytes(batch, test.shape, stream())),
            output(batch.rows, scene.width(), test.dtype, scaling, kOutScale),
            false,
            {test.softcap, per_head(test.alibi, slope_of), per_head(test.sinks, sink_of)},
            test.image_tokens > 0};
  }

  // As two layers do: the second finds the workspace as the first left it.
  void launch(const PagedAttention& op) {
    run(op.plan(), stream());
    for (int layer = on_gpu() ? 0 : 1; layer < 2; ++layer) {
      if (layer == 1) {
        const Matrix& out = op.out.values;
        stream().fill(out.data, 0xff, out.rows * out.stride * size_of(out.dtype));
      }
      run(op, stream());
    }
  }

  double error_of(const PagedAttention& op, const AttentionScene& scene) {
    return scene.worst_error(scaled_values(op.out), on_gpu() ? 1e8 : 2e6);
  }

  double error_of(const AttentionCase& test, const std::vector<TestSpan>& spans) {
    const AttentionScene scene(test, spans);
    const PagedAttention op = prepare(test, scene);
    launch(op);
    return error_of(op, scene);
  }

  // Twice the worst rounding of one value: the GPU rounds the softmax's weights as well.
  static double tolerance(const AttentionCase& test) {
    if (test.fp8_out) return 1.0 / 16;
    if (test.dtype == DType::kF32) return 2e-5;
    return test.dtype == DType::kBF16 ? 1.0 / 128 : 1.0 / 1024;
  }

  void check(const AttentionCase& test, const std::vector<TestSpan>& spans) {
    const AttentionShape& shape = test.shape;
    EXPECT_LT(error_of(test, spans), tolerance(test))
        << shape.heads << "/" << shape.kv_heads << " heads of " << shape.head_dim << ", window "
        << shape.visibility.window << ", pages of " << (1 << test.page_shift) << ", "
        << name_of(test.dtype) << (test.fp8_cache ? ", FP8 cache" : "")
        << (test.fp8_out ? ", FP8 out" : "") << ", cap " << test.softcap << ", queries of "
        << test.query_deviation;
  }

  // In each kernel that takes these heads, and in a context that blocks share.
  void check_everywhere(AttentionCase test) {
    check(test, mixed());
    if (on_gpu()) check(test, {{5000, 1}, {3000, 3}, {900, 700}});
    test.short_contexts = true;
    check(test, {{0, 1}, {300, 2}});
  }

  // Decodes, drafts, an ended sequence, a fresh prompt and later chunks, short and long.
  static std::vector<TestSpan> mixed() {
    return {{0, 1},   {63, 1},  {64, 1},  {700, 1},  {90, 0},  {126, 4},
            {451, 7}, {0, 150}, {77, 13}, {190, 70}, {600, 20}};
  }
};

TEST_P(AttentionTest, DecodesOneToken) {
  for (const int position : {0, 5, 200, 1500}) check({{.shape = {8, 2, 128}}}, {{position, 1}});
}

TEST_P(AttentionTest, ReadsOnePrompt) {
  for (const bool fp8 : {false, true}) {
    for (const int size : {64, 128}) {
      for (const int tokens : {17, 128, 333}) {
        check({{.shape = {4, 1, size}, .fp8_cache = fp8}}, {{0, tokens}});
      }
    }
  }
}

TEST_P(AttentionTest, TakesEveryType) {
  for (const DType dtype : activation_types()) {
    for (const int size : {64, 128}) {
      for (const bool fp8_cache : {false, true}) {
        for (const bool fp8_out : {false, true}) {
          check({{{4, 1, size}, dtype, fp8_cache}, fp8_out}, mixed());
        }
      }
    }
  }
}

TEST_P(AttentionTest, QuantisesHeadsOf128AsGroups) {
  AttentionCase test{{{6, 2, 128}}, true};
  test.fp8_scaling = Scaling::kGroup;
  check(test, mixed());
  test.short_contexts = true;
  check(test, {{70, 2}, {300, 1}});
}

// The batch's word on its contexts is only a hint, so one of them is long.
TEST_P(AttentionTest, AttendsForFewRowsWithShortContexts) {
  for (const int size : {64, 128}) {
    for (const int group : {1, 3, 8}) {
      for (const bool fp8 : {false, true}) {
        AttentionCase test{{{2 * group, 2, size, group == 3 ? 37 : 0},
                            group == 1 ? DType::kF16 : DType::kBF16,
                            fp8,
                            fp8 ? 4 : 6},
                           fp8 && group == 8};
        test.short_contexts = true;
        check(test, {{0, 1}, {9, 0}});
        check(test, {{511, 3}});
        check(test, {{on_gpu() ? 9000 : 90, 1}, {200, 1}});
      }
    }
  }
}

TEST_P(AttentionTest, TakesEveryGroupSize) {
  for (const int group : {1, 2, 3, 7, 8, 12}) check({{.shape = {2 * group, 2, 64}}}, mixed());
  check({{.shape = {71, 1, 64}}}, {{500, 1}, {0, 9}, {600, 2}});
}

TEST_P(AttentionTest, TakesEveryHeadSize) {
  for (const int size : {8, 16, 24, 40, 80, 96, 112, 136, 192, 256}) {
    check({{.shape = {4, 2, size}}}, mixed());
    if (size % 16 == 0) check({{.shape = {4, 2, size}, .fp8_cache = true}, true}, mixed());
  }
}

TEST_P(AttentionTest, TakesEveryPageSizeAndWindow) {
  for (int shift = 2; shift <= 8; ++shift) {
    for (const int window : {0, 1, 37, 450}) {
      const bool fp8 = (shift + window) % 2 == 1;
      check({{{4, 1, shift % 3 == 0 ? 128 : 64, window}, DType::kBF16, fp8, shift}}, mixed());
    }
  }
}

TEST_P(AttentionTest, TakesHeadsOf512) {
  check_everywhere({{{16, 2, 512}}});
  check_everywhere({{{3, 1, 512, 100}, DType::kF16, false, 4}});
  check_everywhere({{{8, 4, 512}, DType::kBF16, true, 2}, true});
  check({{{2, 1, 512}, DType::kBF16, false, 8}, true}, mixed());
}

TEST_P(AttentionTest, KeepsToChunks) {
  check_everywhere({{{5, 1, 128, {64, 64}}}});
  check_everywhere({{{4, 2, 64, {20, 32}}, DType::kF16, true, 4}});
  check_everywhere({{{2, 1, 128, {0, 1024}}}});
}

TEST_P(AttentionTest, CountsASinkOnce) {
  for (const int size : {64, 128, 256, 512}) {
    AttentionCase test{{{6, 2, size, size == 128 ? 37 : 0}, DType::kBF16, size == 128}};
    test.sinks = true;
    check_everywhere(test);
  }
}

// Scores far below a cap and far above it, and a cap whose powers no type holds.
TEST_P(AttentionTest, CapsScores) {
  for (const auto& [cap, deviation] :
       {std::pair{50.0F, 4.0F}, {50.0F, 40.0F}, {200.0F, 40.0F}, {1.5F, 2.0F}}) {
    for (const int size : {64, 128, 256, 512}) {
      if (!on_gpu() && size > 64) break;
      AttentionCase test{{{4, 2, size}, DType::kBF16, size == 64}, false, deviation};
      test.softcap = cap;
      test.sinks = size == 512;
      check_everywhere(test);
    }
  }
}

TEST_P(AttentionTest, AddsAlibi) {
  for (const int size : {64, 112, 128, 256}) {
    AttentionCase test{{{6, size == 64 ? 6 : 2, size}, DType::kF16, size == 128}};
    test.alibi = true;
    test.sinks = size == 64;
    check_everywhere(test);
  }
}

// Spans begin and end inside images, which are shorter and longer than a tile and than a window.
TEST_P(AttentionTest, SeesImagesWhole) {
  for (const auto& [shape, fp8, image_tokens] : {std::tuple{AttentionShape{2, 1, 64}, false, 9},
                                                 {{2, 1, 96, {100}}, true, 280},
                                                 {{3, 1, 128}, false, 280},
                                                 {{2, 1, 256, {100}}, false, 280},
                                                 {{2, 1, 256}, true, 70},
                                                 {{2, 1, 512}, false, 280},
                                                 {{2, 1, 512, {30}}, true, 70}}) {
    AttentionCase test{{shape, DType::kBF16, fp8, fp8 ? 4 : 6}};
    test.image_tokens = image_tokens;
    test.softcap = shape.head_dim == 96 ? 30 : 0;
    check(test, mixed());
    if (on_gpu()) check(test, {{3000, 20}, {280, 300}});
    test.short_contexts = true;
    check(test, {{0, 1}, {300, 4}});
  }
}

TEST_P(AttentionTest, SeesImagesWholeInALongFp8Context) {
  AttentionCase test{{{8, 2, 128}, DType::kBF16, true}, true};
  test.fp8_queries = true;
  test.fp8_scaling = Scaling::kGroup;
  test.image_tokens = 256;
  const AttentionScene scene(test, {{5000, 3}, {4100, on_gpu() ? 900 : 2}});
  PagedAttention op = prepare(test, scene);
  op.batch.wide.longest = 5000;
  launch(op);
  EXPECT_LT(error_of(op, scene), tolerance(test));
}

TEST_P(AttentionTest, KeepsImagesCausalUnlessAsked) {
  AttentionCase test;
  test.image_tokens = 40;
  const AttentionScene causal({}, mixed());
  PagedAttention op = prepare(test, causal);
  op.bidirectional_images = false;
  launch(op);
  EXPECT_LT(error_of(op, causal), tolerance(test));
}

TEST_P(AttentionTest, FollowsScoresThatKeepRising) {
  for (const bool fp8 : {false, true}) {
    check({{{4, 1, 128}, DType::kF16, fp8}, false, 12}, mixed());
  }
}

TEST_P(AttentionTest, AddressesPastFourGigabytes) {
  for (const bool fp8 : {false, true}) {
    check({{{4, 1, 128}, DType::kBF16, fp8, 6, (std::int64_t{1} << 32) - 65536}}, mixed());
  }
}

TEST_P(AttentionTest, LeavesAnEmptyBatchAlone) {
  const AttentionScene scene({}, {{5, 0}, {0, 0}});
  PagedAttention op = prepare({}, scene);
  op.batch.max_span_tokens = 1;
  launch(op);
  EXPECT_THAT(download(op.out.values), testing::Each(testing::IsNan()));
}

TEST_P(AttentionTest, ReplaysAGraphWithOtherLengths) {
  const AttentionCase test{{.shape = {6, 2, 64}}};
  const PagedAttention op = prepare(test, {test, {{2000, 1}, {300, 90}, {900, 3}, {5, 1}}});
  const auto graph = stream().capture([&] { launch(op); });
  for (const std::vector<TestSpan>& spans : std::vector<std::vector<TestSpan>>{
           {{3, 1}}, {{0, 60}, {1100, 30}}, {{10, 0}, {800, 1}, {1500, 2}}}) {
    const AttentionScene scene(test, spans);
    replace(op.batch, scene);
    const Matrix queries = upload(scene.queries(op.batch.rows), op.batch.rows, test.dtype);
    stream().copy(op.queries.data, queries.data, queries.bytes());
    stream().replay(*graph);
    EXPECT_LT(error_of(op, scene), tolerance(test));
  }
}

TEST_P(AttentionTest, HandlesRandomBatches) {
  std::mt19937 random(7);
  const auto below = [&](int bound) { return static_cast<int>(random() % bound); };
  for (int round = 0; round < (on_gpu() ? 24 : 6); ++round) {
    const int kv_heads = 1 + below(4);
    const AttentionShape shape{kv_heads * (1 + below(5)), kv_heads, 64 << below(2),
                               below(3) == 0 ? 1 + below(900) : 0};
    std::vector<TestSpan> spans(1 + below(on_gpu() ? 30 : 4));
    for (TestSpan& span : spans) span = {below(2 << below(11)), below(2 << below(8))};
    check({{shape, below(2) == 0 ? DType::kBF16 : DType::kF16, below(2) == 0, 2 + below(7)}},
          spans);
  }
}

// More spans than the planner has threads, and more work than the GPU has blocks.
TEST_P(AttentionTest, HandlesLargeBatches) {
  if (!on_gpu()) GTEST_SKIP() << "the CPU has no limit to pass";
  std::vector<TestSpan> spans(1100);
  for (int i = 0; i < std::ssize(spans); ++i) {
    spans[i] = i % 100 == 7 ? TestSpan{i, 300} : TestSpan{i * 37 % 500, 1};
  }
  for (const bool fp8 : {false, true}) {
    check({{.shape = {8, 2, 64}, .fp8_cache = fp8}}, spans);
    check({{.shape = {16, 4, 128}, .fp8_cache = fp8}}, {{0, 1500}, {9000, 600}, {3000, 1}});
  }
}

// Wide tiles are longer in the line of work than narrow ones, and blocks end anywhere in them.
TEST_P(AttentionTest, SplitsWideSpansAmongNarrowOnes) {
  if (!on_gpu()) GTEST_SKIP() << "the CPU splits no context";
  for (const int decodes : {1, 9, 70}) {
    std::vector<TestSpan> spans{{2900, 5}, {1350, 16}, {4000, 23}};
    for (int i = 0; i < decodes; ++i) spans.push_back({500 + 61 * i, 1});
    check({{.shape = {8, 2, 64}, .fp8_cache = decodes == 9}}, spans);
    spans.push_back({100, 40 * decodes});  // and the prompt kernel takes some of the SMs
    check({{.shape = {8, 2, 64}, .fp8_cache = decodes != 9}}, spans);
  }
}

TEST_P(AttentionTest, Fp8StaysAccurateOverLongContexts) {
  const AttentionCase test{{{4, 1, 64}, DType::kF16, true}, false, 1};
  for (const int tokens : {1, on_gpu() ? 1600 : 2}) {
    const double at_2k = error_of(test, {{2048 - tokens, tokens}});
    EXPECT_LT(at_2k, tolerance(test));
    EXPECT_LT(error_of(test, {{65536 - tokens, tokens}}), 2 * at_2k) << tokens << " tokens";
  }
}

TEST_P(AttentionTest, ReadsPromptsWithHeadsOf256) {
  for (const bool fp8 : {false, true}) {
    check({{{6, 1, 256}, DType::kBF16, fp8, fp8 ? 6 : 4}, fp8}, {{0, 333}, {500, 1}, {130, 77}});
    check({{{4, 2, 256, 90}, DType::kF16, fp8}}, {{100, 200}});
  }
}

// Queries that FP8 holds exactly leave the products of FP8 queries no more room than the others.
TEST_P(AttentionTest, MultipliesLongContextsInFp8) {
  for (const int page_shift : {4, 6}) {
    AttentionCase test{{{8, 2, 128}, DType::kBF16, true, page_shift}};
    test.fp8_queries = true;
    const AttentionScene scene(test, {{5000, 3}, {0, 150}, {4100, on_gpu() ? 900 : 2}});
    PagedAttention op = prepare(test, scene);
    op.batch.wide.longest = 5000;
    ASSERT_TRUE(op.may_round_queries());
    launch(op);
    EXPECT_LT(error_of(op, scene), tolerance(test));
  }
}

// Each query is drawn to one key, anywhere among 32,768, and must come back with that key's value.
TEST_P(AttentionTest, RetrievesOneKeyOfALongFp8Context) {
  constexpr int kContext = 32768;
  constexpr int kSize = 128;
  const AttentionShape shape{4, 1, kSize};
  const int tokens = on_gpu() ? 2048 : 1;
  Scene scene({shape, DType::kBF16, true}, {{kContext - tokens, tokens}});
  const std::vector<float> kv = random_values(2 * kContext * kSize, 5, 40, DType::kFp8);
  for (int i = 0; i < 2 * kContext; ++i) {
    narrow(&kv[i * kSize], &scene.pool[scene.offset(0, i % 2, i / 2)], DType::kFp8, kSize);
  }
  Batch batch = place(scene);
  batch.wide.longest = kContext;
  const auto needle = [&](int index) {
    return &kv[mix_bits(index) % (kContext - tokens) * 2 * kSize];
  };
  std::vector<float> queries = random_values(batch.rows * shape.heads * kSize, 6, 0.3F);
  for (int i = 0; i < std::ssize(queries); ++i) queries[i] += needle(i / kSize)[i % kSize] / 16;
  const PagedAttention op{batch,
                          shape,
                          upload(queries, batch.rows, DType::kBF16),
                          scene.cache,
                          1 / std::sqrt(float{kSize}),
                          poisoned(attention_workspace_bytes(batch, shape, stream())),
                          {poisoned(batch.rows, shape.heads * kSize, DType::kBF16)}};
  launch(op);
  const std::vector<float> out = download(op.out.values);
  for (int index = 0; index < tokens * shape.heads; ++index) {
    std::vector<float> value(needle(index) + kSize, needle(index) + 2 * kSize);
    for (float& element : value) element *= scene.cache.value_scale;
    const auto first = out.begin() + index * kSize;
    ASSERT_LT(relative_error({first, first + kSize}, value), 0.05) << "query " << index;
  }
}

TEST_P(AttentionTest, GivesTheSameBitsHoweverAPromptIsCut) {
  if (on_gpu()) GTEST_SKIP() << "the GPU splits work by the batch";
  for (const int window : {0, 50}) {
    const auto live_rows = [&](int page_shift, const std::vector<TestSpan>& spans) {
      const AttentionCase test{{{6, 2, 40, window}, DType::kF32, false, page_shift}};
      const AttentionScene scene(test, spans);
      const PagedAttention op = prepare(test, scene);
      launch(op);
      std::vector<float> out = download(op.out.values);
      std::erase_if(out, [](float value) { return std::isnan(value); });
      return out;
    };
    const std::vector<float> whole = live_rows(6, {{0, 200, 0}});
    ASSERT_EQ(whole.size(), 200 * 6 * 40);
    EXPECT_EQ(whole, live_rows(2, {{0, 1, 0}, {1, 70, 0}, {71, 1, 0}, {72, 3, 0}, {75, 125, 0}}));
  }
}

TEST_P(AttentionTest, RefusesWhatItCannotRun) {
  const PagedAttention good = prepare({}, {{}, {{0, 1}}});
  const auto refuses = [&](const char* words, const auto& spoil) {
    PagedAttention op = good;
    spoil(op);
    EXPECT_THAT([&] { run(op, stream()); },
                testing::ThrowsMessage<InvalidArgument>(testing::HasSubstr(words)));
  };
  refuses("3 KV heads", [](PagedAttention& op) { op.shape.kv_heads = 3; });
  refuses("head size is 60", [](PagedAttention& op) { op.shape.head_dim = 60; });
  refuses("float16 KV cache", [](PagedAttention& op) { op.cache.dtype = DType::kF16; });
  refuses("static scale", [](PagedAttention& op) { op.out.values.dtype = DType::kFp8; });
  refuses("softmax scale", [](PagedAttention& op) { op.softmax_scale = 0; });
  refuses("head size is 264", [](PagedAttention& op) { op.shape.head_dim = 264; });
}

TM_TEST_ON_EACH_DEVICE(AttentionTest);

// The newest token is in a warp's first slice or a later one, and at either end of it.
TEST_P(AttentionTest, NormalisesRotatesAndCachesAsTheSeparateOpDoes) {
  constexpr int kDim = 128;
  for (const auto& [dtype, shape, spans] :
       {std::tuple{DType::kBF16, AttentionShape{16, 2, kDim},
                   std::vector<TestSpan>{{0, 1}, {47, 1}, {528, 1}, {1100, 1}}},
        {DType::kF16, {3, 3, kDim, {100}}, {{333, 1}, {7, 0}, {9, 1}}}}) {
    AttentionCase test{{shape, dtype, false, 4}};
    test.short_contexts = true;
    const AttentionScene scene(test, spans);
    const int rows = scene.counts.rows;
    const auto random = [&](int count, int cols, int seed, DType type) {
      return upload(random_values(std::int64_t{count} * cols, seed, 1, type), count, type);
    };
    // Of the live rows: the output, and then the keys and values in the cache.
    const auto results = [&](bool fused) {
      RopeAndAttention op{.attention = prepare(test, scene)};
      PagedAttention& attention = op.attention;
      const AttentionShape& heads = attention.shape;
      op.rope = {.batch = attention.batch,
                 .shape = heads,
                 .qkv = random(rows, (heads.heads + 2 * heads.kv_heads) * kDim, 1, test.dtype),
                 .angles = random(rows, kDim, 2, DType::kF32),
                 .query_norm = random(1, kDim, 3, test.dtype),
                 .key_norm = random(1, kDim, 4, test.dtype),
                 .epsilon = 0.5F,
                 .cache = scene.cache};
      attention.queries = op.rope.qkv.col_range(0, scene.width());
      run(attention.plan(), stream());
      if (fused && (!on_gpu() || has_gemv(stream()))) {
        run(op, stream());
      } else {
        run(op.rope, stream());
        run(attention, stream());
      }
      std::vector<std::vector<float>> all;
      for (int row = 0; row < rows; ++row) {
        if (scene.positions[row] < 0) continue;
        all.push_back(download(attention.out.values.row_range(row, 1)));
        for (int part = 0; part < 2 * heads.kv_heads; ++part) {
          const std::int64_t at = scene.offset(scene.row_spans[row], part, scene.positions[row]);
          all.push_back(download(Matrix{attention.batch.pool + at, test.dtype, 1, kDim}));
        }
      }
      return all;
    };
    const auto fused = results(true);
    const auto separate = results(false);
    for (std::size_t i = 0; i < fused.size(); ++i) {
      EXPECT_LT(relative_error(fused[i], separate[i]), 1.0 / 256) << i;
    }
  }
}

}  // namespace
}  // namespace tokenmill

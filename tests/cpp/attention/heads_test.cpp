#include "kernels/attention/heads.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "scene.h"

namespace tokenmill {
namespace {

struct HeadsCase : SceneSettings {
  int key_dim = shape.head_dim;
  int value_dim = key_dim;
  int rotated = key_dim;
  HeadRules rules{};
  int norm_rows = 0;  // 0: no norm; 1: a shared weight; more: one for each head
  bool norm_bias = false;
  bool summed_by_ranks = false;
};

double mean_square(const float* values, int count) {
  return std::inner_product(values, values + count, values, 0.0) / count;
}

// A head's way through `PrepareHeads`, by its definition.
struct HeadReference {
  static constexpr float kEpsilon = 0.1F;

  void normalise(std::vector<float>& x, int head, double of_all) const {
    if (test.norm_rows == 0) return;
    const int size = test.key_dim;
    const double mean = std::accumulate(x.begin(), x.end(), 0.0) / size;
    for (float& value : x) value -= static_cast<float>(test.rules.layer_norm ? mean : 0);
    const double own = test.rules.norms_span_heads ? of_all : mean_square(x.data(), size);
    const int line = test.norm_rows > 1 ? head : (head < test.shape.heads ? 0 : test.shape.heads);
    for (int i = 0; i < size; ++i) {
      x[i] = static_cast<float>(x[i] / std::sqrt(own + kEpsilon) * gains[line * size + i]);
      if (test.norm_bias) x[i] += biases[line * size + i];
    }
  }

  std::vector<float> operator()(const float* row, const float* angles, int head,
                                int position) const {
    const HeadRules& rules = test.rules;
    const auto [heads, kv_heads, width, visibility] = test.shape;
    const int value = head - heads - kv_heads;
    const float* keys = row + heads * test.key_dim;
    const float* values = rules.columns == KvColumns::kKeys ? keys : keys + kv_heads * test.key_dim;
    const float* from = value < 0 ? row + head * test.key_dim : values + value * test.value_dim;
    std::vector<float> x(from, from + (value < 0 ? test.key_dim : test.value_dim));
    const double of_all = head < heads ? mean_square(row, heads * test.key_dim)
                                       : mean_square(keys, kv_heads * test.key_dim);
    if (value < 0 && !rules.norms_follow_rope) normalise(x, head, of_all);
    for (float& it : x) it = rules.clip > 0 ? std::clamp(it, -rules.clip, rules.clip) : it;
    for (int i = 0, half = test.rotated / 2; i < half && value < 0; ++i) {
      float& low = x[rules.interleaved ? 2 * i : i];
      float& high = x[rules.interleaved ? 2 * i + 1 : i + half];
      std::tie(low, high) = std::pair{low * angles[i] - high * angles[half + i],
                                      high * angles[i] + low * angles[half + i]};
    }
    if (value < 0 && rules.norms_follow_rope) normalise(x, head, of_all);
    double factor = 1;
    if (value >= 0 && rules.value_epsilon > 0) {
      factor /= std::sqrt(mean_square(x.data(), test.value_dim) + rules.value_epsilon);
    }
    const auto [scale, period, offset] = rules.temperature;
    if (head < heads)
      factor += scale * std::log(1 + std::floor((position + offset + 0.0) / period));
    for (float& it : x) it *= static_cast<float>(factor);
    x.resize(width);
    return x;
  }

  HeadsCase test;
  // For each query head, and then each key head.
  int parameters = (test.shape.heads + test.shape.kv_heads) * test.key_dim;
  std::vector<float> gains = random_values(parameters, 2, 1, test.dtype);
  std::vector<float> biases = random_values(parameters, 3, 1, test.dtype);
};

class HeadsTest : public SceneTest {
 protected:
  // A head has too few values for the mean.
  static double worst_rounding(DType dtype) { return 1.75 * rounding(dtype); }

  void set_norms(PrepareHeads& op, const HeadReference& reference) {
    const HeadsCase& test = reference.test;
    const int heads = test.shape.heads;
    const auto share = [&](const std::vector<float>& values, Matrix& queries, Matrix& keys) {
      const Matrix all = upload(values, heads + test.shape.kv_heads, test.dtype);
      queries = all.row_range(0, test.norm_rows > 1 ? heads : 1);
      keys = all.row_range(heads, test.norm_rows > 1 ? test.shape.kv_heads : 1);
    };
    if (test.norm_rows > 0) share(reference.gains, op.base.query_norm, op.base.key_norm);
    if (test.norm_bias) share(reference.biases, op.query_bias, op.key_bias);
    if (!test.summed_by_ranks) return;
    op.mean_squares = poisoned(op.base.qkv.rows, 2, DType::kF32);
    run(MeanSquares{{op.normed_part(0), op.normed_part(1)}, 1, op.mean_squares}, stream());
  }

  void check(const HeadsCase& test) {
    const auto [heads, kv_heads, width, visibility] = test.shape;
    SCOPED_TRACE(testing::Message() << "heads of " << test.key_dim << ", " << test.rotated);
    const Scene scene(test, {{0, 3}, {61, 6}, {7, 0}, {200, 1}});
    Batch batch = place(scene);
    batch.positions = batch.cache_index;
    const int cols = (heads + kv_heads) * test.key_dim + kv_heads * test.value_dim;
    const auto qkv = random_values(batch.rows * cols, 1, 1, test.dtype);
    const auto angles = random_values(batch.rows * test.rotated, 4);
    const HeadReference reference{test};
    PrepareHeads op{.base = {.batch = batch,
                             .shape = test.shape,
                             .qkv = upload(qkv, batch.rows, test.dtype),
                             .angles = {upload(angles), DType::kF32, batch.rows, test.rotated},
                             .epsilon = HeadReference::kEpsilon,
                             .cache = scene.cache},
                    .key_dim = test.key_dim,
                    .value_dim = test.value_dim,
                    .rules = test.rules};
    op.queries =
        test.key_dim == width ? op.base.qkv : poisoned(batch.rows, heads * width, test.dtype);
    set_norms(op, reference);
    run(op, stream());

    const std::vector<float> queries = download(op.queries);
    std::vector<std::byte> pool = download(batch.pool, batch.pool_bytes);
    for (int index = 0; index < batch.rows * op.head_count(); ++index) {
      const int row = index / op.head_count();
      const int head = index % op.head_count();
      const int position = scene.positions[row];
      if (position < 0) continue;
      std::vector<float> actual(width);
      if (head < heads) {
        std::copy_n(&queries[row * op.queries.cols + head * width], width, actual.begin());
      } else {
        std::byte* stored = &pool[scene.offset(scene.row_spans[row], head - heads, position)];
        widen(stored, scene.cache.dtype, actual.data(), width);
        std::fill_n(stored, scene.row_bytes(), std::byte{0xff});
        const bool is_key = head < heads + kv_heads;
        for (float& value : actual)
          value *= is_key ? scene.cache.key_scale : scene.cache.value_scale;
      }
      const auto expected =
          reference(&qkv[row * cols], &angles[row * test.rotated], head, position);
      ASSERT_LT(relative_error(actual, expected),
                worst_rounding(head < heads ? test.dtype : scene.cache.dtype))
          << "row " << row << ", head " << head;
    }
    EXPECT_TRUE(pool == scene.pool) << "something else in the cache changed";
  }
};

TEST_P(HeadsTest, RotatesAnyEvenWidthInHalvesOrPairs) {
  for (const auto& [size, rotated] : {std::pair{8, 2}, {80, 20}, {96, 22}, {256, 254}, {512, 6}}) {
    for (const bool interleaved : {false, true}) {
      HeadsCase test{{{5, 1, size}, DType::kF16}};
      test.rotated = rotated;
      test.rules.interleaved = interleaved;
      test.norm_rows = 1;
      check(test);
    }
  }
}

TEST_P(HeadsTest, NormalisesInEveryWay) {
  for (const DType dtype : activation_types()) {
    HeadsCase test{{{6, 2, 40}, dtype}};
    test.rotated = 10;
    test.rules = {.layer_norm = true, .norms_follow_rope = true, .clip = 1.5F};
    test.norm_rows = 6;
    test.norm_bias = true;
    check(test);
  }
  for (const bool summed_by_ranks : {false, true}) {
    HeadsCase test{{{40, 8, 128}, DType::kF16}};
    test.rules = {.norms_span_heads = true, .clip = 1.5F, .temperature = {0.3F, 21, 1}};
    test.norm_rows = 40;
    test.summed_by_ranks = summed_by_ranks;
    check(test);
  }
}

TEST_P(HeadsTest, TakesValuesFromKeysOrCachesNothing) {
  for (const KvColumns columns : {KvColumns::kKeysAndValues, KvColumns::kKeys, KvColumns::kNone}) {
    for (const int size : {256, 512}) {
      HeadsCase test{{{4, 2, size}, DType::kBF16, columns == KvColumns::kKeysAndValues}};
      test.rules = {.columns = columns, .value_epsilon = 0.2F};
      test.norm_rows = 1;
      check(test);
    }
  }
}

TEST_P(HeadsTest, PadsNarrowHeadsWithZeros) {
  for (const bool fp8 : {false, true}) {
    check({{{3, 3, 112}, DType::kF16, fp8}, 100});
    check({{{4, 2, 192}, DType::kF16, fp8}, 192, 128, 64});
  }
}

TEST_P(HeadsTest, UnpadsGatesAndNormalisesResults) {
  constexpr int kRows = 3;
  constexpr int kHeads = 6;
  constexpr int kSize = 100;
  constexpr int kPadded = 112;
  constexpr DType kType = DType::kF16;
  const auto in = random_values(kRows * kHeads * kPadded, 1, 1, kType);
  const auto weight = random_values(kHeads * kSize, 2, 1, kType);
  const std::vector<float> squares{0.5F, 2, 7};
  for (const bool per_head : {false, true}) {
    const int cols = per_head ? kHeads : kHeads * kSize;
    const auto gates = random_values(kRows * cols, 3, 12, kType);
    const FinishHeads op{.heads = kHeads,
                         .in = upload(in, kRows, kType),
                         .factor = 0.7F,
                         .gate = upload(gates, kRows, kType),
                         .softplus = per_head,
                         .mean_squares = upload(squares, kRows, DType::kF32),
                         .weight = per_head ? Matrix{} : upload(weight, 1, kType),
                         .epsilon = 0.1F,
                         .out = poisoned(kRows, kHeads * kSize, kType)};
    run(op, stream());
    std::vector<float> expected;
    for (int i = 0; i < kRows * kHeads * kSize; ++i) {
      const double gate = gates[per_head ? i / kSize : i];
      const double normed =
          weight[i % (kHeads * kSize)] / std::sqrt(squares[i / (kHeads * kSize)] + 0.1);
      const double factor = per_head ? std::log1p(std::exp(gate)) : normed / (1 + std::exp(-gate));
      expected.push_back(static_cast<float>(0.7 * factor * in[i / kSize * kPadded + i % kSize]));
    }
    EXPECT_LT(relative_error(download(op.out), expected), rounding(kType));
  }
}

TM_TEST_ON_EACH_DEVICE(HeadsTest);

}  // namespace
}  // namespace tokenmill

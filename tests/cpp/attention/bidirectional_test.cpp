#include "kernels/attention/bidirectional.h"

#include <cmath>
#include <numeric>
#include <utility>

#include "scene.h"

namespace tokenmill {
namespace {

struct SegmentsCase {
  int heads = 2;
  int kv_heads = 2;
  int head_dim = 64;
  int window = 0;
  bool biased = false;
  std::vector<TestSpan> segments{{0, 1}, {0, 65}, {0, 0}, {0, 16}, {0, 33}};
};

class BidirectionalTest : public SceneTest {
 protected:
  static constexpr int kBuckets = 7;

  // With inert rows of NaN between the segments.
  void set_up(const SegmentsCase& test, DType dtype) {
    scene_.emplace(SceneSettings{{1, 1, 8}}, test.segments);
    const int rows = scene_->counts.rows;
    width_ = (test.heads + 2 * test.kv_heads) * test.head_dim;
    qkv_ = random_values(rows * width_, 1, 1.5F, dtype);
    for (int row = 0; row < rows; ++row) {
      if (scene_->row_spans[row] < 0) std::fill_n(&qkv_[row * width_], width_, NAN);
    }
    op_ = {.batch = place(*scene_),
           .heads = test.heads,
           .kv_heads = test.kv_heads,
           .head_dim = test.head_dim,
           .window = test.window,
           .softmax_scale = 1 / std::sqrt(static_cast<float>(test.head_dim)),
           .qkv = upload(qkv_, rows, dtype),
           .out = poisoned(rows, test.heads * test.head_dim, dtype)};
    if (!test.biased) return;
    table_ = random_values(kBuckets * test.heads, 2, 2);
    std::vector<std::int32_t> buckets(2 * RelativeBias::kReach + 1);
    for (int i = 0; i < std::ssize(buckets); ++i) buckets[i] = i % kBuckets;
    op_.bias = {upload(table_, kBuckets, DType::kF32), upload(buckets)};
  }

  // Appends one query's result, by the definition.
  void attend(const BatchSpan& span, int query, int head, std::vector<float>& out) const {
    const int size = op_.head_dim;
    const int kv_head = head * op_.kv_heads / op_.heads;
    const auto at = [&](int token, int index) {
      return &qkv_[(span.first_row + token) * width_ + index * size];
    };
    std::vector<double> sums(size);
    double total = 0;
    for (int key = 0; key < span.tokens; ++key) {
      if (op_.window > 0 && std::abs(key - query) >= op_.window) continue;
      double score = std::inner_product(at(query, head), at(query, head) + size,
                                        at(key, op_.heads + kv_head), 0.0) *
                     op_.softmax_scale;
      const int bucket = (std::clamp(key - query, -128, 128) + 128) % kBuckets;
      if (op_.bias.table.present()) score += table_[bucket * op_.heads + head];
      const double weight = std::exp(score);
      const float* value = at(key, op_.heads + op_.kv_heads + kv_head);
      for (int i = 0; i < size; ++i) sums[i] += weight * value[i];
      total += weight;
    }
    for (const double sum : sums) out.push_back(static_cast<float>(sum / total));
  }

  std::vector<float> result_of(const BatchSpan& span) {
    return download(op_.out.row_range(span.first_row, span.tokens));
  }

  void expect_matches(const SegmentsCase& test, DType dtype) {
    set_up(test, dtype);
    run(op_, stream());
    for (const BatchSpan& span : scene_->spans) {
      if (span.tokens == 0) continue;
      std::vector<float> expected;
      for (int i = 0; i < span.tokens * test.heads; ++i) {
        attend(span, i / test.heads, i % test.heads, expected);
      }
      // A GPU also rounds the softmax's weights.
      EXPECT_LT(relative_error(result_of(span), expected), (on_gpu() ? 2 : 1) * rounding(dtype))
          << span.tokens << " tokens, heads of " << test.head_dim << ", window " << test.window;
    }
  }

  std::optional<Scene> scene_;
  int width_ = 0;
  std::vector<float> qkv_;
  std::vector<float> table_;
  BidirectionalAttention op_;
};
TM_TEST_ON_EACH_DEVICE(BidirectionalTest);

TEST_P(BidirectionalTest, TakesEachHeadSizeAndType) {
  const std::vector<DType> types = activation_types();
  for (const int size : {8, 32, 64, 72, 80, 128}) {
    const DType dtype = types[size / 8 % types.size()];
    expect_matches({.heads = 4, .head_dim = size}, dtype);
    // Hopper has another kernel for short segments.
    if (on_gpu()) expect_matches({.head_dim = size, .segments = {{0, 64}, {0, 5}}}, dtype);
  }
}

// More segments than a warp has lanes, and several tasks for each SM of an H100.
TEST_P(BidirectionalTest, SharesManySegmentsAmongBlocks) {
  if (!on_gpu()) GTEST_SKIP() << "the CPU has one way for all sizes";
  std::vector<TestSpan> segments{{0, 700}, {0, 128}, {0, 0}, {0, 129}};
  for (int i = 0; i < 70; ++i) segments.push_back({0, i * 37 % 150});
  expect_matches({.heads = 6, .head_dim = 32, .segments = segments}, DType::kF16);
  expect_matches({.heads = 4, .head_dim = 72, .window = 70, .segments = segments}, DType::kBF16);
}

TEST_P(BidirectionalTest, RotatesEachLayoutOfPairsInLiveRows) {
  struct Layout {
    int pairs;
    bool interleaved;
    bool split;
  };
  const DType dtype = activation_types().back();
  for (const auto [pairs, interleaved, split] :
       {Layout{36, false, false}, {36, false, true}, {16, false, true}, {8, true, false}}) {
    set_up({.head_dim = 72}, dtype);
    const int rows = op_.batch.rows;
    std::vector<float> expected = random_values(rows * width_, 4, 1, dtype);
    const std::vector<float> angles = random_values(rows * 2 * pairs, 5);
    const Matrix qkv = upload(expected, rows, dtype);
    run(RotateHeads{op_.batch, qkv.col_range(0, op_.value_column(0)), 72,
                    upload(angles, rows, DType::kF32), interleaved, split},
        stream());
    const int gap = interleaved ? 1 : split ? pairs / 2 : pairs;
    for (int i = 0; i < rows * 4 * pairs; ++i) {
      const int row = i / (4 * pairs);
      const int pair = i % pairs;
      if (scene_->row_spans[row] < 0) continue;
      float* x = &expected[row * width_ + i / pairs % 4 * 72 + pair / gap * 2 * gap + pair % gap];
      const float cosine = angles[row * 2 * pairs + pair];
      const float sine = angles[(row * 2 + 1) * pairs + pair];
      x[gap] = std::exchange(*x, *x * cosine - x[gap] * sine) * sine + x[gap] * cosine;
    }
    EXPECT_LT(relative_error(download(qkv), expected), rounding(dtype)) << pairs << " pairs";
  }
}

TEST_P(BidirectionalTest, TakesWindowsAndARelativeBiasOverLongSegments) {
  for (const int window : {0, 1, 9, 65}) {
    expect_matches({.heads = window == 9 ? 2 : 1,
                    .kv_heads = 1,
                    .head_dim = 16,
                    .window = window,
                    .biased = window < 10,
                    .segments = {{0, 7}, {0, window > 0 ? 530 : 260}, {0, 64}}},
                   activation_types().back());
  }
}

TEST_P(BidirectionalTest, NoOtherSegmentChangesABitEvenWithNan) {
  const DType dtype = activation_types().back();
  set_up({.head_dim = 72, .window = 20}, dtype);
  run(op_, stream());
  const BatchSpan span = scene_->spans[4];
  const std::vector<float> together = result_of(span);
  const auto own = qkv_.begin() + span.first_row * width_;
  const std::vector<float> values(own, own + span.tokens * width_);

  set_up({.head_dim = 72, .window = 20, .segments = {{0, 3}, {0, span.tokens}, {0, 70}}}, dtype);
  std::ranges::fill(qkv_, NAN);
  std::ranges::copy(values, &qkv_[3 * width_]);
  op_.qkv = upload(qkv_, op_.batch.rows, dtype);
  run(op_, stream());
  EXPECT_EQ(result_of(scene_->spans[1]), together);
}

}  // namespace
}  // namespace tokenmill

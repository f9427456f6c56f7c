#include "kernels/gemm/gemm_rope.h"
#include "kernels/gemm/gemv.h"

#include <algorithm>
#include <cmath>

#include "scene.h"

namespace tokenmill {
namespace {

class RopeTest : public SceneTest {
 protected:
  static constexpr float kFactor = 1.25F;
  static constexpr float kEpsilon = 0.1F;

  static std::vector<float> frequencies_for(int size) {
    std::vector<float> frequencies(size / 2);
    for (int i = 0; i < size / 2; ++i) {
      frequencies[i] = static_cast<float>(std::pow(500000.0, -2.0 * i / size));
    }
    return frequencies;
  }

  static void rotate(std::vector<float>& head, int position, const std::vector<float>& gains,
                     const std::vector<float>& frequencies) {
    double squares = 0;
    for (const float value : head) squares += double{value} * value;
    const double scale = 1 / std::sqrt(squares / static_cast<double>(head.size()) + kEpsilon);
    const auto normal = [&](std::size_t i) {
      return gains.empty() ? head[i] : head[i] * scale * gains[i];
    };
    const std::size_t half = frequencies.size();
    for (std::size_t i = 0; i < half; ++i) {
      const double angle = static_cast<float>(position) * frequencies[i];
      const double low = normal(i) * kFactor;
      const double high = normal(i + half) * kFactor;
      head[i] = static_cast<float>(low * std::cos(angle) - high * std::sin(angle));
      head[i + half] = static_cast<float>(high * std::cos(angle) + low * std::sin(angle));
    }
    for (std::size_t i = 2 * half; i < head.size(); ++i) head[i] = static_cast<float>(normal(i));
  }

  static double rounding_of(DType dtype) {
    if (dtype == DType::kF32) return 1e-6;
    if (dtype == DType::kFp8) return 1.0 / 16;
    return dtype == DType::kBF16 ? 1.0 / 256 : 1.0 / 2048;
  }

  // A GEMM whose result is exactly `qkv`: each row of x picks out one column of the weight.
  Gemm gemm_giving(std::vector<float>& qkv, const Matrix& out, DType operands) {
    int inputs = on_gpu() && out.rows <= 16 ? 528 : 48;  // enough for a GPU to split
    if (as_gemv_) inputs = 128;
    const std::vector<float> weight = random_values(out.cols * inputs, 4, 1, operands);
    std::vector<float> x(out.rows * inputs);
    for (std::int64_t row = 0; row < out.rows; ++row) {
      const std::int64_t input = row * 389 % inputs;
      x[row * inputs + input] = 1;
      for (int col = 0; col < out.cols; ++col)
        qkv[row * out.cols + col] = weight[col * inputs + input];
    }
    Gemm gemm{.x = {upload(x, out.rows, as_gemv_ ? out.dtype : operands)},
              .weight = {upload(weight, out.cols, operands)},
              .out = {out}};
    if (operands != DType::kFp8) return gemm;
    if (as_gemv_) {
      gemm.weight = {gemm.weight.values, Scaling::kTensor, upload(std::vector<float>{1})};
      return gemm;
    }
    gemm.x = {gemm.x.values, Scaling::kTensor, upload(std::vector<float>{4})};
    gemm.weight = {gemm.weight.values, Scaling::kTensor, upload(std::vector<float>{0.25F})};
    return gemm;
  }

  // With `operands`, as the epilogue of a GEMM of that type, by default large enough to fill an
  // H100.
  void check(SceneSettings settings, bool normalise, std::optional<DType> operands = {},
             int unrotated = 0, std::vector<TestSpan> spans = {}) {
    settings.shape.visibility.window = 4;  // so that far positions take few pages
    const AttentionShape& shape = settings.shape;
    SCOPED_TRACE(testing::Message() << "heads of " << shape.head_dim << ", "
                                    << name_of(settings.dtype) << ", FP8 " << settings.fp8_cache);
    if (spans.empty()) spans = {{0, 9}, {61, 6}, {7, 0}, {130001, operands && on_gpu() ? 1100 : 2}};
    const Scene scene(settings, spans);
    Batch batch = place(scene);
    std::vector<std::int32_t> turns = scene.positions;  // apart from where the rows are cached
    for (std::int32_t& turn : turns) turn ^= turn < 0 ? 0 : 21;
    batch.rope_positions = upload(turns);
    const int size = shape.head_dim;
    const int heads = shape.heads + 2 * shape.kv_heads;
    auto qkv = random_values(std::int64_t{batch.rows} * heads * size, 1, 1, settings.dtype);
    const std::vector<float> frequencies = frequencies_for(size - unrotated);
    const std::vector<float> gains[2] = {random_values(normalise ? size : 0, 2, 1, settings.dtype),
                                         random_values(normalise ? size : 0, 3, 1, settings.dtype)};
    const RopeAndCache op{batch,
                          shape,
                          upload(qkv, batch.rows, settings.dtype),
                          poisoned(batch.rows, size - unrotated, DType::kF32),
                          normalise ? upload(gains[0], 1, settings.dtype) : Matrix{},
                          normalise ? upload(gains[1], 1, settings.dtype) : Matrix{},
                          kEpsilon,
                          scene.cache};
    run(RopeAngles{batch, upload(frequencies), kFactor, op.angles}, stream());
    if (as_gemv_) {
      const Gemm gemm = gemm_giving(qkv, op.qkv, operands.value_or(settings.dtype));
      run(Gemv{.x = {gemm.x.values}, .weight = gemm.weight, .out = gemm.out, .rope = op}, stream());
    } else if (operands) {
      const GemmAndRope both{gemm_giving(qkv, op.qkv, *operands), op};
      if (on_gpu() && !can_fuse(both, stream())) GTEST_SKIP() << "no fused kernel on this GPU";
      run(both, stream());
    } else {
      run(op, stream());
    }

    const std::vector<float> rotated = download(op.qkv);
    std::vector<std::byte> pool =
        download(batch.pool + settings.unused_bytes, std::ssize(scene.pool));
    for (int index = 0; index < batch.rows * heads; ++index) {
      const int row = index / heads;
      const int part = index % heads - shape.heads;
      const int position = scene.positions[row];
      if (position < 0) continue;
      const std::int64_t first = std::int64_t{index} * size;
      std::vector<float> expected(qkv.begin() + first, qkv.begin() + first + size);
      std::vector<float> actual(rotated.begin() + first, rotated.begin() + first + size);
      if (part < shape.kv_heads) rotate(expected, turns[row], gains[part < 0 ? 0 : 1], frequencies);
      if (part >= 0) {
        std::byte* stored = &pool[scene.offset(scene.row_spans[row], part, position)];
        widen(stored, scene.cache.dtype, actual.data(), size);
        std::fill_n(stored, scene.row_bytes(), std::byte{0xff});
        for (float& value : actual) {
          value *= part < shape.kv_heads ? scene.cache.key_scale : scene.cache.value_scale;
        }
      }
      ASSERT_LT(relative_error(actual, expected),
                rounding_of(part < 0 ? settings.dtype : scene.cache.dtype))
          << "row " << row << ", head " << index % heads;
    }
    EXPECT_TRUE(pool == scene.pool) << "something else in the cache changed";
  }

  bool as_gemv_ = false;
};

TEST_P(RopeTest, RotatesAndCachesEveryType) {
  for (const DType dtype : activation_types()) {
    for (const bool fp8 : {false, true}) check({{21, 3, 128}, dtype, fp8}, false);
  }
}

TEST_P(RopeTest, FusesIntoTheGemm) {
  for (const DType dtype : activation_types()) {
    const bool fp8_cache = dtype == DType::kF16;
    check({{21, 3, 128}, dtype, fp8_cache, 4}, false, dtype);
    check({{21, 3, 128}, dtype, !fp8_cache}, false, DType::kFp8);
  }
}

TEST_P(RopeTest, FusesIntoTheGemmOfFewRows) {
  const std::vector<TestSpan> batches[] = {{{130001, 1}}, {{0, 7}, {61, 6}, {7, 0}, {900, 1}}};
  for (const auto& spans : batches) {
    for (const DType dtype : activation_types()) {
      const bool fp8_cache = dtype == DType::kF16;
      // From few tiles, whose inputs are split, to more tiles than SMs.
      for (const AttentionShape shape :
           {AttentionShape{2, 1, 64}, {9, 3, 192}, {21, 3, 128}, {28, 4, 256}}) {
        check({shape, dtype, fp8_cache, 4}, false, dtype, 0, spans);
        check({shape, dtype, !fp8_cache}, false, DType::kFp8, 0, spans);
      }
    }
  }
}

TEST_P(RopeTest, FusedAfterABiasHasTheBitsOfTheSeparateOps) {
  constexpr int kInputs = 1040;
  constexpr AttentionShape kShape{6, 2, 128};
  constexpr int kOutputs = 10 * kShape.head_dim;
  for (const bool fp8_cache : {false, true}) {
    const Scene scene({kShape, DType::kBF16, fp8_cache}, {{0, 5}, {63, 2}, {7, 0}, {300, 1}});
    const auto random = [&](int rows, int cols, int seed) {
      return upload(random_values(std::int64_t{rows} * cols, seed, 0.2F, DType::kBF16), rows,
                    DType::kBF16);
    };
    const int rows = scene.counts.rows;
    const Matrix qkv = poisoned(rows, kOutputs, DType::kBF16);
    const Gemm gemm{
        {random(rows, kInputs, 1)}, {random(kOutputs, kInputs, 2)}, random(1, kOutputs, 3), {qkv}};
    const Matrix angles = poisoned(rows, kShape.head_dim, DType::kF32);
    // The pool, and then the queries of live rows.
    const auto results = [&](bool fused) {
      const Batch batch = place(scene);
      const GemmAndRope both{
          gemm,
          {.batch = batch, .shape = kShape, .qkv = qkv, .angles = angles, .cache = scene.cache}};
      run(RopeAngles{batch, upload(frequencies_for(kShape.head_dim)), 1, angles}, stream());
      if (fused && can_fuse(both, stream())) {
        run(both, stream());
      } else {
        run(both.gemm, stream());
        run(both.rope, stream());
      }
      std::vector<std::vector<std::byte>> bytes{download(batch.pool, std::ssize(scene.pool))};
      for (int row = 0; row < rows; ++row) {
        if (scene.positions[row] < 0) continue;
        bytes.push_back(download(qkv.at<std::byte>(row), std::int64_t{2} * 6 * kShape.head_dim));
      }
      return bytes;
    };
    const auto fused = results(true);
    EXPECT_TRUE(fused == results(false)) << "FP8 " << fp8_cache;
  }
}

TEST_P(RopeTest, IsTheEndOfAGemv) {
  if (on_gpu() && !has_gemv(stream())) GTEST_SKIP() << "it needs a Hopper GPU";
  as_gemv_ = true;
  const std::vector<TestSpan> spans{{130001, 1}, {61, 4}, {7, 0}, {900, 1}};
  check({{2, 1, 16}, DType::kF16, true, 4}, false, {}, 0, spans);
  check({{21, 3, 128}, DType::kBF16, false}, false, DType::kFp8, 0, spans);
  check({{9, 3, 80}, DType::kBF16, true}, false, {}, 0, {{5, 1}});
}

TEST_P(RopeTest, NormalisesEveryHeadSize) {
  for (const int size : {8, 24, 64, 80, 128, 256}) {
    check({{6, 2, size}, DType::kF16, false, 2}, true);
  }
}

TEST_P(RopeTest, RotatesPartOfAHead) {
  for (const int unrotated : {8, 40, 72}) check({{6, 2, 80}, DType::kF16}, true, {}, unrotated);
}

TEST_P(RopeTest, AddressesPastFourGigabytes) {
  check({{4, 2, 64}, DType::kBF16, false, 8, std::int64_t{1} << 32}, false);
}

TM_TEST_ON_EACH_DEVICE(RopeTest);

}  // namespace
}  // namespace tokenmill

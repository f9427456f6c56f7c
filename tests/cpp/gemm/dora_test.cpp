#include "lora/dora.h"

#include <cmath>

#include "support/device_test.h"

namespace tokenmill {
namespace {

class DoraTest : public DeviceTest {};
TM_TEST_ON_EACH_DEVICE(DoraTest);

TEST_P(DoraTest, NormsAreThoseOfTheUpdatedRowsUnderEveryScaling) {
  // The rows start inside a block of scales, and take several fetches.
  constexpr int kFirst = 130;
  constexpr int kRows = 270;
  constexpr int kInputs = 8208;
  constexpr int kRank = 3;
  std::vector<float> down = random_values(kRank * kInputs, 1);
  std::vector<float> up = random_values(kRows * kRank, 2);
  const std::vector<float> values = random_values((kFirst + kRows) * kInputs, 3, 1, DType::kFp8);
  ThreadPool pool(2);
  for (const Scaling scaling : {Scaling::kNone, Scaling::kTensor, Scaling::kRow, Scaling::kBlock}) {
    const bool scaled = scaling != Scaling::kNone;
    Operand weight{upload(values, kFirst + kRows, scaled ? DType::kFp8 : DType::kBF16), scaling};
    const std::vector<float> scales =
        random_values(scale_count(scaling, kFirst + kRows, kInputs), 4);
    if (scaled) weight.scales = upload(scales);
    const std::vector<double> norms =
        adapted_norms({.weight = {{weight.values.dtype, scaling},
                                  kFirst + kRows,
                                  kInputs,
                                  weight.values.data,
                                  weight.scales},
                       .first = kFirst,
                       .down = {down.data(), DType::kF32, kRank, kInputs},
                       .up = {up.data(), DType::kF32, kRows, kRank},
                       .scale = 0.5F},
                      stream(), pool);
    for (int row = 0; row < kRows; row += 7) {
      double squares = 0;
      for (int col = 0; col < kInputs; ++col) {
        double value = values[(kFirst + row) * kInputs + col];
        if (scaled) value *= scales[scale_index(weight, kFirst + row, col)];
        for (int i = 0; i < kRank; ++i)
          value += 0.5 * up[row * kRank + i] * down[i * kInputs + col];
        squares += value * value;
      }
      EXPECT_NEAR(norms[row] / std::sqrt(squares), 1, 1e-5) << row;
    }
  }
}

TEST_P(DoraTest, AnEmbeddingsNormsRunOverItsTokens) {
  constexpr int kTokens = 1203;  // two fetches
  constexpr int kWidth = 1024;
  std::vector<float> down = random_values(2 * kTokens, 1);
  std::vector<float> up = random_values(kWidth * 2, 2);
  const std::vector<float> table = random_values(kTokens * kWidth, 3, 1, DType::kBF16);
  ThreadPool pool(1);
  const std::vector<double> norms = adapted_embedding_norms(
      {.weight = {{DType::kBF16}, kTokens, kWidth, upload(table, kTokens, DType::kBF16).data},
       .down = {down.data(), DType::kF32, 2, kTokens},
       .up = {up.data(), DType::kF32, kWidth, 2},
       .scale = 3},
      stream(), pool);
  for (int col = 0; col < kWidth; col += 7) {
    double squares = 0;
    for (int token = 0; token < kTokens; ++token) {
      const double update = up[2 * col] * down[token] + up[2 * col + 1] * down[kTokens + token];
      squares += std::pow(table[token * kWidth + col] + 3 * update, 2);
    }
    EXPECT_NEAR(norms[col] / std::sqrt(squares), 1, 1e-5) << col;
  }
}

}  // namespace
}  // namespace tokenmill

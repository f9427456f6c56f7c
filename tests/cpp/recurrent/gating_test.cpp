#include <cmath>

#include "kernels/pointwise/pointwise.h"
#include "kernels/recurrent/gated_norm.h"
#include "support/device_test.h"

namespace tokenmill {
namespace {

class GatingTest : public DeviceTest {
 protected:
  static constexpr int kRows = 3;
  // One rounding.
  static double bound(DType dtype) { return dtype == DType::kF16 ? 0x1p-11 : 0x1p-8; }
};
TM_TEST_ON_EACH_DEVICE(GatingTest);

TEST_P(GatingTest, TheNormComesBeforeOrAfterTheGate) {
  constexpr float kEpsilon = 0.1F;
  for (const auto& [group, gate_first, dtype] : {std::tuple{24, false, DType::kF16},
                                                 {128, false, DType::kBF16},
                                                 {24, true, DType::kBF16},
                                                 {1288, true, DType::kF16}}) {
    const int width = 5 * group;
    const std::vector<float> in = random_values(kRows * width, 1, 2, dtype);
    const std::vector<float> gate = random_values(kRows * width, 2, 2, dtype);
    const std::vector<float> weight = random_values(gate_first ? width : group, 3, 1, dtype);
    const auto gated = [&](int i) { return in[i] * gate[i] / (1 + std::exp(-gate[i])); };
    std::vector<float> expected;
    for (int first = 0; first < kRows * width; first += group) {
      double squares = 0;
      for (int i = first; i < first + group; ++i)
        squares += std::pow(gate_first ? gated(i) : in[i], 2);
      for (int i = first; i < first + group; ++i) {
        expected.push_back(gated(i) * weight[i % weight.size()] /
                           std::sqrt(squares / group + kEpsilon));
      }
    }
    const Matrix values = upload(in, kRows, dtype);
    run(GatedNorm{values, upload(gate, kRows, dtype), upload(weight, 1, dtype), group, gate_first,
                  kEpsilon, values},
        stream());
    EXPECT_LT(relative_error(download(values), expected), bound(dtype)) << group;
  }
}

TEST_P(GatingTest, AGroupThatRanksShareHasTheNormOfTheWhole) {
  constexpr int kRanks = 3;
  constexpr int kPart = 40;
  constexpr int kWidth = kRanks * kPart;
  const auto random = [&](int rows, int seed) {
    return upload(random_values(rows * kWidth, seed, 2), rows, DType::kF16);
  };
  const GatedNorm whole{random(kRows, 1),
                        random(kRows, 2),
                        random(1, 3),
                        kWidth,
                        true,
                        0.1F,
                        poisoned(kRows, kWidth, DType::kF16)};
  run(whole, stream());
  const Matrix squares = poisoned(kRanks, kRows, DType::kF32);
  for (const bool measured : {false, true}) {
    for (int rank = 0; rank < kRanks; ++rank) {
      const auto part = [&](const Matrix& all) { return all.col_range(rank * kPart, kPart); };
      run(GatedNorm{part(whole.in), part(whole.gate), part(whole.weight), kPart, true, 0.1F,
                    measured ? part(whole.in) : Matrix{},
                    measured ? squares : squares.row_range(rank, 1)},
          stream());
    }
  }
  EXPECT_LT(relative_error(download(whole.in), download(whole.out)), bound(DType::kF16));
}

TEST_P(GatingTest, EachFormulaTakesRowsOfAnyWidth) {
  constexpr int kCols = 2051;
  for (const DType dtype : {DType::kBF16, DType::kF16, DType::kF32}) {
    const std::vector<float> in = random_values(kRows * kCols, 1, 2, dtype);
    const std::vector<float> other = random_values(kRows * kCols, 2, 2, dtype);
    const auto check = [&](Formula formula, bool binary, float (*expect)(float, float),
                           Activation activation = {}) {
      std::vector<float> expected(in.size());
      for (std::size_t i = 0; i < in.size(); ++i) expected[i] = expect(in[i], other[i]);
      const Matrix values = upload(in, kRows, dtype);
      run(Pointwise{formula, activation, values, binary ? upload(other, kRows, dtype) : Matrix{},
                    0.3F, values},
          stream());
      EXPECT_LT(relative_error(download(values), expected),
                dtype == DType::kF32 ? 1e-6 : bound(dtype));
    };
    check(Formula::kScale, false, [](float x, float /*y*/) { return 0.3F * x; });
    const auto activates = [&](Activation::Kind kind, float (*expect)(float, float)) {
      check(Formula::kActivate, false, expect, {kind});
    };
    activates(Activation::kRelu, [](float x, float) { return std::max(x, 0.0F); });
    activates(Activation::kSquaredRelu, [](float x, float) { return x * std::max(x, 0.0F); });
    activates(Activation::kGelu,
              [](float x, float) { return x * std::erfc(-x / std::sqrt(2.0F)) / 2; });
    activates(Activation::kGeluTanh, [](float x, float) {
      return x / (1 + std::exp(-1.5957691F * x * (1 + 0.044715F * x * x)));
    });
    check(Formula::kXielu, false, [](float x, float) {
      return x > 0 ? x * (0.8F * x + 0.5F) : 0.8F * std::expm1(std::min(x, -1e-6F)) - 0.3F * x;
    });
    check(Formula::kSoftcap, false, [](float x, float) { return 0.3F * std::tanh(x / 0.3F); });
    check(Formula::kActivateAndMultiply, true,
          [](float x, float y) { return x / (1 + std::exp(-x)) * y; });
    check(Formula::kAdd, true, [](float x, float y) { return x + y; });
  }
}

}  // namespace
}  // namespace tokenmill

#include "kernels/gemm/gemm_activation.h"

#include "gemm/linear_test.h"

namespace tokenmill {
namespace {

class GemmActivationTest : public LinearOpTest {
 protected:
  // Against the activation of what the GEMM alone stores. The last row is NaN.
  void check(std::int64_t rows, std::int64_t outputs, DType dtype, const Activation& activation,
             bool bias) {
    SCOPED_TRACE(testing::Message() << rows << " rows, activation " << int{activation.kind});
    constexpr int kInputs = 16;
    Gemm gemm{.x = random_operand(rows, kInputs, dtype, Scaling::kNone).operand,
              .weight = random_operand(outputs, kInputs, dtype, Scaling::kNone, 0.5F).operand,
              .out = {poisoned(rows, outputs, dtype)},
              .activation = activation};
    if (bias) gemm.bias = random_operand(1, outputs, dtype, Scaling::kNone).operand.values;
    stream().fill(gemm.x.values.at(rows - 1), 0xff, gemm.x.values.row_range(0, 1).bytes());
    run(gemm, stream());
    std::vector<float> expected = download(gemm.out.values.row_range(0, rows - 1));
    for (float& value : expected) value = activate(activation, value);

    stream().fill(gemm.out.values.data, 0, gemm.out.values.bytes());
    run(GemmAndActivation{gemm}, stream());
    // A fused kernel need not round between the two.
    EXPECT_LT(relative_error(download(gemm.out.values.row_range(0, rows - 1)), expected),
              2 * rounding(dtype));
    EXPECT_TRUE(std::ranges::all_of(download(gemm.out.values.row_range(rows - 1, 1)),
                                    [](float value) { return std::isnan(value); }));
  }
};
TM_TEST_ON_EACH_DEVICE(GemmActivationTest);

// On an H100 the sizes reach the skinny kernel, cuBLASLt and two rounds of the tiled kernel.
TEST_P(GemmActivationTest, AppliesEachActivationAfterTheBias) {
  constexpr Activation kActivations[] = {{Activation::kGelu},
                                         {Activation::kGeluTanh},
                                         {.alpha = 1.702F},
                                         {.limit = 1.25F},
                                         {Activation::kSquaredRelu}};
  for (const Activation& activation : kActivations) {
    const DType dtype = activation.kind == Activation::kGeluTanh ? DType::kBF16 : DType::kF16;
    check(5, 72, dtype, activation, true);
    check(130, 72, dtype, activation, true);
    if (on_gpu()) check(1100, 6800, dtype, activation, activation.alpha == 1);
  }
}

}  // namespace
}  // namespace tokenmill

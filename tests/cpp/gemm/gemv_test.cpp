#include "kernels/gemm/gemv.h"

#include <future>
#include <numeric>

#include "linear_test.h"

namespace tokenmill {
namespace {

struct GemvCase {
  int rows = 1;
  int inputs = 128;
  int outputs = 16;
  DType dtype = DType::kBF16;
  Scaling weight = Scaling::kNone;
  Epilogue epilogue = Epilogue::kStore;
  bool norm = false;
  bool bias = false;
  DType out = dtype;
  Activation activation{};
};

class GemvTest : public LinearOpTest {
 protected:
  static constexpr float kEpsilon = 0.5F;

  void SetUp() override {
    LinearOpTest::SetUp();
    if (!IsSkipped() && on_gpu() && !has_gemv(stream())) GTEST_SKIP() << "it needs a Hopper GPU";
  }

  static void normalise(std::vector<float>& x, const std::vector<float>& gains) {
    for (auto row = x.begin(); row != x.end(); row += std::ssize(gains)) {
      const double squares = std::inner_product(row, row + std::ssize(gains), row, 0.0);
      const double rms = std::sqrt(squares / static_cast<double>(gains.size()) + kEpsilon);
      for (int i = 0; i < std::ssize(gains); ++i) row[i] *= static_cast<float>(gains[i] / rms);
    }
  }

  void check(const GemvCase& c) {
    SCOPED_TRACE(testing::Message() << c.rows << " x " << c.inputs << " x " << c.outputs);
    const bool gated = c.epilogue == Epilogue::kGlu;
    const int cols = gated ? c.outputs / 2 : c.outputs;
    KnownOperand x = random_operand(c.rows, c.inputs, c.dtype, Scaling::kNone);
    const KnownOperand gains = random_operand(1, c.inputs, c.dtype, Scaling::kNone);
    const KnownOperand bias = random_operand(1, c.outputs, c.dtype, Scaling::kNone);
    const KnownOperand earlier = random_operand(c.rows, cols, c.dtype, Scaling::kNone);
    const KnownOperand weight = random_operand(c.outputs, c.inputs, c.dtype, c.weight,
                                               1 / std::sqrt(static_cast<float>(c.inputs)));
    const bool adds = c.epilogue == Epilogue::kAdd;
    const Scaling out_scaling = c.out == DType::kFp8 ? Scaling::kTensor : Scaling::kNone;
    const Gemv op{.x = {x.operand.values, c.norm ? gains.operand.values : Matrix{}, kEpsilon},
                  .weight = weight.operand,
                  .bias = c.bias ? bias.operand.values : Matrix{},
                  .out = adds ? earlier.operand : output(c.rows, cols, c.out, out_scaling),
                  .epilogue = c.epilogue,
                  .activation = c.activation};
    run(op, stream());

    if (c.norm) normalise(x.values, gains.values);
    std::vector<float> expected;
    for (int i = 0; i < c.rows * cols; ++i) {
      const auto sum = [&](int output) {
        const float* row = &x.values[i / cols * c.inputs];
        return std::inner_product(row, row + c.inputs, &weight.values[output * c.inputs],
                                  c.bias ? double{bias.values[output]} : 0);
      };
      double value = sum(i % cols);
      if (gated) value = expected_glu(c.activation, value, sum(cols + i % cols));
      expected.push_back(static_cast<float>(value) + (adds ? earlier.values[i] : 0));
    }
    // A norm's result is rounded too, and SwiGLU multiplies two sums of it.
    const double bound = std::hypot(rounding(c.out), c.norm ? 1.5 * rounding(c.dtype) : 0);
    EXPECT_LT(relative_error(scaled_values(op.out), expected), bound);
  }
};
TM_TEST_ON_EACH_DEVICE(GemvTest);

// As two engines in one process do.
TEST_P(GemvTest, ThreadsMayAskOneKernelForDifferentSharedMemory) {
  if (!on_gpu()) GTEST_SKIP();
  const auto multiply = [this](int rows) {
    device().bind_thread();
    DeviceMemory own(device());
    const Matrix x = own.upload(std::vector<float>(rows * 128, 1), rows, DType::kBF16);
    const Matrix weight = own.upload(std::vector<float>(16 * 128, 1), 16, DType::kBF16);
    const Gemv op{.x = {x}, .weight = {weight}, .out = {own.poisoned(rows, 16, DType::kBF16)}};
    for (int i = 0; i < 3000; ++i) run(op, own.stream());
    return own.download(op.out.values);
  };
  auto other = std::async(std::launch::async, multiply, 1);
  EXPECT_EQ(multiply(8), std::vector<float>(8 * 16, 128));
  EXPECT_EQ(other.get(), std::vector<float>(16, 128));
}

TEST_P(GemvTest, MultipliesAnyRowsByAnyOutputs) {
  for (int rows = 1; rows <= kMaxGemvRows; ++rows) {
    check({.rows = rows, .inputs = 64 * rows * 3, .outputs = 103, .norm = rows % 2 == 0});
  }
  check({.inputs = kMaxGemvInputs, .outputs = 80, .dtype = DType::kF16, .norm = true});
  check({.rows = 8, .inputs = 2048, .outputs = 17, .bias = true, .out = DType::kF32});
  check({.rows = 2, .inputs = 64, .outputs = 9001, .epilogue = Epilogue::kAdd});
}

TEST_P(GemvTest, WidensEveryFormOfFp8) {
  for (const Scaling scaling : {Scaling::kTensor, Scaling::kRow, Scaling::kBlock}) {
    check({3, 2176, 304, DType::kBF16, scaling, Epilogue::kAdd});
    check({1, 384, 592, DType::kF16, scaling, Epilogue::kGlu, true, true});
  }
}

TEST_P(GemvTest, GatesAndQuantises) {
  check({5, 192, 4300, DType::kBF16, Scaling::kNone, Epilogue::kGlu, false, true});
  check({2, 256, 208, DType::kBF16, Scaling::kTensor, Epilogue::kGlu, true, false, DType::kFp8});
  for (const Activation& gate : kOtherGates) {
    check(
        {3, 192, 600, DType::kF16, Scaling::kNone, Epilogue::kGlu, false, true, DType::kF16, gate});
    check(
        {2, 256, 608, DType::kBF16, Scaling::kRow, Epilogue::kGlu, true, false, DType::kFp8, gate});
  }
}

TEST(Gemv, FitsOnlyWhatABlockCanHold) {
  const auto fits = [](int rows, int outputs, int inputs, DType dtype = DType::kBF16) {
    return fits_gemv(rows, {nullptr, dtype, outputs, inputs});
  };
  EXPECT_TRUE(fits(4, 16, 4096));
  EXPECT_FALSE(fits(3, 16, 4096 + 64));
  EXPECT_FALSE(fits(9, 16, 64));
  EXPECT_FALSE(fits(1, 15, 64));
  EXPECT_FALSE(fits(1, 16, 64, DType::kFp8));
}

}  // namespace
}  // namespace tokenmill

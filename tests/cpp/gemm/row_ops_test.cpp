#include <array>
#include <numeric>
#include <span>

#include "gemm/linear_test.h"
#include "kernels/norm/norm.h"
#include "kernels/pointwise/pointwise.h"

namespace tokenmill {
namespace {

constexpr Scaling kOutputScalings[] = {Scaling::kNone, Scaling::kTensor, Scaling::kRow,
                                       Scaling::kGroup};

std::vector<float> rounded_to(std::vector<float> values, DType dtype) {
  std::vector<float> codes(values.size());
  narrow(values.data(), codes.data(), dtype, std::ssize(values));
  widen(codes.data(), dtype, values.data(), std::ssize(values));
  return values;
}

class RowOpTest : public LinearOpTest {
 protected:
  // An op's FP8 output must be its plain output, converted.
  template <class Op>
  void expect_quantises_like_convert(Op op) {
    const Matrix plain = op.out.values;
    for (const Scaling scaling : {Scaling::kTensor, Scaling::kRow, Scaling::kGroup}) {
      const Operand converted = output(plain.rows, plain.cols, plain.dtype, scaling);
      run(Convert{{plain}, converted}, stream());
      op.out = output(plain.rows, plain.cols, plain.dtype, scaling);
      run(op, stream());
      EXPECT_TRUE(scaled_values(op.out) == scaled_values(converted)) << int(scaling);
    }
  }
};

TEST_P(RowOpTest, NormAddsToTheResidualAndNormalises) {
  constexpr std::int64_t kRows = 5;
  for (const DType dtype : activation_types()) {
    for (const std::int64_t hidden : {8, 200, 4104, 18440}) {
      SCOPED_TRACE(testing::Message() << name_of(dtype) << ' ' << hidden);
      const KnownOperand residual = random_operand(kRows + 1, hidden, dtype, Scaling::kNone, 3);
      const KnownOperand delta = random_operand(kRows + 1, hidden, dtype, Scaling::kNone);
      const KnownOperand weight = random_operand(1, hidden, dtype, Scaling::kNone);
      stream().fill(delta.operand.values.at(kRows), 0xff, hidden * size_of(dtype));
      NormOp op{residual.operand.values, delta.operand.values, weight.operand.values, 0.5F,
                output(kRows + 1, hidden, dtype, Scaling::kNone)};
      run(op, stream());

      std::vector<float> sums(kRows * hidden);
      for (std::size_t i = 0; i < sums.size(); ++i) sums[i] = residual.values[i] + delta.values[i];
      sums = rounded_to(sums, dtype);
      std::vector<float> expected(sums.size());
      for (std::int64_t row = 0; row < kRows; ++row) {
        const float* in = &sums[row * hidden];
        double squares = 0;
        for (std::int64_t i = 0; i < hidden; ++i) squares += double{in[i]} * in[i];
        const double rms = std::sqrt(squares / static_cast<double>(hidden) + 0.5);
        for (std::int64_t i = 0; i < hidden; ++i) {
          expected[row * hidden + i] = static_cast<float>(in[i] / rms * weight.values[i]);
        }
      }
      op.residual.rows = op.out.values.rows = kRows;
      EXPECT_TRUE(download(op.residual) == sums);
      EXPECT_LT(relative_error(download(op.out.values), expected), rounding(dtype));
      op.delta = {};
      expect_quantises_like_convert(op);

      // LayerNorm, with the weight as its bias too.
      for (std::int64_t row = 0; row < kRows; ++row) {
        const std::span in(&sums[row * hidden], hidden);
        const auto count = static_cast<double>(hidden);
        const double mean = std::accumulate(in.begin(), in.end(), 0.0) / count;
        const double squares = std::inner_product(in.begin(), in.end(), in.begin(), 0.0) / count;
        const double deviation = std::sqrt(squares - mean * mean + 0.5);
        for (std::int64_t i = 0; i < hidden; ++i) {
          expected[row * hidden + i] =
              static_cast<float>(((in[i] - mean) / deviation + 1) * weight.values[i]);
        }
      }
      op.layer_norm = true;
      op.bias = op.weight;
      run(op, stream());
      EXPECT_LT(relative_error(download(op.out.values), expected), rounding(dtype));
      expect_quantises_like_convert(op);
    }
  }
}

// A GPU has a kernel for these. Its rows must be as those of the other, which takes a few.
TEST_P(RowOpTest, LayerNormTakesManyNarrowRowsInPlace) {
  if (!on_gpu()) GTEST_SKIP() << "the CPU has one way for all sizes";
  for (const std::int64_t hidden : {8, 1152, 1280}) {
    const DType dtype = hidden == 1152 ? DType::kBF16 : DType::kF16;
    const auto random = [&](std::int64_t rows) {
      return random_operand(rows, hidden, dtype, Scaling::kNone).operand.values;
    };
    const Matrix values = random(1026);
    NormOp op{.weight = random(1),
              .epsilon = 0.5F,
              .layer_norm = true,
              .bias = hidden == 1280 ? Matrix{} : random(1)};
    const Matrix expected = poisoned(values.rows, hidden, dtype);
    for (const std::int64_t first : {0, 513}) {
      op.residual = values.row_range(first, 513);
      op.out = {expected.row_range(first, 513)};
      run(op, stream());
    }
    op.residual = op.out.values = values;
    run(op, stream());
    EXPECT_LT(relative_error(download(values), download(expected)), rounding(dtype));
  }
}

TEST_P(RowOpTest, AddNormedTakesEachChoiceOfPartsNormsAndFactor) {
  constexpr std::int64_t kRows = 3;
  for (const DType dtype : activation_types()) {
    for (int choice = 0; choice < 32; ++choice) {
      const std::int64_t hidden = std::array{8, 2816, 8200}[choice % 3];
      SCOPED_TRACE(testing::Message() << name_of(dtype) << ' ' << choice);
      const auto chosen = [&](int bit) { return (choice >> bit & 1) != 0; };
      const auto random = [&](std::int64_t rows) {
        return random_operand(rows, hidden, dtype, Scaling::kNone);
      };
      const auto normalise = [&](std::vector<float>& values, RmsNorm& norm) {
        const KnownOperand weight = random(1);
        norm = {weight.operand.values, 0.25F};
        for (std::int64_t row = 0; row < kRows; ++row) {
          const std::span in(&values[row * hidden], hidden);
          const double squares = std::inner_product(in.begin(), in.end(), in.begin(), 0.0);
          const double rms = std::sqrt(squares / static_cast<double>(hidden) + 0.25);
          for (std::int64_t i = 0; i < hidden; ++i)
            in[i] *= static_cast<float>(weight.values[i] / rms);
        }
      };
      AddNormed op;
      std::vector<float> sum(kRows * hidden);
      for (int i = 0; i < (chosen(0) ? 2 : 1); ++i) {
        KnownOperand part = random(kRows);
        op.parts[i] = part.operand.values;
        if (chosen(1 + i)) normalise(part.values, op.norms[i]);
        std::ranges::transform(sum, part.values, sum.begin(), std::plus{});
      }
      if (chosen(3)) normalise(sum, op.of_sum);
      const KnownOperand residual = random(kRows);
      op.residual = residual.operand.values;
      const float factor = chosen(4) ? 0.7F : 1;
      if (chosen(4)) op.factor = upload(std::vector{factor});
      for (std::size_t i = 0; i < sum.size(); ++i) sum[i] = (sum[i] + residual.values[i]) * factor;
      run(op, stream());
      // Up to six roundings, of which two are side by side.
      EXPECT_LT(relative_error(download(op.residual), sum), 3 * rounding(dtype));
    }
  }
}

TEST_P(RowOpTest, NormGathersRowsAndLeavesTheResidual) {
  constexpr std::int64_t kHidden = 136;
  const KnownOperand residual = random_operand(4, kHidden, DType::kBF16, Scaling::kNone);
  NormOp op{residual.operand.values,
            random_operand(4, kHidden, DType::kBF16, Scaling::kNone).operand.values,
            random_operand(1, kHidden, DType::kBF16, Scaling::kNone).operand.values,
            1e-5F,
            {poisoned(3, kHidden, DType::kBF16)},
            upload(std::vector<std::int32_t>{3, -1, 0})};
  run(op, stream());
  EXPECT_EQ(download(op.residual), residual.values);
  expect_quantises_like_convert(op);

  const Matrix gathered = op.out.values;
  op.gather = nullptr;
  op.out = {poisoned(4, kHidden, DType::kBF16)};
  run(op, stream());
  EXPECT_EQ(download(gathered.row_range(0, 1)), download(op.out.values.row_range(3, 1)));
  EXPECT_EQ(download(gathered.row_range(1, 1)), std::vector<float>(kHidden));
  EXPECT_EQ(download(gathered.row_range(2, 1)), download(op.out.values.row_range(0, 1)));
}

TEST_P(RowOpTest, SwiGluMatchesTheReference) {
  constexpr std::int64_t kRows = 3;
  for (const DType dtype : activation_types()) {
    for (const std::int64_t width : {24, 1000, 14344, 53256}) {
      SCOPED_TRACE(testing::Message() << name_of(dtype) << ' ' << width);
      const float deviation = width == 1000 ? 40 : 2;  // gates past the range of exp, too
      const KnownOperand in = random_operand(kRows, 2 * width, dtype, Scaling::kNone, deviation);
      const Glu op{in.operand.values, output(kRows, width, dtype, Scaling::kNone)};
      run(op, stream());
      std::vector<float> expected(kRows * width);
      for (std::int64_t i = 0; i < kRows * width; ++i) {
        const float* gate = &in.values[i / width * 2 * width + i % width];
        expected[i] = static_cast<float>(*gate / (1 + std::exp(-double{*gate})) * gate[width]);
      }
      EXPECT_LT(relative_error(download(op.out.values), expected), rounding(dtype));
      expect_quantises_like_convert(op);
    }
  }
}

TEST_P(RowOpTest, OtherGatesMatchTheReferenceAndKeepNan) {
  constexpr int kWidth = 1000;
  for (const Activation& gate : kOtherGates) {
    std::vector<float> in = random_values(2 * kWidth, 1, 3, DType::kBF16);
    in[kWidth - 1] = in[2 * kWidth - 2] = NAN;
    const Glu op{upload(in, 1, DType::kBF16), {poisoned(1, kWidth, DType::kBF16)}, gate};
    run(op, stream());
    std::vector<float> actual = download(op.out.values);
    EXPECT_TRUE(std::isnan(actual[kWidth - 1]) && std::isnan(actual[kWidth - 2]));
    actual.resize(kWidth - 2);
    std::vector<float> expected(kWidth - 2);
    for (int i = 0; i < kWidth - 2; ++i)
      expected[i] = static_cast<float>(expected_glu(gate, in[i], in[kWidth + i]));
    EXPECT_LT(relative_error(actual, expected), rounding(DType::kBF16));
  }
}

TEST_P(RowOpTest, GeluFollowsTheErrorFunctionFarIntoBothTails) {
  std::vector<float> in{NAN, 3e38F, -3e38F};
  for (int i = -1200; i <= 1200; ++i) in.push_back(static_cast<float>(i) / 100);
  const Matrix values = upload(in, 1, DType::kF32);
  run(Pointwise{Formula::kActivate, {Activation::kGelu}, values, {}, 1, values}, stream());
  const std::vector<float> actual = download(values);
  EXPECT_TRUE(std::isnan(actual[0]));
  for (std::size_t i = 1; i < in.size(); ++i) {
    const double x = in[i];
    EXPECT_NEAR(actual[i], x * std::erfc(-x / std::sqrt(2.0)) / 2, 4e-7 * std::abs(x)) << x;
  }
}

TEST_P(RowOpTest, ConvertCastsAndWidensExactly) {
  for (const std::int64_t cols : {1, 203, 520}) {
    for (const DType to : {DType::kF32, DType::kF16, DType::kBF16}) {
      const auto check = [&](DType from, Scaling scaling) {
        const KnownOperand in = random_operand(131, cols, from, scaling);
        const Matrix out = poisoned(131, cols, to);
        run(Convert{in.operand, {out}}, stream());
        EXPECT_TRUE(download(out) == rounded_to(in.values, to))
            << cols << ' ' << name_of(from) << int(scaling) << " to " << name_of(to);
      };
      for (const DType from : {DType::kF32, DType::kF16, DType::kBF16}) check(from, Scaling::kNone);
      for (const Scaling scaling :
           {Scaling::kTensor, Scaling::kRow, Scaling::kGroup, Scaling::kBlock}) {
        check(DType::kFp8, scaling);
      }
    }
  }
}

TEST_P(RowOpTest, ConvertTakesRowsAtAnyAlignment) {
  const Matrix in =
      random_operand(7, 50, DType::kF16, Scaling::kNone).operand.values.col_range(1, 43);
  const Matrix out{poisoned(std::int64_t{7} * 43 * 2), DType::kBF16, 7, 43};
  run(Convert{{in}, {out}}, stream());
  EXPECT_EQ(download(out), rounded_to(download(in), DType::kBF16));
}

TEST_P(RowOpTest, ConvertQuantisesByTheLargestMagnitude) {
  constexpr std::int64_t kRows = 6;
  for (const std::int64_t cols : {203, 4112}) {
    for (const Scaling from : {Scaling::kNone, Scaling::kRow}) {
      for (const Scaling scaling : std::span(kOutputScalings).subspan(1)) {
        SCOPED_TRACE(testing::Message() << cols << ' ' << int(from) << " to " << int(scaling));
        KnownOperand in = random_operand(kRows, cols, DType::kBF16, from);
        stream().fill(in.operand.values.data, 0, in.operand.values.row_range(0, 1).bytes());
        std::fill_n(in.values.begin(), cols, 0.0F);
        const Operand out = output(kRows, cols, DType::kFp8, scaling, 0.004F);  // it saturates
        run(Convert{in.operand, out}, stream());

        std::vector<float> scales(scale_count(scaling, kRows, cols));
        const auto scale = [&](std::int64_t i) -> float& {
          return scales[scale_index(out, i / cols, i % cols)];
        };
        std::vector<float> expected = in.values;
        for (std::int64_t i = 0; i < kRows * cols; ++i) {
          scale(i) = std::max(scale(i), std::abs(expected[i]) / kFp8Max);
        }
        if (scaling == Scaling::kTensor) scales = {0.004F};
        for (std::int64_t i = 0; i < kRows * cols; ++i) expected[i] *= inverse_scale(scale(i));
        expected = rounded_to(expected, DType::kFp8);
        for (std::int64_t i = 0; i < kRows * cols; ++i) expected[i] *= scale(i);
        EXPECT_TRUE(scaled_values(out) == expected);
      }
    }
  }
}

TEST_P(RowOpTest, QuantisingWeightsBeatsTheLeastScaleInEveryRow) {
  constexpr std::int64_t kRows = 40;
  for (const std::int64_t cols : {203, 4112}) {
    KnownOperand in = random_operand(kRows, cols, DType::kBF16, Scaling::kNone, 0.02F);
    stream().fill(in.operand.values.data, 0, in.operand.values.row_range(0, 1).bytes());
    std::fill_n(in.values.begin(), cols, 0.0F);
    const Operand searched = output(kRows, cols, DType::kFp8, Scaling::kRow);
    const Operand plain = output(kRows, cols, DType::kFp8, Scaling::kRow);
    run(QuantiseWeights{in.operand.values, searched}, stream());
    run(Convert{in.operand, plain}, stream());
    const std::vector<float> results[] = {scaled_values(searched), scaled_values(plain)};
    EXPECT_LT(relative_error(results[0], in.values), 0.99 * relative_error(results[1], in.values));
    for (std::int64_t first = 0; first < kRows * cols; first += cols) {
      const auto row = [&](const std::vector<float>& all) {
        return std::vector(all.begin() + first, all.begin() + first + cols);
      };
      EXPECT_LE(relative_error(row(results[0]), row(in.values)),
                1.0001 * relative_error(row(results[1]), row(in.values)));
    }
  }
}

TEST_P(RowOpTest, EmbedCopiesRows) {
  const std::vector<std::int32_t> ids = {36, 0, 5, 5, -1};
  for (const DType dtype : activation_types()) {
    const KnownOperand table = random_operand(37, 2568, dtype, Scaling::kNone);
    const Matrix out = poisoned(5, 2568, dtype);
    run(Embed{table.operand.values, upload(ids), out}, stream());
    for (std::int64_t row = 0; row < 4; ++row) {
      const auto first = table.values.begin() + std::int64_t{2568} * ids[row];
      EXPECT_TRUE(download(out.row_range(row, 1)) == std::vector<float>(first, first + 2568));
    }
    EXPECT_TRUE(download(out.row_range(4, 1)) == std::vector<float>(2568));
  }
}

TEST_P(RowOpTest, FillRandomIsUniformAndTheSameOnEveryDevice) {
  constexpr std::int64_t kRows = 40;
  constexpr std::int64_t kCols = 1003;
  ThreadPool pool(1);
  std::vector<float> wide(kRows * kCols);
  run_cpu(FillRandom{{wide.data(), DType::kF32, kRows, kCols}, 7, 1, 3}, pool);
  const double mean = std::accumulate(wide.begin(), wide.end(), 0.0) / (kRows * kCols);
  const double square = std::inner_product(wide.begin(), wide.end(), wide.begin(), 0.0);
  EXPECT_NEAR(mean, 1, 0.03);
  EXPECT_NEAR(square / (kRows * kCols) - mean * mean, 3, 0.05);
  EXPECT_GT(std::ranges::min(wide), -2);
  EXPECT_LT(std::ranges::max(wide), 4);
  for (const DType dtype : {DType::kF32, DType::kF16, DType::kBF16, DType::kFp8}) {
    const Matrix out = poisoned(kRows, kCols, dtype);
    run(FillRandom{out, 7, 1, 3}, stream());
    EXPECT_TRUE(download(out) == rounded_to(wide, dtype)) << name_of(dtype);
    run(FillRandom{out, 8, 1, 3}, stream());
    EXPECT_GT(relative_error(download(out), wide), 1);
  }
}

TM_TEST_ON_EACH_DEVICE(RowOpTest);

}  // namespace
}  // namespace tokenmill

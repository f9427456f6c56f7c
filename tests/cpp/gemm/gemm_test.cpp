#include "kernels/gemm/gemm.h"

#include "gemm/linear_test.h"
#include "kernels/pointwise/pointwise.h"
#include "tokenmill/error.h"

namespace tokenmill {
namespace {

struct GemmCase {
  std::int64_t rows = 0;
  std::int64_t outputs = 0;
  std::int64_t inputs = 0;
  DType dtype = DType::kBF16;  // of the operands unless they are scaled, and of the result
  Scaling x = Scaling::kNone;
  Scaling weight = Scaling::kNone;
  bool bias = false;
  bool wide_out = false;
  Epilogue epilogue = Epilogue::kStore;
  Scaling out = Scaling::kNone;
  Activation activation{};
};

class GemmTest : public LinearOpTest {
 protected:
  // Runs in a graph, with NaN in a last row of x and guards around the output.
  void check(const GemmCase& c) {
    SCOPED_TRACE(testing::Message()
                 << c.rows << " x " << c.outputs << " x " << c.inputs << ' ' << name_of(c.dtype)
                 << " scalings " << int(c.x) << int(c.weight) << int(c.out) << " bias " << c.bias
                 << " wide " << c.wide_out << " epilogue " << int(c.epilogue));
    const bool gated = c.epilogue == Epilogue::kGlu;
    const std::int64_t cols = gated ? c.outputs / 2 : c.outputs;
    const DType out_type = c.wide_out ? DType::kF32 : c.dtype;
    const KnownOperand x = random_operand(c.rows, c.inputs, c.dtype, c.x);
    const KnownOperand weight = random_operand(c.outputs, c.inputs, c.dtype, c.weight,
                                               1 / std::sqrt(static_cast<float>(c.inputs)));
    KnownOperand bias{{}, std::vector<float>(c.outputs)};
    if (c.bias) bias = random_operand(1, c.outputs, out_type, Scaling::kNone);
    const std::int64_t live = c.rows > 2 ? c.rows - 1 : c.rows;
    if (live < c.rows) {
      stream().fill(x.operand.values.at(live), 0xff, x.operand.values.row_range(0, 1).bytes());
    }
    const Operand guarded = output(c.rows + 1, cols + 1, out_type, c.out, 0.2F);
    Gemm op{x.operand, weight.operand, bias.operand.values, guarded, c.epilogue, c.dtype,
            {},        c.activation};
    op.out.values = guarded.values.row_range(0, c.rows).col_range(0, cols);
    if (on_gpu() && !can_fuse(op, stream())) return;
    const bool adds = c.epilogue == Epilogue::kAdd;
    KnownOperand earlier;
    if (adds) {
      earlier = random_operand(c.rows, cols, out_type, Scaling::kNone);
      run(Convert{earlier.operand, op.out}, stream());
    }
    stream().replay(*stream().capture([&] { run(op, stream()); }));

    const auto dot = [&](std::int64_t row, std::int64_t col) {
      double total = bias.values[col];
      for (std::int64_t k = 0; k < c.inputs; ++k) {
        total += double{x.values[row * c.inputs + k]} * weight.values[col * c.inputs + k];
      }
      return total;
    };
    std::vector<float> expected(live * cols);
    for (std::int64_t i = 0; i < live * cols; ++i) {
      double value = dot(i / cols, i % cols);
      if (gated) value = expected_glu(c.activation, value, dot(i / cols, cols + i % cols));
      if (adds) value += earlier.values[i];
      if (c.out != Scaling::kNone) value = std::clamp<double>(value, -kFp8Max * 0.2, kFp8Max * 0.2);
      expected[i] = static_cast<float>(value);
    }
    Operand result = op.out;
    result.values.rows = live;
    // Epilogues may round the products first. FP8 tensor cores keep 14 bits of a running sum.
    const double allowed = rounding(result.values.dtype) + (gated ? 2 : adds) * rounding(out_type) +
                           (on_gpu() && c.x != Scaling::kNone ? 1.5e-3 : 0);
    EXPECT_LT(relative_error(scaled_values(result), expected), allowed);
    for (const Matrix& guard :
         {guarded.values.row_range(c.rows, 1), guarded.values.col_range(cols, 1)}) {
      EXPECT_TRUE(std::ranges::all_of(download(guard), [](float v) { return std::isnan(v); }));
    }
  }

  static constexpr std::pair<Scaling, Scaling> kFp8Pairs[] = {{Scaling::kTensor, Scaling::kTensor},
                                                              {Scaling::kTensor, Scaling::kRow},
                                                              {Scaling::kRow, Scaling::kTensor},
                                                              {Scaling::kRow, Scaling::kRow},
                                                              {Scaling::kGroup, Scaling::kBlock}};
};

TEST_P(GemmTest, MatchesTheReferenceAtEveryRowCount) {
  for (const DType dtype : activation_types()) {
    for (const std::int64_t rows : {1, 2, 7, 9, 17, 33, 64, 65, 131, 300}) {
      check({.rows = rows, .outputs = 200, .inputs = 328, .dtype = dtype, .bias = rows % 2 == 1});
    }
  }
}

TEST_P(GemmTest, TakesShortAndLongRows) {
  for (const std::int64_t inputs : {8, 24, 64, 1608, 5000}) {
    for (const std::int64_t rows : {1, 13, 70})
      check({.rows = rows, .outputs = 72, .inputs = inputs});
  }
}

TEST_P(GemmTest, WritesFloatLogitsForAnOddVocabulary) {
  for (const DType dtype : activation_types()) {
    for (const std::int64_t rows : {1, 5, 140}) {
      for (const bool bias : {false, true}) {
        check({.rows = rows,
               .outputs = 1003,
               .inputs = 72,
               .dtype = dtype,
               .bias = bias,
               .wide_out = true});
      }
    }
  }
}

TEST_P(GemmTest, TakesManyOutputs) {
  for (const std::int64_t rows : {3, 40}) check({.rows = rows, .outputs = 20011, .inputs = 40});
}

TEST_P(GemmTest, MultipliesEveryFp8Pair) {
  if (!device().profile().fp8 && on_gpu()) GTEST_SKIP() << "no FP8 tensor cores";
  for (const auto& [x, weight] : kFp8Pairs) {
    for (const std::int64_t rows : {1, 6, 33, 67, 132}) {
      const DType dtype = rows % 3 == 0 ? DType::kF16 : DType::kBF16;
      check({rows, 272, 400, dtype, x, weight, /*bias=*/rows % 2 == 1});
    }
    check({136, 256, 640, DType::kBF16, x, weight});
    check({5, 131, 48, DType::kBF16, x, weight, /*bias=*/true, /*wide_out=*/true});
    check({133, 131, 48, DType::kBF16, x, weight, /*bias=*/true, /*wide_out=*/true});
  }
}

TEST_P(GemmTest, FusesSwiGlu) {
  for (const std::int64_t rows : {1, 11, 64, 300}) {
    GemmCase c{.rows = rows, .outputs = 288, .inputs = 144, .epilogue = Epilogue::kGlu};
    for (const DType dtype : activation_types()) {
      c.dtype = dtype;
      c.bias = rows == 11;
      check(c);
    }
    if (!device().profile().fp8 && on_gpu()) continue;
    c.dtype = DType::kBF16;
    c.bias = false;
    for (const auto& [x, weight] : kFp8Pairs) {
      c.x = x;
      c.weight = weight;
      c.out = x == Scaling::kTensor ? Scaling::kTensor : Scaling::kNone;
      check(c);
    }
  }
}

TEST_P(GemmTest, FusesOtherGates) {
  for (const Activation& gate : kOtherGates) {
    for (const std::int64_t rows : {11, 130}) {
      GemmCase c{.rows = rows,
                 .outputs = 288,
                 .inputs = 48,
                 .bias = rows == 11,
                 .epilogue = Epilogue::kGlu,
                 .activation = gate};
      for (const DType dtype : activation_types()) {
        c.dtype = dtype;
        check(c);
      }
      if (!device().profile().fp8 && on_gpu()) continue;
      c.dtype = DType::kBF16;
      c.x = c.out = Scaling::kTensor;
      c.weight = Scaling::kRow;
      check(c);
    }
  }
}

TEST_P(GemmTest, AddsToItsOutput) {
  for (const std::int64_t rows : {3, 70, 300}) {
    GemmCase c{.rows = rows, .outputs = 200, .inputs = 144, .epilogue = Epilogue::kAdd};
    for (const DType dtype : activation_types()) {
      c.dtype = dtype;
      c.bias = rows == 70;
      check(c);
    }
    if (!device().profile().fp8 && on_gpu()) continue;
    c.dtype = DType::kBF16;
    for (const auto& [x, weight] : kFp8Pairs) {
      c.x = x;
      c.weight = weight;
      check(c);
    }
  }
}

// Enough tiles for two rounds on every SM of an H100, with an odd row tile and ragged edges.
TEST_P(GemmTest, FillsTheGpu) {
  if (!on_gpu()) GTEST_SKIP() << "the CPU has one way for all sizes";
  for (const Epilogue epilogue : {Epilogue::kStore, Epilogue::kAdd}) {
    GemmCase c{.rows = 1100, .outputs = 6800, .inputs = 16, .epilogue = epilogue};
    // One slice, or so many that a tile goes out between the next one's.
    if (epilogue == Epilogue::kAdd) c.inputs = 336;
    c.dtype = epilogue == Epilogue::kAdd ? DType::kF16 : DType::kBF16;
    c.bias = true;
    check(c);
    c.bias = false;
    check(c);
    if (!device().profile().fp8) continue;
    c.dtype = DType::kBF16;
    c.x = c.weight = Scaling::kRow;
    check(c);
  }
}

// An H100 takes these in narrow tiles, the last of them ragged, with an odd row tile or without.
TEST_P(GemmTest, FusesSwiGluOverManyRounds) {
  if (!on_gpu()) GTEST_SKIP() << "the CPU has one way for all sizes";
  for (const std::int64_t rows : {100, 500, 520}) {
    GemmCase c{.rows = rows, .outputs = 28608, .inputs = 16, .epilogue = Epilogue::kGlu};
    c.dtype = rows == 500 ? DType::kF16 : DType::kBF16;
    check(c);
    if (!device().profile().fp8) continue;
    c.x = c.out = Scaling::kTensor;
    c.weight = Scaling::kRow;
    check(c);
  }
}

TEST_P(GemmTest, WritesFloatLogitsForManyRows) {
  if (!on_gpu()) GTEST_SKIP() << "the CPU has one way for all sizes";
  check({.rows = 1100, .outputs = 6804, .inputs = 72, .wide_out = true});
  check({.rows = 2200, .outputs = 3500, .inputs = 16, .wide_out = true});  // a full band, and odd
}

TEST_P(GemmTest, RepeatsItsBits) {
  const KnownOperand x = random_operand(9, 4104, DType::kBF16, Scaling::kNone);
  const KnownOperand weight = random_operand(136, 4104, DType::kBF16, Scaling::kNone);
  std::vector<std::vector<float>> results;
  for (int i = 0; i < 4; ++i) {
    const Matrix out = poisoned(9, 136, DType::kF32);
    run(Gemm{.x = x.operand, .weight = weight.operand, .out = {out}}, stream());
    results.push_back(download(out));
    EXPECT_EQ(results.back(), results.front());
  }
}

TEST_P(GemmTest, TheNextWeightChangesNoBit) {
  if (!on_gpu()) GTEST_SKIP() << "the CPU does not read it";
  const auto random = [&](std::int64_t rows, std::int64_t cols) {
    const Matrix matrix = poisoned(rows, cols, DType::kBF16);
    run(FillRandom{matrix, static_cast<std::uint64_t>(rows), 0, 1}, stream());
    return matrix;
  };
  const Matrix weights = random(9000, 4096);
  // Split inputs beside attention, one tile for each block, and several.
  for (const std::int64_t outputs : {4096, 6144, 9000}) {
    for (const std::int64_t rows : {1, 16, 64}) {
      Gemm op{.x = {random(rows, 4096)}, .weight = {weights.row_range(0, outputs)}};
      const auto result = [&](const Matrix& next) {
        op.out = {poisoned(rows, outputs, DType::kF32)};
        op.next_weight = next;
        run(op, stream());
        return download(op.out.values);
      };
      const std::vector<float> expected = result({});
      for (const Matrix& next : {weights, weights.row_range(8000, 1000), random(3, 8)}) {
        EXPECT_TRUE(result(next) == expected) << rows << " x " << outputs << ", " << next.rows;
      }
    }
  }
}

TEST_P(GemmTest, RefusesMismatchedShapes) {
  const Operand x{poisoned(2, 16, DType::kBF16)};
  const Operand out{poisoned(2, 8, DType::kBF16)};
  for (const Matrix& weight : {poisoned(8, 24, DType::kBF16), poisoned(9, 16, DType::kBF16),
                               poisoned(8, 16, DType::kF16)}) {
    EXPECT_THROW(run(Gemm{.x = x, .weight = {weight}, .out = out}, stream()), InvalidArgument);
  }
}

TM_TEST_ON_EACH_DEVICE(GemmTest);

class CpuGemmTest : public LinearOpTest {
 protected:
  void expect_the_bits_of_single_rows(std::int64_t rows, std::int64_t inputs);
};

void CpuGemmTest::expect_the_bits_of_single_rows(std::int64_t rows, std::int64_t inputs) {
  ThreadPool one_thread(1);
  for (const DType dtype : activation_types()) {
    const Operand x = random_operand(rows, inputs, dtype, Scaling::kNone).operand;
    const Operand weight = random_operand(150, inputs, dtype, Scaling::kNone, 0.03F).operand;
    const Matrix bias = random_operand(1, 150, dtype, Scaling::kNone).operand.values;
    const Matrix together = poisoned(rows, 75, dtype);
    run(Gemm{x, weight, bias, {together}, Epilogue::kGlu}, stream());
    const Matrix wide_together = poisoned(rows, 150, DType::kF32);
    run(Gemm{.x = x, .weight = weight, .out = {wide_together}}, stream());

    const Matrix gate_up = poisoned(1, 150, dtype);
    const Matrix alone = poisoned(rows, 75, dtype);
    const Matrix wide_alone = poisoned(rows, 150, DType::kF32);
    for (std::int64_t row = 0; row < rows; ++row) {
      const Operand one_row{x.values.row_range(row, 1)};
      run_cpu(Gemm{one_row, weight, bias, {gate_up}}, one_thread);
      run_cpu(Glu{gate_up, {alone.row_range(row, 1)}}, one_thread);
      run_cpu(Gemm{one_row, weight, {}, {wide_alone.row_range(row, 1)}}, one_thread);
    }
    EXPECT_EQ(download(together), download(alone));
    EXPECT_EQ(download(wide_together), download(wide_alone));
  }
}

TEST_P(CpuGemmTest, ARowHasTheSameBitsAloneOnOneThreadAndUnfused) {
  expect_the_bits_of_single_rows(23, 1608);
  expect_the_bits_of_single_rows(197, 104);  // enough to be transposed
}

INSTANTIATE_TEST_SUITE_P(, CpuGemmTest, testing::Values(DeviceKind::kCpu), device_test_name);

}  // namespace
}  // namespace tokenmill

#include "kernels/q4/gemm.h"

#include <numeric>

#include "kernels/norm/norm.h"
#include "kernels/q4/expert_gemv.h"
#include "q4/q4_test.h"
#include "support/bad_input.h"

namespace tokenmill {
namespace {

constexpr Activation kClampedGate{.alpha = 1.702F, .limit = 2, .up_offset = 1};

class Q4GemmTest : public Q4Test {
 protected:
  Q4Weight random_weight(const Q4Format& format, int outputs, int inputs, int experts = 1) {
    const Q4Weight weight = zeroed({format, experts, outputs, inputs});
    const int rows = experts * outputs;
    if (rows * inputs > 100000) {
      run(FillQ4{.out = weight, .rows = rows, .seed = random_(), .deviation = 0.03F}, stream());
    } else {
      repack(quantised(format.codes, rows, inputs, format.group, format.zeros),
             {.to = weight, .rows = rows});
    }
    return weight;
  }

  Matrix random_rows(std::int64_t rows, std::int64_t cols, DType dtype) {
    const Matrix matrix = poisoned(rows, cols, dtype);
    run(FillRandom{matrix, random_(), 0, 1.5F}, stream());
    return matrix;
  }

  // With rows that start at multiples of 16 bytes.
  Matrix result(std::int64_t rows, std::int64_t cols, DType dtype) {
    return poisoned(rows, round_up(cols, 8), dtype).col_range(0, cols);
  }

  // What a product may give: that with the exact weights, or on a GPU with each rounded to x's
  // type.
  struct Expected {
    std::vector<float> exact;
    std::vector<float> rounded;

    double error(const std::vector<float>& sums, std::int64_t first = 0) const {
      const auto against = [&](const std::vector<float>& all) {
        return relative_error(sums, {all.begin() + first, all.begin() + first + std::ssize(sums)});
      };
      return std::min(against(exact), against(rounded));
    }
  };

  // By the plain GEMM. A GPU's takes the exact weights as two 16-bit terms.
  Expected expected_sums(Matrix x, const Q4Weight& weight, const Matrix& bias) {
    if (!on_gpu()) x = upload(download(x), x.rows, DType::kF32);
    const auto plus_product = [&](const Matrix& values, const std::vector<float>& terms) {
      const Matrix out = result(x.rows, values.rows, DType::kF32);
      run(Gemm{.x = {x}, .weight = {values}, .out = {out}}, stream());
      std::vector<float> sums = download(out);
      for (std::size_t i = 0; i < sums.size(); ++i) sums[i] += terms[i % terms.size()];
      return sums;
    };
    const Matrix values = dequantised(weight, x.dtype);
    const std::vector<float> sums = plus_product(values, download(bias));
    if (!on_gpu()) return {sums, sums};
    const Matrix rest = poisoned(values.rows, values.cols, x.dtype);
    run(Pointwise{.formula = Formula::kScale, .in = values, .factor = -1, .out = rest}, stream());
    run(Pointwise{.formula = Formula::kAdd, .in = dequantised(weight), .other = rest, .out = rest},
        stream());
    return {plus_product(rest, sums), sums};
  }

  static std::vector<float> rounded(std::vector<float> values, DType dtype) {
    std::vector<float> codes(values.size());
    narrow(values.data(), codes.data(), dtype, std::ssize(values));
    widen(codes.data(), dtype, values.data(), std::ssize(values));
    return values;
  }

  // Tensor cores cut off the low bits of their sums.
  double sum_error() const { return on_gpu() ? 2e-5 : 2e-6; }

  void check(const Q4Format& format, DType dtype, int rows, int outputs, int inputs) {
    SCOPED_TRACE(testing::Message() << name_of(dtype) << " " << rows << " x " << outputs << " x "
                                    << inputs << ", groups of " << format.group);
    Q4Gemm op{.x = {random_rows(rows, inputs, dtype)},
              .weight = random_weight(format, outputs, inputs),
              .bias = random_rows(1, outputs, dtype),
              .out = result(rows, outputs, DType::kF32)};
    run(op, stream());
    const std::vector<float> sums = download(op.out);
    EXPECT_LT(expected_sums(op.x.values, op.weight, op.bias).error(sums), sum_error());

    // The epilogues give the bits of the separate ops.
    const Matrix stored = op.out = result(rows, outputs, dtype);
    run(op, stream());
    std::vector<float> values = rounded(sums, dtype);
    EXPECT_TRUE(download(stored) == values);
    if (has_q4_glu(op.weight, kClampedGate)) {
      Q4Gemm gated = op;
      gated.out = result(rows, outputs / 2, dtype);
      gated.epilogue = Epilogue::kGlu;
      if (rows % 2 == 1) gated.activation = kClampedGate;
      run(gated, stream());
      const Matrix apart = result(rows, outputs / 2, dtype);
      run(Glu{.gate_up = stored, .out = {apart}, .activation = gated.activation}, stream());
      EXPECT_TRUE(download(gated.out) == download(apart));
    }
    op.epilogue = Epilogue::kAdd;
    run(op, stream());
    for (float& value : values) value *= 2;
    EXPECT_TRUE(download(stored) == values);
  }

  // The rank holds the last five of six experts. Nearly all rows take the second, and none the
  // fourth. Every seventh row is inert.
  Routes uneven_routes(int rows) {
    std::vector<float> logits = random_values(rows * 6, rows);
    std::vector<std::int32_t> positions(rows);
    for (int row = 0; row < rows; ++row) {
      logits[row * 6 + 1] += 4;
      logits[row * 6 + 3] = -30;
      positions[row] = row % 7 == 5 ? -1 : row;
    }
    Routes routes{rows, 2, 6, 1, 5};
    routes.place_at(poisoned(routes.bytes()));
    run(RouteTokens{.batch = {.rows = rows, .cache_index = upload(positions)},
                    .rule = {.experts = 6, .choices = 2},
                    .logits = upload(logits, rows, DType::kF32),
                    .routes = routes},
        stream());
    return routes;
  }

  void check_experts(const Q4Format& format, DType dtype, int rows, int outputs, int inputs) {
    const Routes routes = uneven_routes(rows);
    const std::vector<std::int32_t> places = download(routes.places, routes.pairs());
    const std::vector<std::int32_t> chosen = download(routes.chosen, routes.pairs());
    for (const bool gather : {true, false}) {
      SCOPED_TRACE(testing::Message() << name_of(dtype) << " " << rows << " x " << outputs << " x "
                                      << inputs << (gather ? ", gathered" : ""));
      Q4ExpertGemm op{.routes = routes,
                      .x = random_rows(gather ? rows : routes.pairs(), inputs, dtype),
                      .gather = gather,
                      .weight = random_weight(format, outputs, inputs, 5),
                      .bias = random_rows(1, 5 * outputs, dtype),
                      .out = result(routes.pairs(), outputs, DType::kF32)};
      run(op, stream());
      const std::vector<float> sums = download(op.out);
      op.out = result(routes.pairs(), outputs / 2, dtype);
      op.epilogue = Epilogue::kGlu;
      op.activation = kClampedGate;
      op.routes_settled = true;
      run(op, stream());
      const std::vector<float> gated = download(op.out);
      const Expected all = expected_sums(op.x, op.weight, op.bias);
      std::vector<bool> used(routes.pairs());
      for (int pair = 0; pair < routes.pairs(); ++pair) {
        const int place = places[pair];
        if (place < 0) continue;
        used[place] = true;
        const int matrix = (gather ? pair / 2 : place) * 5 + chosen[pair] - 1;
        const std::vector<float> own(&sums[place * outputs], &sums[place * outputs] + outputs);
        ASSERT_LT(all.error(own, matrix * outputs), sum_error()) << place;
        const std::vector<float> halves = rounded(own, dtype);
        std::vector<float> activated(outputs / 2);
        for (int i = 0; i < outputs / 2; ++i) {
          activated[i] = activate(kClampedGate, halves[i], halves[outputs / 2 + i]);
        }
        const float* first = &gated[place * outputs / 2];
        ASSERT_LT(relative_error({first, first + outputs / 2}, activated), 2 * rounding(dtype));
      }
      for (int place = 0; place < routes.pairs(); ++place) {
        EXPECT_EQ(std::isnan(sums[place * outputs]), !used[place]);
      }
    }
  }
};

TEST_P(Q4GemmTest, EachFormatEqualsItsDequantisedWeights) {
  for (const DType dtype : activation_types()) {
    for (const Q4Format& format : formats(dtype)) {
      for (const int rows : {1, 15}) check(format, dtype, rows, 80, 320);
      for (const int rows : {8, 30, 50, 150}) {
        if (on_gpu()) check(format, dtype, rows, 272, 352);
      }
    }
  }
}

TEST_P(Q4GemmTest, HugeAndTinyActivationsLoseNoBits) {
  for (const Q4Format& format : formats(DType::kBF16)) {
    const Q4Weight weight = random_weight(format, 32, 256);
    const auto sums_at = [&](float factor) {
      std::vector<float> x = random_values(256, 1);
      for (float& value : x) value *= factor;
      const Matrix out = result(1, 32, DType::kF32);
      run(Q4Gemm{.x = {upload(x, 1, DType::kBF16)}, .weight = weight, .out = out}, stream());
      std::vector<float> sums = download(out);
      for (float& sum : sums) sum /= factor;
      return sums;
    };
    EXPECT_EQ(sums_at(0x1p45F), sums_at(1));
    EXPECT_EQ(sums_at(0x1p-45F), sums_at(1));
  }
}

TEST_P(Q4GemmTest, ShapesNeedNotFillAStripOrABlock) {
  for (const int rows : {2, 19}) {
    check(kNvFp4, DType::kBF16, rows, 1, 16);
    check(formats(DType::kF16)[0], DType::kF16, rows, 37, 8);
    check(formats(DType::kBF16)[2], DType::kBF16, rows, 22, 200);
    check(kMxFp4, DType::kBF16, rows, 16, 1440);
  }
}

TEST_P(Q4GemmTest, BlocksShareOutLargeWeights) {
  if (!on_gpu()) GTEST_SKIP() << "only a GPU splits the inputs";
  for (const int rows : {1, 3, 16, 24, 64, 130, 1100}) {
    check(formats(DType::kBF16)[0], DType::kBF16, rows, 5120, 2880);
  }
  // Tiles are shared by 2, by 3 or 4, and by 5 or 6 blocks, most of which have two pieces.
  for (const int outputs : {25600, 11520, 6800}) {
    check(formats(DType::kF16)[0], DType::kF16, 13, outputs, 1664);
  }
  for (const int rows : {1, 9, 200}) {
    check(kMxFp4, DType::kBF16, rows, 48, 25600);
    check(kNvFp4, DType::kF16, rows, 51200, 1024);
  }
}

TEST_P(Q4GemmTest, FewRowsAreNormalisedFirst) {
  for (const int rows : {1, 2, 3, 7}) {
    const Matrix x = random_rows(rows, 2200, DType::kBF16);
    const Q4Gemm op{.x = {x, random_rows(1, 2200, DType::kBF16), 0.1F},
                    .weight = random_weight(formats(DType::kBF16)[0], 48, 2200),
                    .bias = random_rows(1, 48, DType::kBF16),
                    .out = result(rows, 48, DType::kF32)};
    if (on_gpu() && !prefers_q4_gemv(rows, op.weight, stream())) {
      EXPECT_TRUE(refuses<InvalidArgument>("no kernel normalises", [&] { run(op, stream()); }));
      continue;
    }
    run(op, stream());
    const Matrix normed = poisoned(rows, 2200, DType::kBF16);
    run(NormOp{.residual = x, .weight = op.x.norm, .epsilon = 0.1F, .out = {normed}}, stream());
    // A few inputs may round the other way.
    EXPECT_LT(expected_sums(normed, op.weight, op.bias).error(download(op.out)), 5e-4);
  }
}

TEST_P(Q4GemmTest, OnADeterministicStreamARowsBitsDoNotDependOnItsBatch) {
  if (on_gpu() && !device().profile().wgmma)
    GTEST_SKIP() << "this GPU has no deterministic streams";
  const std::unique_ptr<Device> gpu = on_gpu() ? open_cuda_device(/*deterministic=*/true) : nullptr;
  const std::unique_ptr<Stream> own = (on_gpu() ? *gpu : device()).make_stream();
  const int most = on_gpu() ? 2100 : 15;
  const int outputs = on_gpu() ? 2048 : 40;
  for (const Q4Format& format : formats(DType::kBF16)) {
    const Matrix x = random_rows(most, 1088, DType::kBF16);
    const Q4Weight weight = random_weight(format, outputs, 1088);
    const auto last_row = [&](int rows) {
      const Matrix out = result(rows, outputs, DType::kF32);
      stream().synchronize();
      run(Q4Gemm{.x = {x.row_range(most - rows, rows)}, .weight = weight, .out = out}, *own);
      own->synchronize();
      return download(out.row_range(rows - 1, 1));
    };
    const std::vector<float> alone = last_row(1);
    for (const int rows : {2, 3, 8, 20, 600, 2100})
      EXPECT_TRUE(last_row(std::min(rows, most)) == alone);
  }
}

TEST_P(Q4GemmTest, ExpertsMultiplyTheirOwnPlaces) {
  for (const int rows : {1, 30, 45}) check_experts(kMxFp4, DType::kBF16, rows, 48, 160);
  check_experts(kNvFp4, DType::kF16, 9, 32, 64);
  if (!on_gpu()) return;
  for (const int rows : {2, 33, 170, 1000}) {
    check_experts(kMxFp4, DType::kBF16, rows, 2880, 1440);
    check_experts(formats(DType::kF16)[0], DType::kF16, rows, 1536, 768);
  }
}

TEST_P(Q4GemmTest, AWholeLayerOfExpertsEqualsThatOfItsDequantisedWeights) {
  const int hidden = on_gpu() ? 2240 : 64;
  const int width = on_gpu() ? 1088 : 128;
  int rows = 0;
  for (const Q4Format& format : formats(DType::kBF16)) {
    rows = rows % 4 + 1;
    const std::vector<std::int32_t> positions{0, 1, -1, 3};
    const Matrix x = random_rows(rows, hidden, DType::kBF16);
    Q4ExpertGemv op{
        .layer =
            {.batch = {.rows = rows, .cache_index = upload(positions)},
             .rule = {.experts = 8, .choices = 3, .normalise = true, .weighs_inputs = rows == 4},
             .logits = random_rows(rows, 8, DType::kF32),
             .first_expert = 1,
             .held_experts = 6,
             .x = {x, random_rows(1, hidden, DType::kBF16), 0.1F},
             .gated = poisoned(3 * rows, width, DType::kBF16),
             .shared = rows == 2 ? random_rows(rows, hidden, DType::kBF16) : Matrix{},
             .shared_gate = rows == 2 ? random_rows(rows, 1, DType::kF32) : Matrix{},
             .out = upload(download(x), rows, DType::kBF16),
             .adds = rows % 2 == 1,
             .activation = kClampedGate,
             .gate_up_bias = random_rows(1, 6 * 2 * width, DType::kBF16),
             .down_bias = random_rows(1, 6 * hidden, DType::kBF16)},
        .gate_up = random_weight(format, 2 * width, hidden, 6),
        .down = random_weight(format, hidden, width, 6)};
    if (on_gpu() && !has_gemv(stream())) GTEST_SKIP() << "this GPU has no kernels for few rows";
    ASSERT_TRUE(fits_q4_expert_gemv(rows, op.layer.rule, op.gate_up, op.down));
    run(op, stream());
    ExpertGemv wide = op.layer;
    wide.gate_up = {dequantised(op.gate_up, DType::kBF16)};
    wide.down = {dequantised(op.down, DType::kBF16)};
    wide.out = upload(download(x), rows, DType::kBF16);
    run(wide, stream());
    EXPECT_LT(relative_error(download(op.layer.out), download(wide.out)),
              2 * rounding(DType::kBF16))
        << rows;
  }
}

TEST_P(Q4GemmTest, InputsArePermutedForEachExpert) {
  const Routes routes = uneven_routes(9);
  std::vector<std::int32_t> order(5 * 24);
  for (std::int32_t& input : order) input = below(17) - 1;
  const Matrix x = random_rows(9, 16, DType::kBF16);
  const std::vector<float> values = download(x);
  const auto permuted = [&](int row, int expert) {
    std::vector<float> own;
    for (int k = 24 * expert; k < 24 * (expert + 1); ++k) {
      own.push_back(order[k] < 0 ? 0 : values[16 * row + order[k]]);
    }
    return own;
  };
  PermuteInputs op{.x = x, .order = upload(order), .out = poisoned(9, 24, DType::kBF16)};
  run(op, stream());
  EXPECT_EQ(download(op.out.row_range(8, 1)), permuted(8, 0));
  op = {x, op.order, poisoned(18, 24, DType::kBF16), routes, true};
  run(op, stream());
  const std::vector<std::int32_t> places = download(routes.places, 18);
  const std::vector<std::int32_t> chosen = download(routes.chosen, 18);
  for (int pair = 0; pair < 18; ++pair) {
    if (places[pair] < 0) continue;
    EXPECT_EQ(download(op.out.row_range(places[pair], 1)), permuted(pair / 2, chosen[pair] - 1));
  }
}

TM_TEST_ON_EACH_DEVICE(Q4GemmTest);

}  // namespace
}  // namespace tokenmill

#include <numeric>

#include "q4/q4_test.h"
#include "support/bad_input.h"

namespace tokenmill {
namespace {

class Q4RepackTest : public Q4Test {
 protected:
  // `expected(row, input)` is without NVFP4's scale for the output.
  template <class Expected>
  void expect_values(const Q4Weight& weight, int inputs, const Expected& expected) {
    const auto rows = static_cast<int>(weight.experts * weight.outputs);
    const std::vector<float> scales = weight.output_scales != nullptr
                                          ? download(weight.output_scales, rows)
                                          : std::vector<float>(rows, 1);
    std::vector<float> values(rows * inputs);
    for (int i = 0; i < rows * inputs; ++i) {
      values[i] = expected(i / inputs, i % inputs) * scales[i / inputs];
    }
    EXPECT_EQ(download(dequantised(weight, DType::kF32, inputs)), values);
  }

  // Runs the op over pieces of three stored rows, the last first.
  void repack_in_pieces(RepackQ4 op, Q4Plane plane, const StoredQ4& whole) {
    const bool spans_rows =
        plane != Q4Plane::kScales && whole.transposed == (whole.packing == Q4Packing::kInputs);
    const int unit = spans_rows ? 8 : 1;
    const std::int64_t total = whole.transposed ? whole.inputs : whole.outputs;
    op.plane = plane;
    for (std::int64_t first = (total - 1) / (3 * unit) * 3 * unit; first >= 0; first -= 3 * unit) {
      op.from = whole;
      op.from.data = static_cast<const std::byte*>(whole.data) + first / unit * whole.stride;
      (whole.transposed ? op.from.first_input : op.from.first_output) = first;
      (whole.transposed ? op.from.inputs : op.from.outputs) =
          std::min<std::int64_t>(3 * unit, total - first);
      run(op, stream());
    }
  }
};

TEST_P(Q4RepackTest, WordsOfEachWriterHoldTheCodesThatItsFormatNames) {
  const auto first_values = [&](std::uint32_t word, StoredQ4 from, int outputs) {
    const Q4Weight weight = zeroed({{Q4Codes::kInteger, 128, false, DType::kF16}, 1, outputs, 8});
    from.data = upload(std::vector<std::uint32_t>(8, word));
    run(RepackQ4{.from = from, .to = weight, .rows = outputs}, stream());
    const StoredQ4 ones{upload(std::vector<float>(8, 1)), 4, false, {}, DType::kF32, 0, 8, 0, 1};
    run(RepackQ4{.plane = Q4Plane::kScales, .from = ones, .to = weight, .rows = outputs}, stream());
    const Matrix values = dequantised(weight);
    const std::vector<float> all = download(values);
    std::vector<float> first(8);
    for (int i = 0; i < 8; ++i) first[i] = all[i * outputs] + 8;
    return first;
  };
  const std::vector<float> counting{0, 1, 2, 3, 4, 5, 6, 7};
  EXPECT_EQ(first_values(0x75316420, {nullptr, 4, true, Q4Packing::kAwqOutputs, {}, 0, 8, 0, 8}, 8),
            counting);
  EXPECT_EQ(first_values(0x76543210, {nullptr, 4, true, Q4Packing::kInputs, {}, 0, 1, 0, 8}, 1),
            counting);
}

TEST_P(Q4RepackTest, EveryFormatComesBackExactly) {
  for (const Q4Format& format : formats(DType::kBF16)) {
    const Quantised matrix = quantised(format.codes, 3 * 21, 168, format.group, format.zeros);
    const Q4Weight weight = zeroed({format, 3, 21, 168});
    repack(matrix, {.to = weight, .rows = 3 * 21});
    expect_values(weight, 168, [&](int row, int input) { return matrix.value(row, input); });
  }
}

TEST_P(Q4RepackTest, ARanksSliceOfFusedPartsComesFromPiecesInAnyStoredOrder) {
  struct Order {
    bool transposed;
    Q4Packing codes;
    Q4Packing zeros;
    int zero_offset;
    int group;
  };
  for (const Order& order : {Order{true, Q4Packing::kAwqOutputs, Q4Packing::kAwqOutputs, 0, 64},
                             Order{true, Q4Packing::kInputs, Q4Packing::kOutputs, 1, 320},
                             Order{false, Q4Packing::kInputs, Q4Packing::kOutputs, 0, 32}}) {
    constexpr int kFirstInput = 160;
    const int stored_group = order.group == 320 ? 0 : order.group;
    const int group = q4_integer_group(stored_group, kFirstInput);
    EXPECT_EQ(group, stored_group == 0 ? 128 : 32);
    const Q4Weight weight = zeroed({{Q4Codes::kInteger, group, true, DType::kF16}, 1, 40, 160});
    const Quantised parts[] = {quantised(Q4Codes::kInteger, 56, 320, order.group, true),
                               quantised(Q4Codes::kInteger, 24, 320, order.group, true)};
    for (int i = 0; i < 2; ++i) {
      const Quantised& part = parts[i];
      const RepackQ4 op{.to = weight,
                        .first_row = 28 * i,
                        .rows = part.outputs / 2,
                        .first_output = part.outputs / 2,
                        .first_input = kFirstInput,
                        .stored_group = stored_group,
                        .zero_offset = order.zero_offset};
      std::vector<int> zeros = part.zeros;
      const int groups = static_cast<int>(zeros.size()) / part.outputs;
      for (int at = 0; at < std::ssize(zeros); ++at) {
        zeros[at] -= order.zero_offset;
        if (zeros[at] < 0 && at / groups % 8 < 7) --zeros[at + groups];  // within a word
        zeros[at] &= 15;
      }
      repack_in_pieces(op, Q4Plane::kCodes,
                       stored(part.codes, part.outputs, order.transposed, order.codes));
      repack_in_pieces(op, Q4Plane::kScales, stored_scales(part, order.transposed, DType::kBF16));
      repack_in_pieces(op, Q4Plane::kZeros,
                       stored(zeros, part.outputs, order.transposed, order.zeros));
    }
    expect_values(weight, 160, [&](int row, int input) {
      return row < 28 ? parts[0].value(28 + row, kFirstInput + input)
                      : parts[1].value(row - 16, kFirstInput + input);
    });
  }
}

TEST_P(Q4RepackTest, AlternatingRowsBecomeGateAndUp) {
  const Quantised matrix = quantised(Q4Codes::kMxFp4, 2 * 32, 96, 32, false);
  const Q4Weight weight = zeroed({kMxFp4, 2, 32, 96});
  for (int part = 0; part < 4; ++part) {
    repack(matrix, {.to = weight,
                    .first_row = 16 * part,
                    .rows = 16,
                    .first_output = part / 2 * 32 + part % 2,
                    .output_step = 2});
  }
  expect_values(weight, 96, [&](int row, int input) {
    return matrix.value(row / 32 * 32 + row % 16 * 2 + row / 16 % 2, input);
  });
}

TEST_P(Q4RepackTest, ScatteredGroupsAreSortedAndFilledUp) {
  const Quantised matrix = quantised(Q4Codes::kInteger, 24, 256, 64, true);
  std::vector<int> group_of(256);
  for (int i = 0; i < 256; ++i) group_of[i] = i / 64;
  std::ranges::shuffle(group_of, random_);
  std::vector<std::int32_t> order;  // of the second of two ranks
  std::vector<std::int32_t> groups;
  for (int group = 0; group < 4; ++group) {
    for (int input = 0; input < 128; ++input) {
      if (group_of[128 + input] == group) order.push_back(input);
    }
    order.resize(round_up(order.size(), 32), -1);
    groups.resize(order.size() / 32, group);
  }
  Q4Weight weight = zeroed({{Q4Codes::kInteger, 32, true, DType::kF16}, 1, 24, std::ssize(order)});
  weight.order = upload(order);
  const RepackQ4 op{.to = weight, .rows = 24, .first_input = 128, .groups = upload(groups)};
  repack_in_pieces(op, Q4Plane::kCodes, stored(matrix.codes, 24, true, Q4Packing::kInputs));
  repack_in_pieces(op, Q4Plane::kScales, stored_scales(matrix, true));
  repack_in_pieces(op, Q4Plane::kZeros, stored(matrix.zeros, 24, true, Q4Packing::kOutputs));
  expect_values(weight, 128, [&](int row, int input) {
    return matrix.value(row, 128 + input, group_of[128 + input]);
  });
}

TEST_P(Q4RepackTest, RandomWeightsHaveTheirDeviationAndNoMean) {
  for (const Q4Format& format : formats(DType::kBF16)) {
    Q4Weight weight = zeroed({format, 2, 64, 512});
    if (format == kNvFp4)
      weight.output_scales = upload(std::vector(128, FillQ4::kDummyOutputScale));
    run(FillQ4{.out = weight, .rows = 128, .seed = 5, .deviation = 0.03F}, stream());
    const std::vector<float> values = download(dequantised(weight));
    const auto count = static_cast<double>(values.size());
    EXPECT_NEAR(std::accumulate(values.begin(), values.end(), 0.0) / count, 0, 0.0005);
    EXPECT_NEAR(
        std::sqrt(std::inner_product(values.begin(), values.end(), values.begin(), 0.0) / count),
        0.03, 0.001);
  }
}

TEST(Q4LayoutTest, WeightsTakeWithinFivePercentOfTheirFiles) {
  for (const int inputs : {576, 768, 1440, 2880, 5120}) {
    const auto ratio = [&](const Q4Format& format, int group, double group_bytes) {
      const double file_bytes = 1024 * (inputs / 2.0 + ceil_div(inputs, group) * group_bytes);
      return static_cast<double>(q4_bytes({format, 1, 1024, inputs})) / file_bytes;
    };
    EXPECT_LT(ratio({Q4Codes::kInteger, 128, true, DType::kF16}, 128, 2.5), 1.05);
    EXPECT_LT(ratio({Q4Codes::kInteger, 32, false, DType::kF16}, 32, 2), 1.05);
    if (inputs % 64 == 0) {
      EXPECT_LT(ratio({Q4Codes::kInteger, 128, false, DType::kF16}, inputs, 2), 1.05);
    }
    EXPECT_LT(ratio(kNvFp4, 16, 1), 1.05);
    EXPECT_LT(ratio(kMxFp4, 32, 1), 1.05);
  }
}

TEST(Q4LayoutTest, ShapesThatNoKernelTakesAreNamed) {
  const Q4Format small_groups{Q4Codes::kInteger, 16, false, DType::kF16};
  EXPECT_TRUE(refuses<InvalidArgument>("groups of 16", [&] {
    validate(Q4Weight{small_groups, 1, 16, 64}, "op");
  }));
  EXPECT_TRUE(refuses<InvalidArgument>("36 inputs", [&] {
    validate(Q4Weight{kMxFp4, 1, 16, 36}, "op");
  }));
  const RepackQ4 op{
      .plane = Q4Plane::kScales, .to = {kMxFp4, 1, 16, 64}, .first_input = 48, .stored_group = 32};
  EXPECT_TRUE(refuses<InvalidArgument>("from input 48", [&] { validate(op); }));
}

TM_TEST_ON_EACH_DEVICE(Q4RepackTest);

}  // namespace
}  // namespace tokenmill

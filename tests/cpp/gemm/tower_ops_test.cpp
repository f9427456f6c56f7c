#include <algorithm>

#include "kernels/tower/cut_patches.h"
#include "kernels/tower/tower.h"
#include "support/device_test.h"

namespace tokenmill {
namespace {

class TowerOpsTest : public DeviceTest {
 protected:
  static constexpr std::int64_t kCols = 2060;  // more than a block takes at once, and ragged
  const std::vector<float> table_ = random_values(4 * kCols, 1, 1, DType::kBF16);
};
TM_TEST_ON_EACH_DEVICE(TowerOpsTest);

TEST_P(TowerOpsTest, BlendingAddsNamedRowsOrPoolsConsecutiveOnes) {
  const Matrix table = upload(table_, 4, DType::kBF16);
  const Matrix out = poisoned(2, kCols, DType::kF32);
  run(BlendRows{.table = table, .taps = 2, .factor = 0.5F, .out = out}, stream());
  run(BlendRows{.table = table,
                .taps = 2,
                .ids = upload(std::vector<std::int32_t>{3, 1, -1, 0}),
                .weights = upload(std::vector<float>{0.25F, 2, 9, -1}),
                .adds = true,
                .out = out},
      stream());
  std::vector<float> expected(2 * kCols);
  for (std::int64_t col = 0; col < kCols; ++col) {
    const auto at = [&](int row) { return table_[row * kCols + col]; };
    expected[col] = (at(0) + at(1)) / 2 + at(3) / 4 + 2 * at(1);
    expected[kCols + col] = (at(2) + at(3)) / 2 - at(0);
  }
  EXPECT_LT(relative_error(download(out), expected), 1e-6);
}

TEST_P(TowerOpsTest, ColumnsAreClampedThenShiftedThenScaled) {
  const std::vector<float> shift = random_values(kCols, 2);
  const std::vector<float> scale = random_values(kCols, 3);
  const Matrix out = poisoned(4, kCols, DType::kF32);
  run(AdjustColumns{upload(table_, 4, DType::kBF16), upload(std::vector<float>{-0.5F, 1}),
                    upload(shift), upload(scale), out},
      stream());
  std::vector<float> expected = table_;
  for (std::int64_t i = 0; i < 4 * kCols; ++i) {
    expected[i] = (std::clamp(table_[i], -0.5F, 1.0F) - shift[i % kCols]) * scale[i % kCols];
  }
  EXPECT_LT(relative_error(download(out), expected), 1e-6);
}

// Two pictures of 4 x 12 pixels, in patches of 2 x 2 and three pictures deep.
TEST_P(TowerOpsTest, PixelsAreCutInEitherOrderAndNormalised) {
  std::vector<std::uint8_t> bytes(std::size_t{2} * 4 * 12 * 3);
  for (std::size_t i = 0; i < bytes.size(); ++i) bytes[i] = static_cast<std::uint8_t>(i * 7 % 251);
  CutPatches op{.pixels = upload(bytes),
                .pictures = 2,
                .rows = 2,
                .columns = 6,
                .side = 2,
                .depth = 3,
                .square = 2,
                .scale = {1, 2, 3},
                .shift = {0, -1, -2},
                .first = 6,
                .out = poisoned(1, 40, DType::kF32)};
  const auto at = [&](int picture, int y, int x, int channel) {
    return static_cast<float>(bytes[((picture * 4 + y) * 12 + x) * 3 + channel] * (channel + 1) -
                              channel);
  };
  run(op, stream());  // the third patch of the second square
  std::vector<float> expected(40);
  for (int i = 0; i < 36; ++i)
    expected[i] = at(std::min(i / 4 % 3, 1), 2 + i / 2 % 2, 4 + i % 2, i / 12);
  EXPECT_EQ(download(op.out), expected);

  op.pictures = op.depth = op.square = 1;
  op.channels_last = true;
  run(op, stream());  // the first patch of the second row
  expected.assign(40, 0);
  for (int i = 0; i < 12; ++i) expected[i] = at(0, 2 + i / 6, i / 3 % 2, i % 3);
  EXPECT_EQ(download(op.out), expected);
}

}  // namespace
}  // namespace tokenmill

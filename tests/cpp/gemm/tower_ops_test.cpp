#include <algorithm>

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

}  // namespace
}  // namespace tokenmill

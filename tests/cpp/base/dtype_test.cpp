#include "base/dtype.h"

#include <gtest/gtest.h>

#include <cmath>

namespace tokenmill {
namespace {

float rounded(float value, DType dtype) {
  std::uint32_t code = 0;
  narrow(&value, &code, dtype, 1);
  widen(&code, dtype, &value, 1);
  return value;
}

TEST(DType, EveryCodeSurvivesWideningAndNarrowing) {
  for (const DType dtype : {DType::kF16, DType::kBF16, DType::kFp8}) {
    for (std::uint32_t code = 0; code < 1U << (8 * size_of(dtype)); ++code) {
      float value = 0;
      std::uint32_t again = 0;
      widen(&code, dtype, &value, 1);
      narrow(&value, &again, dtype, 1);
      ASSERT_TRUE(std::isnan(value) || again == code) << name_of(dtype) << " " << code;
    }
  }
}

TEST(DType, NarrowingRoundsToNearestEven) {
  EXPECT_EQ(rounded(2049, DType::kF16), 2048);
  EXPECT_EQ(rounded(2051, DType::kF16), 2052);
  EXPECT_EQ(rounded(257, DType::kBF16), 256);
  EXPECT_EQ(rounded(259, DType::kBF16), 260);
  EXPECT_EQ(rounded(17, DType::kFp8), 16);
  EXPECT_EQ(rounded(0x1.8p-9F, DType::kFp8), 0x1p-8F);
}

TEST(DType, Fp8SaturatesWhereHalfOverflows) {
  EXPECT_EQ(rounded(-1e9F, DType::kFp8), -kFp8Max);
  EXPECT_EQ(rounded(65519, DType::kF16), 65504);
  EXPECT_TRUE(std::isinf(rounded(65520, DType::kF16)));
  EXPECT_TRUE(std::isnan(rounded(NAN, DType::kFp8)));
}

}  // namespace
}  // namespace tokenmill

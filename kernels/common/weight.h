#pragma once

#include <compare>

#include "kernels/common/operand.h"

namespace tokenmill {

// How one module is quantised, in a checkpoint or on the device.
struct WeightFormat {
  DType element = DType::kF32;
  Scaling scaling = Scaling::kNone;
  Scaling activations = Scaling::kNone;  // of its inputs; kTensor is static

  bool quantised() const { return scaling != Scaling::kNone; }
  auto operator<=>(const WeightFormat&) const = default;  // NOLINT(modernize-use-nullptr)
};

constexpr WeightFormat kFp8Rows{DType::kFp8, Scaling::kRow, Scaling::kRow};
constexpr WeightFormat kFp8Blocks{DType::kFp8, Scaling::kBlock, Scaling::kGroup};

// A layer's matrix on the device, in the one layout of its format whichever quantiser wrote it.
struct Weight {
  WeightFormat format{};
  std::int64_t outputs = 0;  // of all its experts, one after another
  std::int64_t inputs = 0;
  void* data = nullptr;
  float* scales = nullptr;       // as an `Operand`'s
  float* input_scale = nullptr;  // of static activations

  Matrix values() const { return {data, format.element, outputs, inputs}; }
  Operand operand() const { return {values(), format.scaling, scales}; }
};

}  // namespace tokenmill

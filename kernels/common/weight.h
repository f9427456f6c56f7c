#pragma once

#include <compare>

#include "kernels/common/operand.h"

namespace tokenmill {

// What a 4-bit code stands for. FP4 is E2M1.
enum class Q4Codes : std::uint8_t {
  kNone,
  kInteger,  // (code - zero point) * scale
  kNvFp4,    // FP4 * an E4M3 scale for 16 inputs * an FP32 scale for the output
  kMxFp4,    // FP4 * 2^(scale - 127) for 32 inputs
};

struct Q4Format {
  Q4Codes codes = Q4Codes::kNone;
  // Inputs that share a scale. For integers it is 32, 64 or 128; see `q4_integer_group`.
  int group = 0;
  bool zeros = false;  // integers have a zero point for each scale; otherwise it is 8
  // FP4's scales are bytes. Integers' have the activations' type on a GPU, and any other on the
  // CPU.
  DType scales = DType::kFp8;

  bool present() const { return codes != Q4Codes::kNone; }
  auto operator<=>(const Q4Format&) const = default;  // NOLINT(modernize-use-nullptr)
};

constexpr Q4Format kNvFp4{Q4Codes::kNvFp4, 16};
constexpr Q4Format kMxFp4{Q4Codes::kMxFp4, 32};

// `experts` matrices of 4-bit codes, [outputs, inputs] each, as kernels/q4/layout.h lays them out.
struct Q4Weight {
  Q4Format format{};
  int experts = 1;
  std::int64_t outputs = 0;
  std::int64_t inputs = 0;  // a multiple of 8
  // `q4_bytes` at a multiple of 16, which are zeros before they are filled.
  std::byte* data = nullptr;
  const float* output_scales = nullptr;  // [experts, outputs], for NVFP4 alone
  // Null, or [experts, inputs]: the layer's input that each column multiplies, or -1 for a column
  // that only fills its group. GEMMs then take x from `PermuteInputs`.
  const std::int32_t* order = nullptr;
};

// How one module is quantised, in a checkpoint or on the device.
struct WeightFormat {
  DType element = DType::kF32;  // under `q4`, the activations' type
  Scaling scaling = Scaling::kNone;
  Scaling activations = Scaling::kNone;  // of its inputs; kTensor is static
  Q4Format q4{};                         // if it is present, neither scaling is

  bool quantised() const { return scaling != Scaling::kNone; }  // to FP8
  auto operator<=>(const WeightFormat&) const = default;        // NOLINT(modernize-use-nullptr)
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
  Q4Weight q4{};                 // in place of those three, if the format has 4 bits

  Matrix values() const { return {data, format.element, outputs, inputs}; }
  Operand operand() const { return {values(), format.scaling, scales}; }
};

}  // namespace tokenmill

#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "kernels/common/operand.h"
#include "kernels/pointwise/activation.h"
#include "support/device_test.h"

namespace tokenmill {

// An operand on the device, and the values that it stands for.
struct KnownOperand {
  Operand operand;
  std::vector<float> values;
};

// The gates that GEMMs fuse besides plain SiLU. Sums of deviation 1 often pass the limit.
constexpr Activation kOtherGates[] = {{Activation::kGeluTanh},
                                      {.alpha = 1.702F, .limit = 1.25F, .up_offset = 1}};

inline double expected_glu(const Activation& activation, double gate, double up) {
  if (const double limit = activation.limit; limit > 0) {
    gate = std::min(gate, limit);
    up = std::clamp(up, -limit, limit);
  }
  const double share =
      activation.kind == Activation::kSilu
          ? 1 / (1 + std::exp(-activation.alpha * gate))
          : (1 + std::tanh(0.7978845608 * (gate + 0.044715 * gate * gate * gate))) / 2;
  return gate * share * (up + activation.up_offset);
}

class LinearOpTest : public DeviceTest {
 protected:
  // The types that activations have on this device.
  std::vector<DType> activation_types() const {
    if (on_gpu()) return {DType::kBF16, DType::kF16};
    return {DType::kBF16, DType::kF16, DType::kF32};
  }

  // The relative error of rounding once to a type, in the Euclidean norm, with room for FP32 sums.
  static double rounding(DType dtype) {
    if (dtype == DType::kFp8) return 0.036;
    if (dtype == DType::kF32) return 2e-6;
    return dtype == DType::kBF16 ? 2.3e-3 : 3e-4;
  }

  // Random values; FP8 ones get scales that differ from one another.
  KnownOperand random_operand(std::int64_t rows, std::int64_t cols, DType dtype, Scaling scaling,
                              float deviation = 1) {
    const bool fp8 = scaling != Scaling::kNone;
    if (fp8) dtype = DType::kFp8;
    KnownOperand known{{}, random_values(rows * cols, ++seed_, fp8 ? 64 : deviation, dtype)};
    known.operand = {upload(known.values, rows, dtype), scaling};
    if (!fp8) return known;
    std::vector<float> scales = random_values(scale_count(scaling, rows, cols), ++seed_);
    for (float& scale : scales) scale = (0.5F + std::abs(scale)) * deviation / 64;
    known.operand.scales = upload(scales);
    apply_scales(known.operand, scales, known.values);
    return known;
  }

  // Poisoned, but for a static scale.
  Operand output(std::int64_t rows, std::int64_t cols, DType dtype, Scaling scaling,
                 float static_scale = 0.05F) {
    if (scaling == Scaling::kNone) return {poisoned(rows, cols, dtype)};
    Operand out{poisoned(rows, cols, DType::kFp8), scaling};
    out.scales = scaling == Scaling::kTensor
                     ? upload(std::vector<float>{static_scale})
                     : static_cast<float*>(poisoned(4 * scale_count(scaling, rows, cols)));
    return out;
  }

  std::vector<float> scaled_values(const Operand& operand) {
    std::vector<float> values = download(operand.values);
    if (operand.scaling == Scaling::kNone) return values;
    const std::int64_t count =
        scale_count(operand.scaling, operand.values.rows, operand.values.cols);
    apply_scales(operand, download(operand.scales, count), values);
    return values;
  }

 private:
  static void apply_scales(const Operand& operand, const std::vector<float>& scales,
                           std::vector<float>& values) {
    const std::int64_t cols = operand.values.cols;
    for (std::int64_t i = 0; i < std::ssize(values); ++i) {
      values[i] *= scales[scale_index(operand, i / cols, i % cols)];
    }
  }

  std::uint64_t seed_ = 0;
};

}  // namespace tokenmill

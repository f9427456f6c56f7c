#pragma once

#include <cmath>

#include "base/matrix.h"
#include "kernels/common/op.h"
#include "kernels/pointwise/activation.h"

namespace tokenmill {

enum class Formula : std::uint8_t {
  kScale,        // in * factor
  kActivate,     // activation(in)
  kSoftcap,      // factor * tanh(in / factor)
  kSigmoidGate,  // in * sigmoid(other)
  kAdd,          // in + other
};

// A formula of each value by itself, in FP32. No matrix is FP8, and `out` may be an input.
struct Pointwise {
  static constexpr const char* kName = "pointwise";
  Formula formula = Formula::kScale;
  Activation activation = Activation::kSilu;
  Matrix in{};     // [rows, cols]
  Matrix other{};  // [rows, cols], if the formula has it
  float factor = 1;
  Matrix out{};  // [rows, cols]

  Cost cost() const { return {static_cast<double>(in.bytes() + other.bytes() + out.bytes()), 0}; }

  TM_PORTABLE float apply(float x, float y) const {
    if (formula == Formula::kScale) return x * factor;
    if (formula == Formula::kActivate) return activate(activation, x);
    if (formula == Formula::kSoftcap) return factor * tanhf(x / factor);
    return formula == Formula::kAdd ? x + y : x / (1 + expf(-y));
  }
};

void validate(const Pointwise& op);
void run_cpu(const Pointwise& op, ThreadPool& pool);
void run_cuda(const Pointwise& op, CudaStream& stream);

}  // namespace tokenmill

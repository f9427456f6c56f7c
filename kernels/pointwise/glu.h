#pragma once

#include "kernels/common/op.h"
#include "kernels/common/operand.h"
#include "kernels/pointwise/activation.h"

namespace tokenmill {

// out = activation(gate) * up, in FP32: SwiGLU, GeGLU and the like.
struct Glu {
  static constexpr const char* kName = "glu";
  Matrix gate_up{};  // [rows, 2 * width]: the gate's columns, then up's
  Operand out{};     // [rows, width], of the same type or FP8
  Activation activation = Activation::kSilu;

  Cost cost() const { return {static_cast<double>(gate_up.bytes() + out.values.bytes()), 0}; }
};

void validate(const Glu& op);
void run_cpu(const Glu& op, ThreadPool& pool);
void run_cuda(const Glu& op, CudaStream& stream);

}  // namespace tokenmill

#pragma once

#include "kernels/common/op.h"
#include "kernels/common/operand.h"

namespace tokenmill {

// out = silu(gate) * up, in FP32.
struct SwiGlu {
  static constexpr const char* kName = "swiglu";
  Matrix gate_up{};  // [rows, 2 * width]: the gate's columns, then up's
  Operand out{};     // [rows, width], of the same type or FP8

  Cost cost() const { return {static_cast<double>(gate_up.bytes() + out.values.bytes()), 0}; }
};

void validate(const SwiGlu& op);
void run_cpu(const SwiGlu& op, ThreadPool& pool);
void run_cuda(const SwiGlu& op, CudaStream& stream);

}  // namespace tokenmill

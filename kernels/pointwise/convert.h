#pragma once

#include "kernels/common/op.h"
#include "kernels/common/operand.h"

namespace tokenmill {

// Copies values between any two types: it casts, quantises, and widens FP8 by its scales. `out` may
// have any scaling but kBlock.
struct Convert {
  static constexpr const char* kName = "convert";
  Operand in{};   // [rows, cols]
  Operand out{};  // [rows, cols]

  Cost cost() const { return {static_cast<double>(in.values.bytes() + out.values.bytes()), 0}; }
};

void validate(const Convert& op);
void run_cpu(const Convert& op, ThreadPool& pool);
void run_cuda(const Convert& op, CudaStream& stream);

}  // namespace tokenmill

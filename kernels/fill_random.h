#pragma once

#include "kernels/op.h"
#include "kernels/operand.h"

namespace tokenmill {

// Uniform values in mean +- spread, keyed by (seed, row, column): the same on every device.
struct FillRandom {
  static constexpr const char* kName = "fill_random";
  Matrix out{};  // of any type
  std::uint64_t seed = 0;
  float mean = 0;
  float spread = 0;

  Cost cost() const { return {static_cast<double>(out.bytes()), 0}; }
};

void run_cpu(const FillRandom& op, ThreadPool& pool);
void run_cuda(const FillRandom& op, CudaStream& stream);

}  // namespace tokenmill

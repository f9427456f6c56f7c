#pragma once

#include "device/cpu_stream.h"

// An op is a struct of plain arguments with a `kName`, a `cost()` unless that is negligible, and
// two functions, `run_cpu` and `run_cuda`. Pointers are to the memory of the stream's device. An op
// neither allocates device memory per call nor reads it from the host, so it can be captured.
// On a deterministic stream, as the CPU's always is, a row's result never depends on other rows.

namespace tokenmill {

class CudaStream;

// The least that an op must move and compute.
struct Cost {
  double bytes = 0;
  double flops = 0;
};

#ifdef TOKENMILL_CUDA
constexpr bool kHasCuda = true;
#else
constexpr bool kHasCuda = false;
#endif

CudaStream& as_cuda(Stream& stream);

template <class Op>
void run(const Op& op, Stream& stream) {
  if (stream.kind() == DeviceKind::kCpu) {
    auto& cpu = static_cast<CpuStream&>(stream);
    cpu.enqueue([op, &cpu] { run_cpu(op, cpu.pool()); });
  } else if constexpr (kHasCuda) {
    run_cuda(op, as_cuda(stream));
  }
}

}  // namespace tokenmill

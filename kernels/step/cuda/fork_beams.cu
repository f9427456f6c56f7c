#include <algorithm>

#include "kernels/common/cuda/launch.cuh"
#include "kernels/step/fork_beams.h"

namespace tokenmill {
namespace {

constexpr int kForkThreads = 256;
constexpr int kForkLoads = 4;

// The blocks along x share beam y.
__global__ void __launch_bounds__(kForkThreads)
    fork_beams_kernel(const __grid_constant__ ForkBeams op) {
  const std::int64_t first = blockIdx.x * kForkThreads + threadIdx.x;
  const std::int64_t stride = gridDim.x * kForkThreads;
  const auto copy = [&](std::byte* to, const std::byte* from, std::int64_t bytes) {
    const std::int64_t count = bytes / sizeof(uint4);
    for (std::int64_t at = first; at < count; at += kForkLoads * stride) {
      uint4 loaded[kForkLoads];
#pragma unroll
      for (int i = 0; i < kForkLoads; ++i) {
        loaded[i] = reinterpret_cast<const uint4*>(from)[min(at + i * stride, count - 1)];
      }
#pragma unroll
      for (int i = 0; i < kForkLoads; ++i) {
        if (at + i * stride < count) reinterpret_cast<uint4*>(to)[at + i * stride] = loaded[i];
      }
    }
  };
  for (int index = static_cast<int>(blockIdx.y); index < op.beams; index += gridDim.y) {
    op.fork(index, first == 0, copy);
  }
}

}  // namespace

void run_cuda(const ForkBeams& op, CudaStream& stream) {
  // Enough that the GPU is full if only a quarter of the beams fork.
  const int sharers = std::clamp(32 * stream.gpu().sms / op.beams, 8, 256);
  launch(fork_beams_kernel,
         {.blocks = dim3(sharers, std::min(op.beams, 1 << 15)), .threads = kForkThreads}, stream,
         op);
}

}  // namespace tokenmill

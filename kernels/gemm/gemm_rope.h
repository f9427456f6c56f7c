#pragma once

#include "kernels/attention/rope.h"
#include "kernels/gemm/gemm.h"

namespace tokenmill {

// `gemm`, whose output is `rope.qkv`, and then `rope`. Fused, keys and values go straight to the
// cache and their columns of that matrix stay unwritten.
struct GemmAndRope {
  static constexpr const char* kName = "gemm_and_rope";
  Gemm gemm{};
  RopeAndCache rope{};

  Cost cost() const { return gemm.cost(); }
};

// Whether one kernel does both, faster than two. Only then may the op be run on a GPU.
bool can_fuse_cuda(const GemmAndRope& op, CudaStream& stream);
inline bool can_fuse(const GemmAndRope& op, Stream& stream) {
  if constexpr (kHasCuda) {
    if (stream.kind() == DeviceKind::kCuda) return can_fuse_cuda(op, as_cuda(stream));
  }
  return false;
}

inline void run_cpu(const GemmAndRope& op, ThreadPool& pool) {
  run_cpu(op.gemm, pool);
  run_cpu(op.rope, pool);
}
void run_cuda(const GemmAndRope& op, CudaStream& stream);

}  // namespace tokenmill

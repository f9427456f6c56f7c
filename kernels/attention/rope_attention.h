#pragma once

#include "kernels/attention/attention.h"
#include "kernels/attention/rope.h"

namespace tokenmill {

// `rope`, and then `attention` with its queries. Fused, `rope.qkv` is left as it was.
struct RopeAndAttention {
  static constexpr const char* kName = "rope_and_attention";
  RopeAndCache rope{};
  PagedAttention attention{};

  Cost cost() const { return attention.cost(); }
};

// Whether attention's kernel can do this too. Only then may the op be run on a GPU. That is for a
// few decoding rows, whose heads have norms and so cannot be finished by their GEMM.
bool fuses_into_attention_cuda(const RopeAndCache& rope, const CudaStream& stream);
inline bool fuses_into_attention(const RopeAndCache& rope, Stream& stream) {
  if constexpr (kHasCuda) {
    if (stream.kind() == DeviceKind::kCuda) return fuses_into_attention_cuda(rope, as_cuda(stream));
  }
  return false;
}

inline void run_cpu(const RopeAndAttention& op, ThreadPool& pool) {
  run_cpu(op.rope, pool);
  run_cpu(op.attention, pool);
}
void run_cuda(const RopeAndAttention& op, CudaStream& stream);

}  // namespace tokenmill

#include "kernels/attention/attention.h"

#include "base/error.h"

namespace tokenmill {

std::int64_t attention_workspace_bytes(const Batch& batch, const AttentionShape& shape,
                                       Stream& stream) {
  check_kv_cache(PlanAttention::kName, shape, {}, KvCache{}.dtype);
  if constexpr (kHasCuda) {
    if (stream.kind() == DeviceKind::kCuda) {
      return cuda_attention_workspace_bytes(batch, shape, as_cuda(stream));
    }
  }
  return kStateAlignment;  // the CPU only notes what was planned for
}

void check_attention(const PagedAttention& op) {
  check_kv_cache(PagedAttention::kName, op.shape, op.cache, op.queries.dtype);
  require(op.softmax_scale > 0, "attention: the softmax scale must be positive, not {}",
          op.softmax_scale);
  require(op.scores.softcap == 0 || op.scores.slopes == nullptr,
          "attention: scores cannot have both a soft cap and ALiBi");
  const DType out = op.out.values.dtype;
  const bool by_heads = op.out.scaling == Scaling::kGroup && op.shape.head_dim == kScaleBlock &&
                        !op.scores.change_scores();
  require(
      out == DType::kFp8 ? op.out.scaling == Scaling::kTensor || by_heads
                         : out == op.queries.dtype && op.out.scaling == Scaling::kNone,
      "attention: the output must be {} or FP8 with one static scale or one for each head of 128",
      name_of(op.queries.dtype));
}

}  // namespace tokenmill

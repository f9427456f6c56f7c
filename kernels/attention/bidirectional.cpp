#include "kernels/attention/bidirectional.h"

#include "base/error.h"
#include "kernels/common/operand.h"

namespace tokenmill {

void validate(const BidirectionalAttention& op) {
  const char* name = BidirectionalAttention::kName;
  require(op.kv_heads > 0 && op.heads % op.kv_heads == 0, "{}: {} heads over {} KV heads", name,
          op.heads, op.kv_heads);
  require(op.head_dim > 0 && op.head_dim % 8 == 0 && op.head_dim <= kMaxBidirectionalHeadDim,
          "{}: the head size {} is not a multiple of 8 up to {}", name, op.head_dim,
          kMaxBidirectionalHeadDim);
  const std::int64_t head_dim = op.head_dim;
  require_matrix(op.qkv, op.batch.rows, (op.heads + 2 * op.kv_heads) * head_dim, op.out.dtype, name,
                 "qkv");
  require_matrix(op.out, op.batch.rows, op.heads * head_dim, op.qkv.dtype, name, "out");
}

}  // namespace tokenmill

#include "kernels/attention/heads.h"

#include "base/error.h"

namespace tokenmill {

bool PrepareHeads::plain() const {
  const int size = base.shape.head_dim;
  return rules.plain() && key_dim == size && value_dim == size && size <= kMaxPlainHeadDim &&
         base.angles.cols % 8 == 0 && base.query_norm.rows <= 1 && base.key_norm.rows <= 1 &&
         !query_bias.present() && !key_bias.present();
}

void validate(const PrepareHeads& op) {
  const AttentionShape& shape = op.base.shape;
  check_kv_cache(PrepareHeads::kName, shape, op.base.cache, op.base.qkv.dtype);
  const auto fits = [&](int size) { return size > 0 && size % 4 == 0 && size <= shape.head_dim; };
  require(fits(op.key_dim) && fits(op.value_dim) && op.base.angles.cols % 2 == 0 &&
              op.base.angles.cols <= op.key_dim &&
              (op.rules.columns != KvColumns::kKeys || op.key_dim == op.value_dim),
          "prepare_heads: keys of {}, of which {} rotate, and values of {} do not fit heads of {}",
          op.key_dim, op.base.angles.cols, op.value_dim, shape.head_dim);
  require(!op.rules.norms_span_heads || (!op.rules.layer_norm && !op.rules.norms_follow_rope),
          "prepare_heads: a norm over all heads must be an RMSNorm before RoPE");
}

void validate(const FinishHeads& op) {
  const std::int64_t unit = std::int64_t{4} * op.heads;
  require(op.heads > 0 && op.in.cols % unit == 0 && op.out.cols % unit == 0 &&
              op.out.cols <= op.in.cols &&
              (!op.gate.present() || op.gate.cols == op.heads || op.gate.cols == op.out.cols),
          "finish_heads: the matrices do not fit {} heads, in multiples of 4", op.heads);
}

}  // namespace tokenmill

#include "kernels/attention/kv_cache.h"

#include "base/error.h"

namespace tokenmill {

void check_kv_cache(const char* op, const AttentionShape& shape, const KvCache& cache,
                    DType activations) {
  require(shape.kv_heads > 0 && shape.heads > 0 && shape.heads % shape.kv_heads == 0,
          "{}: {} heads cannot share {} KV heads evenly", op, shape.heads, shape.kv_heads);
  require(shape.head_dim > 0 && shape.head_dim % 8 == 0 &&
              (shape.head_dim <= kMaxPlainHeadDim || shape.head_dim == kMaxHeadDim),
          "{}: the head size is {}; it must be a multiple of 8 up to {}, or {}", op, shape.head_dim,
          kMaxPlainHeadDim, kMaxHeadDim);
  if (cache.dtype == DType::kFp8) {
    require(shape.head_dim % 16 == 0,
            "{}: an FP8 KV cache needs a head size that is a multiple of 16, not {}", op,
            shape.head_dim);
    require(cache.key_scale > 0 && cache.value_scale > 0,
            "{}: the scales of an FP8 KV cache must be positive, not {} and {}", op,
            cache.key_scale, cache.value_scale);
  } else {
    require(cache.dtype == activations, "{}: a {} KV cache cannot serve {} activations", op,
            name_of(cache.dtype), name_of(activations));
  }
}

}  // namespace tokenmill

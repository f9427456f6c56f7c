#include "layers/attention/attention_spec.h"

#include <bit>

#include "base/error.h"

namespace tokenmill {

void check_attention_spec(const AttentionSpec& spec, const std::string& path) {
  const auto need = [&](bool holds, const char* rule) { require(holds, "{}: {}", path, rule); };
  const AttentionShape& shape = spec.shape;
  const auto is_head_size = [](int size) {
    return size > 0 && size % 4 == 0 && size <= kMaxHeadDim;
  };
  need(shape.heads > 0 && shape.kv_heads > 0 && shape.heads % shape.kv_heads == 0,
       "kv_heads must divide heads");
  need(is_head_size(shape.head_dim) && is_head_size(spec.value_size()),
       "head_dim and value_dim must be multiples of 4, up to 512");
  need(shape.visibility.chunk == 0 ||
           std::has_single_bit(static_cast<unsigned>(shape.visibility.chunk)),
       "the size of attention's chunks must be a power of two");
  need(2 * std::ssize(spec.rope.frequencies) <= shape.head_dim,
       "RoPE has more frequencies than a head has pairs");
  need(spec.temperature.period > 0 && spec.temperature.offset >= 0,
       "the temperature's period must be positive, and its offset not negative");
  need(spec.alibi_slopes.empty() || std::ssize(spec.alibi_slopes) == shape.heads,
       "alibi_slopes must have one for each head");
  need(spec.alibi_slopes.empty() || spec.softcap == 0,
       "softcap and alibi_slopes exclude each other");
  need(!spec.values_from_keys || spec.value_size() == shape.head_dim,
       "values_from_keys needs values as wide as the keys");

  const bool one_module = spec.names.queries == spec.names.keys &&
                          spec.names.keys == spec.names.values && !spec.values_from_keys &&
                          !spec.kv_from;
  need(one_module || (spec.qkv_groups == 1 && !spec.values_first),
       "qkv_groups and values_first need queries, keys and values in one module");
  need(spec.qkv_groups > 0 && shape.kv_heads % spec.qkv_groups == 0,
       "qkv_groups must divide kv_heads");
  need(!spec.gate_in_queries() || (!spec.gate->per_head && spec.names.queries != spec.names.keys &&
                                   spec.value_size() == shape.head_dim),
       "a gate without a name needs queries in a module of their own, and as many channels");
  need(!spec.output_norm || !(spec.output_norm->layer_norm || spec.output_norm->bias),
       "output_norm must be an RMSNorm with no bias");

  if (!spec.head_norms) return;
  const NormSpec& norm = *spec.head_norms;
  const HeadNormKind kind = spec.head_norm_kind;
  need(kind != HeadNormKind::kAllHeads || !(norm.layer_norm || spec.norms_follow_rope),
       "head_norms over all heads must be RMSNorms before RoPE");
  need(kind == HeadNormKind::kShared || kind == HeadNormKind::kAllHeads ||
           !(norm.one_plus || norm.bias || norm.weightless),
       "head_norms with a weight for each head cannot be one_plus, biased or weightless");
}

}  // namespace tokenmill

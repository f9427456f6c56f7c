#include "layers/attention/kv_pages.h"

#include <algorithm>

#include "base/error.h"
#include "layers/attention/projections.h"

namespace tokenmill {
namespace {

int narrower_window(int first, int second) {
  return first > 0 && second > 0 ? std::min(first, second) : std::max(first, second);
}

AttentionShape cached_shape(const Scope& scope, const AttentionSpec& spec) {
  int size = std::max(spec.shape.head_dim, spec.value_size());
  if (size % 8 != 0) size = round_up(size, 16);  // which suits FP8 too
  // No row sees more than a chunk, so the cache may drop what lies further back.
  const auto [window, chunk] = spec.shape.visibility;
  return {.heads = scope.own_heads(spec.shape.heads, "attention"),
          .kv_heads = static_cast<int>(scope.share_heads(spec.shape.kv_heads, 1).count),
          .head_dim = size > kMaxPlainHeadDim ? kMaxHeadDim : size,
          .visibility = {scope.limited_window(narrower_window(window, chunk)), chunk}};
}

StoredNorm stored_norm(const Scope& module, const NormSpec& norm, int size) {
  return {module.path(), norm.one_plus, norm.bias, norm.weightless ? size : 0};
}

KvSource kv_source(const Scope& parent, const AttentionSpec& spec) {
  const Scope scope = parent / spec.name;
  const QkvParts parts = qkv_parts(scope, spec);
  KvSource source{
      .module = scope.path(),
      .keys = parts.keys,
      .values = spec.values_from_keys ? parts.keys : parts.values,
      .normed_values = spec.value_norm_epsilon > 0 ? spec.value_size() : 0,
      .bias = spec.qkv_bias,
      .rope_factor = spec.norms_follow_rope && spec.head_norms ? 1 : spec.rope.largest_factor()};
  for (const NormSpec& norm : spec.input_norms) {
    source.input_norms.push_back(stored_norm(parent / norm.name, norm, scope.context().hidden));
  }
  if (!spec.head_norms) return source;
  const bool all_heads = spec.head_norm_kind == HeadNormKind::kAllHeads;
  source.normed_keys = spec.shape.head_dim * (all_heads ? spec.shape.kv_heads : 1);
  const Scope module = scope / spec.names.key_norm;
  const bool listed = spec.head_norm_kind == HeadNormKind::kListed;
  for (int head = 0; head < (listed ? spec.shape.kv_heads : 1); ++head) {
    source.key_norms.push_back(
        stored_norm(listed ? module / "norms" / head : module, *spec.head_norms, 1));
  }
  return source;
}

KvPages own_kv_pages(const Scope& parent, const AttentionSpec& spec, const AttentionShape& shape) {
  BuildContext& context = parent.context();
  if (context.kv_dtype == DType::kFp8 && shape.head_dim % 16 != 0) {
    require(!context.kv_dtype_demanded,
            "an FP8 KV cache needs a head size that is a multiple of 16, and this model's is {}; "
            "leave the cache's dtype at auto",
            shape.head_dim);
    context.kv_dtype = context.dtype;
  }
  return {
      shape,
      {.state = context.state.declare_paged(kv_bytes_per_token(shape, context.kv_dtype),
                                            shape.visibility.window),
       .dtype = context.kv_dtype},
      derive_kv_scales(kv_source(parent, spec), context.kv_dtype == DType::kFp8, context.weights)};
}

std::string kv_pages_key(int layer) { return text("kv pages {}", layer); }

KvPages borrowed_kv_pages(const Scope& scope, AttentionShape shape, int layer) {
  BuildContext& context = scope.context();
  require(layer >= 0 && layer < context.layer, "{}: kv_from is {}, and must be an earlier layer",
          scope.path(), layer);
  derive_kv_scales({.module = scope.path()}, /*fp8=*/false, context.weights);  // they may be stored
  const KvPages source = scope.shared(kv_pages_key(layer), [&] {
    require(context.weights.skips(),
            "{} reads the keys and values of layer {}, which has none on the same pipeline stage; "
            "use fewer stages",
            scope.path(), layer);
    return KvPages{shape};
  });
  require(source.shape.kv_heads == shape.kv_heads && source.shape.head_dim == shape.head_dim,
          "{}: kv_from is {}, whose KV heads differ in number or size", scope.path(), layer);
  shape.visibility.window =
      narrower_window(shape.visibility.window, source.shape.visibility.window);
  return {shape, source.unscaled, source.scales};
}

}  // namespace

KvPages declare_kv_pages(const Scope& parent, const AttentionSpec& spec) {
  const Scope scope = parent / spec.name;
  check_attention_spec(spec, scope.path());
  const AttentionShape shape = cached_shape(scope, spec);
  KvPages pages = spec.kv_from ? borrowed_kv_pages(scope, shape, *spec.kv_from)
                               : own_kv_pages(parent, spec, shape);
  scope.shared(kv_pages_key(scope.context().layer), [&] { return pages; });
  return pages;
}

}  // namespace tokenmill

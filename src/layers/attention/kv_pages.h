#pragma once

#include "checkpoint/kv_scales.h"
#include "layers/attention/attention_spec.h"

namespace tokenmill {

// The keys and values that a layer attends to, as this rank's kernels see them.
struct KvPages {
  AttentionShape shape{};  // with heads padded to a size that the kernels take
  KvCache unscaled{};
  Derived<KvScales> scales = std::make_shared<KvScales>();

  KvCache cache() const {
    KvCache scaled = unscaled;
    scaled.key_scale = scales->key;
    scaled.value_scale = scales->value;
    return scaled;
  }
};

// Declares the layer's pages, or finds those of `spec.kv_from`. `parent` holds attention's module.
KvPages declare_kv_pages(const Scope& parent, const AttentionSpec& spec);

}  // namespace tokenmill

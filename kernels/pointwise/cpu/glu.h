#pragma once

#include "kernels/common/cpu/rows.h"
#include "kernels/pointwise/activation.h"

namespace tokenmill {

inline bool is_plain_gelu(const Activation& activation) {
  return activation.kind == Activation::kGelu && activation.limit <= 0;
}

// gate = activate(gate, up)
inline void apply_glu(const Activation& activation, float* gate, const float* up,
                      std::int64_t count) {
  if (activation.is_plain_silu()) return apply_swiglu(gate, up, count);
  if (is_plain_gelu(activation)) {
    apply_gelu(gate, count);
    for (std::int64_t i = 0; i < count; ++i) gate[i] *= up[i] + activation.up_offset;
    return;
  }
  for (std::int64_t i = 0; i < count; ++i) gate[i] = activate(activation, gate[i], up[i]);
}

}  // namespace tokenmill

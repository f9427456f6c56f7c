#pragma once

#include <cmath>
#include <cstdint>

#include "base/portable.h"

namespace tokenmill {

// An MLP's nonlinearity. With a gate it is `activate(gate) * (up + up_offset)`, so gpt-oss's
// clamped SwiGLU is `{.alpha = 1.702F, .limit = 7, .up_offset = 1}`.
struct Activation {
  enum Kind : std::uint8_t { kSilu, kGelu, kGeluTanh, kRelu, kSquaredRelu };

  Kind kind = kSilu;
  float alpha = 1;  // SiLU is x * sigmoid(alpha * x)
  float limit = 0;  // if positive, x is first cut to at most this, and up to within +-this
  float up_offset = 0;

  TM_PORTABLE bool is_plain_silu() const {
    return kind == kSilu && alpha == 1 && limit <= 0 && up_offset == 0;
  }
  // x times the sigmoid of a polynomial in x, which is what GEMMs can fuse.
  TM_PORTABLE bool is_sigmoidal() const { return kind == kSilu || kind == kGeluTanh; }
};

// NaN stays NaN, in both.
TM_PORTABLE float activate(const Activation& activation, float x) {
  if (activation.limit > 0 && x > activation.limit) x = activation.limit;
  if (activation.kind == Activation::kSilu) return x / (1 + expf(-activation.alpha * x));
  if (activation.kind == Activation::kGelu) return 0.5F * x * (1 + erff(0.70710678F * x));
  if (activation.kind == Activation::kGeluTanh) {
    return 0.5F * x * (1 + tanhf(0.79788456F * (x + 0.044715F * x * x * x)));
  }
  if (x < 0) return 0;
  return activation.kind == Activation::kRelu ? x : x * x;
}

TM_PORTABLE float activate(const Activation& activation, float gate, float up) {
  if (activation.limit > 0 && fabsf(up) > activation.limit) up = copysignf(activation.limit, up);
  return activate(activation, gate) * (up + activation.up_offset);
}

}  // namespace tokenmill

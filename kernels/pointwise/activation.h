#pragma once

#include <cmath>
#include <cstdint>

#include "base/portable.h"

namespace tokenmill {

enum class Activation : std::uint8_t { kSilu, kGelu, kGeluTanh, kRelu, kSquaredRelu };

// NaN stays NaN.
TM_PORTABLE float activate(Activation activation, float x) {
  if (activation == Activation::kSilu) return x / (1 + expf(-x));
  if (activation == Activation::kGelu) return 0.5F * x * (1 + erff(0.70710678F * x));
  if (activation == Activation::kGeluTanh) {
    return 0.5F * x * (1 + tanhf(0.79788456F * (x + 0.044715F * x * x * x)));
  }
  if (x < 0) return 0;
  return activation == Activation::kRelu ? x : x * x;
}

}  // namespace tokenmill

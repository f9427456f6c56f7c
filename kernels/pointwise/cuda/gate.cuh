#pragma once

#include "kernels/pointwise/activation.h"

namespace tokenmill::linear {

// `activate(gate, up)` for any sigmoidal activation, with no branch. Plain SiLU gets the values of
// `swiglu`, for seven more instructions.
struct Gate {
  TM_PORTABLE static Gate of(const Activation& activation) {
    constexpr float kGeluSlope = 2 * 0.79788456F;  // (1 + tanh(y)) / 2 = sigmoid(2 y)
    const bool silu = activation.kind == Activation::kSilu;
    return {silu ? -activation.alpha : -kGeluSlope, silu ? 0 : -kGeluSlope * 0.044715F,
            activation.limit > 0 ? activation.limit : INFINITY, activation.up_offset};
  }

  __device__ float operator()(float gate, float up) const {
    // Unlike fminf, these keep NaN.
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(gate) : "f"(limit));
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(up) : "f"(limit));
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(up) : "f"(-limit));
    return __fdividef(gate, 1 + __expf(gate * fmaf(cubic * gate, gate, slope))) * (up + up_offset);
  }

  float slope;  // this and the next are of the sigmoid's argument, negated
  float cubic;
  float limit;
  float up_offset;
};

}  // namespace tokenmill::linear

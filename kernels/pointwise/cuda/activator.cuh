#pragma once

#include "kernels/common/cuda/ptx.cuh"
#include "kernels/pointwise/cuda/gate.cuh"

namespace tokenmill::linear {

// `activate(x)` for a 16-bit result, in about ten instructions: SiLU or either GELU, with no limit.
struct Activator {
  enum Form : std::uint8_t { kNone, kGelu, kSigmoidal };

  static Activator of(const Activation& activation) {
    constexpr float kLog2E = 1.44269504F;
    const Gate gate = Gate::of(activation);
    return {activation.is_sigmoidal() ? kSigmoidal : kGelu, gate.slope * kLog2E,
            gate.cubic * kLog2E};
  }

  // max(x, 0) - |x| P(normal > |x|), with a minimax fit to that probability's logarithm. It is
  // within 1e-5, and for |x| < 3 also within 6e-5 of its own size.
  static __device__ float gelu(float x) {
    const float size = fminf(fabsf(x), 6);
    float power = fmaf(-0.00034881898F, size, 0.0061140546F);
    power = fmaf(power, size, -0.049221506F);
    power = fmaf(power, size, -0.46278294F);
    power = fmaf(power, size, -1.1497937F);
    power = fmaf(power, size, -1.0000763F);
    asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(x));
    return fmaf(-size, ptx::fast_exp2(power), x);
  }

  __device__ float sigmoidal(float x) const {
    float inverse = 1 + ptx::fast_exp2(x * fmaf(cubic * x, x, slope));
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(inverse));
    return x * inverse;
  }

  Form form = kNone;
  float slope = 0;  // as in `Gate`, in base 2
  float cubic = 0;
};

}  // namespace tokenmill::linear

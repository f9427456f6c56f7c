#pragma once

#include "kernels/gemm/gemm.h"
#include "kernels/pointwise/pointwise.h"

namespace tokenmill {

// `gemm`, which stores, and then its `activation` in place. One kernel does both where that is
// faster. On a deterministic stream the bits are those of the two ops.
struct GemmAndActivation {
  static constexpr const char* kName = "gemm_and_activation";
  Gemm gemm{};

  Pointwise second() const {
    return {.formula = Formula::kActivate,
            .activation = gemm.activation,
            .in = gemm.out.values,
            .out = gemm.out.values};
  }
  Cost cost() const { return gemm.cost(); }
};

inline void run_cpu(const GemmAndActivation& op, ThreadPool& pool) {
  run_cpu(op.gemm, pool);
  run_cpu(op.second(), pool);
}
void run_cuda(const GemmAndActivation& op, CudaStream& stream);

}  // namespace tokenmill

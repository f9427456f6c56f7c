#pragma once

#include "kernels/moe/experts.h"
#include "kernels/norm/norm.h"

namespace tokenmill {

// `combine`, whose output is `norm.delta`, and then `norm`. It gives the bits of the two ops, but
// may leave that output unwritten, and `combine.values` undefined.
struct CombineAndNorm {
  static constexpr const char* kName = "combine_and_norm";
  CombineExperts combine{};
  NormOp norm{};

  Cost cost() const {
    return {static_cast<double>(combine.values.bytes() + combine.shared.bytes() +
                                2 * norm.residual.bytes() + norm.out.values.bytes()),
            0};
  }
};

inline void run_cpu(const CombineAndNorm& op, ThreadPool& pool) {
  run_cpu(op.combine, pool);
  run_cpu(op.norm, pool);
}
void run_cuda(const CombineAndNorm& op, CudaStream& stream);

}  // namespace tokenmill

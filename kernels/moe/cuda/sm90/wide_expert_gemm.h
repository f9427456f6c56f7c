#pragma once

#include "kernels/moe/experts.h"

namespace tokenmill::experts {

// Hopper's kernel for tall tiles of BF16 or FP8, whose outputs fill 256 weight rows at a time.
bool suits_wide_gemm(const ExpertGemm& op);
void run_wide_gemm(const ExpertGemm& op, CudaStream& stream);

}  // namespace tokenmill::experts

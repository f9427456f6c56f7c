#pragma once

#include "kernels/moe/expert_gemv.h"
#include "kernels/q4/gemm.h"

namespace tokenmill {

// `ExpertGemv` with 4-bit weights.
struct Q4ExpertGemv {
  static constexpr const char* kName = "q4_expert_gemv";
  ExpertGemv layer{};  // all but its two weights
  Q4Weight gate_up{};
  Q4Weight down{};

  Cost cost() const;
};

// Whether the op takes these rows and weights. It is fast where `has_gemv`.
bool fits_q4_expert_gemv(int rows, const RouterRule& rule, const Q4Weight& gate_up,
                         const Q4Weight& down);

void validate(const Q4ExpertGemv& op);
void run_cpu(const Q4ExpertGemv& op, ThreadPool& pool);
void run_cuda(const Q4ExpertGemv& op, CudaStream& stream);

}  // namespace tokenmill

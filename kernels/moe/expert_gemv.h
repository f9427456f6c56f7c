#pragma once

#include "kernels/gemm/gemv.h"
#include "kernels/moe/experts.h"

namespace tokenmill {

// All of an MoE layer with gated experts after its router, for the rows of a `Gemv`: `RouteTokens`,
// any `WeighInputs`, both of the experts' products and `CombineExperts`.
struct ExpertGemv {
  static constexpr const char* kName = "expert_gemv";
  static constexpr int kMostPairs = 128;
  static constexpr int kMostGated = 1 << 16;  // values

  Batch batch{};
  RouterRule rule{};
  Matrix logits{};              // [rows, experts] FP32
  const float* bias = nullptr;  // this and the log are as in `RouteTokens`
  TokenLog log{};
  // A `Gemv` that `settles` has run since the logits were written, so a GPU may choose while the op
  // ahead runs.
  bool logits_settled = false;
  int first_expert = 0;  // this rank holds these
  int held_experts = 0;
  GemvInput x{};
  Operand gate_up{};  // [held experts * 2 * width, hidden]
  Operand down{};     // [held experts * hidden, width]
  Matrix gated{};     // [rows * choices, width] of x's type, in any state
  Matrix shared{};    // these two are as in `CombineExperts`
  Matrix shared_gate{};
  Matrix out{};                          // [rows, hidden]
  bool adds = false;                     // to `out`, which may be x's values
  const float* expert_scales = nullptr;  // as in `RouteTokens`
  Activation activation{};               // a sigmoidal one
  Matrix gate_up_bias{};  // these two are absent, or [1, their weight's rows] of x's type
  Matrix down_bias{};
  float shared_scale = 1;

  // For rows that choose their experts at random.
  Cost cost() const;
};

// Whether the op takes these rows and weights.
bool fits_expert_gemv(int rows, const RouterRule& rule, const Matrix& gate_up, const Matrix& down);

void validate(const ExpertGemv& op);
void run_cpu(const ExpertGemv& op, ThreadPool& pool);
void run_cuda(const ExpertGemv& op, CudaStream& stream);

}  // namespace tokenmill

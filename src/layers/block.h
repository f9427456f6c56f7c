#pragma once

#include <variant>

#include "layers/attention/attention.h"
#include "layers/attention/encoder_attention.h"
#include "layers/attention/mla.h"
#include "layers/layer_inputs.h"
#include "layers/moe/moe.h"
#include "layers/recurrent/recurrent.h"
#include "layers/recurrent/short_convolution.h"

namespace tokenmill {

using OpSpec = std::variant<AttentionSpec, MlaSpec, RecurrentSpec, ShortConvolutionSpec, MlpSpec,
                            MoeSpec, LayerInputGateSpec, EncoderAttentionSpec>;

// x += after(op(before(x))). Names are relative to the layer.
struct BranchSpec {
  std::optional<NormSpec> before{};
  OpSpec op{};
  std::optional<NormSpec> after{};
  // It reads x as the branch before it did, and without `before` that branch's very input.
  bool parallel = false;
  // Only for the second of two parallel branches: an RMSNorm of their sum, before that is added.
  std::optional<NormSpec> after_sum{};
  // These two then change x itself, so of parallel branches only the last can have them.
  std::string residual_factor{};  // a tensor of one value that multiplies it; empty is none
  std::optional<NormSpec> after_add{};
  std::string layer_scale{};  // a tensor, [hidden], that multiplies the op's result; empty is none
};

using LayerSpec = std::vector<BranchSpec>;

// One layer of any model or drafter. It alone changes the residual, and chooses which kernel makes
// each addition.
class Block {
 public:
  // `index` picks its window from the caller's limits.
  Block(const Scope& scope, const LayerSpec& spec, int index);

  // If `wanted` is set, nothing reads other rows afterwards, so it may drop them once their keys
  // and values are cached. If `input` is present, the first op reads that in place of x.
  void operator()(Step& step, Residual& x, const RowChoice& wanted = {},
                  const Matrix& input = {}) const;
  // Only writes the keys and values of its first op, which must be attention.
  void fill_cache(Step& step, const Matrix& input) const;

 private:
  struct Branch {
    std::optional<Norm> before;
    std::variant<Attention, Mla, Recurrent, ShortConvolution, Mlp, Moe, LayerInputGate,
                 EncoderAttention>
        op;
    std::optional<Norm> after;
    bool parallel;
    std::optional<Norm> after_sum;
    const float* residual_factor;
    std::optional<Norm> after_add;
    const float* layer_scale;

    // Whether its result is added by `AddNormed`.
    bool adds_normed() const {
      return residual_factor != nullptr || (after && !after->op().layer_norm);
    }
    BranchInput input(Step& step, Residual& x) const {
      return before ? BranchInput(x, *before) : BranchInput(x.settled(step));
    }
    // Applies a scale or a norm that `AddNormed` cannot, and returns a norm that it can.
    RmsNorm norm_left_for_adding(Step& step, const Matrix& result) const;
  };

  static void run_parallel(Step& step, Residual& x, std::span<const Branch> branches);
  static void run_normed_pair(Step& step, Residual& x, const Branch& first, const Branch& second);
  static void run_branch(Step& step, Residual& x, const Branch& branch, const BranchInput& input,
                         const RowChoice& wanted);
  static bool run_op(Step& step, Residual& x, const Branch& branch, const BranchCall& call,
                     const RowChoice& wanted);
  static Operand narrow(Step& step, Residual& x, const Operand& in, const RowChoice& wanted);

  std::vector<Branch> branches_;
  bool can_narrow_;  // attention, and then only ops that treat rows alike wherever they are
};

}  // namespace tokenmill

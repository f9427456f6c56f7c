#pragma once

#include "checkpoint/linear_weights.h"
#include "kernels/gemm_rope.h"
#include "layers/adapter_site.h"
#include "layers/scope.h"
#include "layers/step.h"

namespace tokenmill {

// Scratch for `rows` inputs of a layer, in the form that it multiplies.
Operand multiplied_input(Step& step, const LinearWeights& layer, std::int64_t rows);
// `x` in that form: itself, or a quantised copy as scratch.
Operand converted_for(Step& step, const LinearWeights& layer, const Operand& x);

// y = x * weight^T + bias. Quantisation, adapters and sharding end here: callers ask for a place to
// write the input, and ranks that split the inputs sum their outputs.
class Linear {
 public:
  // `label` names its GEMM in profiles.
  Linear(const LinearSpec& spec, const Scope& scope, const char* label);
  // These outputs of the module at `scope`, over another layer's matrix.
  Linear(const Matrix& weight, const Slice& outputs, const Scope& scope, const char* label);

  std::int64_t outputs() const { return weights_.weight.values.rows; }

  // Scratch in the form that this layer multiplies, so that the op which fills it also quantises.
  // Adapters read it unquantised.
  Operand input(Step& step, std::int64_t rows) const;
  // The same for an op that sees only part of a row at a time, and so cannot find its scale.
  Operand piecewise_input(Step& step, std::int64_t rows) const;

  // x has the batch's rows, or those that `gather` names.
  void operator()(Step& step, const Operand& x, const Matrix& out,
                  const std::int32_t* gather = nullptr) const;
  // sum += the result, if one kernel can do that. Otherwise nothing runs.
  bool try_add(Step& step, const Operand& x, const Matrix& sum) const;
  // Writes `rope.qkv` and runs `rope`. Returns whether one kernel did both.
  bool rope_and_cache(Step& step, const Operand& x, const RopeAndCache& rope) const;
  // out = silu(gate) * up, for a layer whose parts are those two.
  void swiglu(Step& step, const Operand& x, const Operand& out) const;

 private:
  Gemm gemm(Step& step, const Operand& x, const Operand& out) const;

  LinearWeights weights_;
  AdapterSite adapters_;
  DType dtype_;
  bool sums_ranks_ = false;
  const char* label_;
};

}  // namespace tokenmill

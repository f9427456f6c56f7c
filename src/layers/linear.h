#pragma once

#include "checkpoint/linear_weights.h"
#include "kernels/gemm/gemm_rope.h"
#include "kernels/gemm/gemv.h"
#include "kernels/pointwise/activation.h"
#include "kernels/q4/gemm.h"
#include "layers/adapter_site.h"
#include "layers/scope.h"
#include "layers/step.h"

namespace tokenmill {

// What a layer multiplies: `operand`, or if `norm` is present its RMS norm with that weight, which
// is then computed by the layer.
struct LinearInput {
  LinearInput(const Operand& operand) : operand(operand) {}
  LinearInput(const Matrix& values, const Matrix& norm = {}, float epsilon = 0)
      : operand{values}, norm(norm), epsilon(epsilon) {}

  std::int64_t rows() const { return operand.values.rows; }
  GemvInput for_gemv() const { return {operand.values, norm, epsilon}; }

  Operand operand;
  Matrix norm{};
  float epsilon = 0;
  bool settles = false;  // see `Gemv`
};

// What `Linear` and `ExpertLinear` share: a weight, its place among the adapters' targets, the
// quantisation of its inputs and the choice of an epilogue.
class LinearBase {
 public:
  const Weight& weight() const { return weights_.weight; }
  const Matrix& bias() const { return weights_.bias; }
  bool is_q4() const { return weight().format.q4.present(); }
  // Scratch for `rows` inputs: unquantised, or in the form that a GEMM multiplies.
  Operand wide_input(Step& step, std::int64_t rows) const;
  Operand multiplied_input(Step& step, std::int64_t rows) const;

 protected:
  // Adapters know the modules of `spec`. `label` names the GEMM in profiles.
  LinearBase(const LinearWeights& weights, const LinearSpec& spec, const Scope& scope,
             const char* label);

  // `x` in the form that a GEMM multiplies: itself, or a quantised copy as scratch.
  Operand converted(Step& step, const Operand& x) const;
  // The same for a 4-bit weight, whose columns may have an order. `routes` and `gather` are as in
  // `PermuteInputs`.
  Matrix permuted(Step& step, const Matrix& x, const Routes& routes = {},
                  bool gather = false) const;
  // Whether some kernel can apply this gate, and write the result with that scaling.
  bool has_glu_epilogue(Activation activation, Scaling out) const;
  // Runs a GEMM with the gate as its epilogue, if this step's kernel can. Otherwise nothing runs.
  template <class Op>
  bool try_glu(Step& step, Op op, Activation activation, const Operand& out) const {
    op.out = out;
    op.epilogue = Epilogue::kGlu;
    op.activation = activation;
    if (!has_glu_epilogue(activation, out.scaling) || !can_fuse(op, step.stream())) return false;
    step.run(op, label_);
    return true;
  }

  LinearWeights weights_;
  AdapterSite adapters_;
  DType dtype_;
  bool experts_;
  const char* label_;
};

// y = x * weight^T + bias. Quantisation, adapters and sharding end here: callers ask for a place to
// write the input, and ranks that split the inputs sum their outputs.
class Linear : public LinearBase {
 public:
  Linear(const LinearSpec& spec, const Scope& scope, const char* label);
  // These outputs of the module at `scope`, over another layer's matrix.
  Linear(const Matrix& weight, const Slice& outputs, const Scope& scope, const char* label);

  std::int64_t outputs() const { return weight().outputs; }

  // Whether it runs this many rows as a GEMV, which takes them unquantised and can normalise
  // them.
  bool uses_gemv(const Step& step, std::int64_t rows) const;

  // Whether in this step it is a product with `weight().operand()`, and nothing more.
  bool is_bare(const Step& step) const {
    return is_plain() && !bias().present() && !sums_ranks_ && !adapters_.active(step);
  }

  // Scratch in the form that this layer multiplies, so that the op which fills it also quantises.
  // Adapters read it unquantised.
  Operand input(Step& step, std::int64_t rows) const;
  // The same for an op that sees only `piece` columns at a time, too few for some scales.
  Operand piecewise_input(Step& step, std::int64_t rows, int piece) const;

  // x has the batch's rows, or those that `gather` names.
  void operator()(Step& step, const LinearInput& x, const Matrix& out,
                  const std::int32_t* gather = nullptr) const;
  // sum += the result, if one kernel can do that. Otherwise nothing runs.
  bool try_add(Step& step, const Operand& x, const Matrix& sum) const;
  // Writes `rope.qkv` and runs `rope`. Returns whether one kernel did both.
  bool rope_and_cache(Step& step, const LinearInput& x, const RopeAndCache& rope) const;
  // out = activate(the result).
  void activated(Step& step, const LinearInput& x, Activation activation, const Matrix& out) const;
  // out = activate(gate, up), for a layer whose parts are those two.
  void glu(Step& step, const LinearInput& x, Activation activation, const Operand& out) const;

 private:
  // No `runs` means that it is one weight.
  Linear(const LinearSpec& spec, const std::vector<LinearSpec>& runs, const Scope& scope,
         const char* label);

  // Whether `Gemv` and `Gemm` take its weight.
  bool is_plain() const { return !is_q4() && pieces_.empty(); }
  void run_pieces(Step& step, const LinearInput& x, const Matrix& out,
                  const std::int32_t* gather) const;
  void run_q4(Step& step, const LinearInput& x, const Matrix& out, Epilogue epilogue,
              Activation activation = {}) const;
  Operand normalised(Step& step, const LinearInput& x) const;
  bool runs_as_gemv(const Step& step, const LinearInput& x) const;
  Gemv gemv(const LinearInput& x, const Operand& out, Epilogue epilogue) const;
  Gemm gemm(Step& step, const LinearInput& x, const Operand& out) const;

  bool sums_ranks_ = false;
  // If its parts cannot share a weight, these write their columns in turn, and it has none itself.
  std::vector<Linear> pieces_;
  const float* bounds_ = nullptr;  // of a piece: its inputs' least and greatest, then its outputs'
};

}  // namespace tokenmill

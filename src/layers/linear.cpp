#include "layers/linear.h"

#include "kernels/gemm/gemm_activation.h"
#include "kernels/norm/norm.h"
#include "kernels/pointwise/pointwise.h"
#include "kernels/tower/tower.h"

namespace tokenmill {
namespace {

bool scaled_at_run_time(Scaling scaling) {
  return scaling == Scaling::kRow || scaling == Scaling::kGroup;
}

LinearSpec in_context(LinearSpec spec, const BuildContext& context) {
  spec.keep_wide |= context.keep_wide;
  return spec;
}

// None if all its parts can be one weight.
std::vector<LinearSpec> separate_runs(const LinearSpec& spec, const BuildContext& context) {
  std::vector<LinearSpec> runs;
  if (context.clamped_linears) {
    for (const LinearPart& part : spec.parts) runs.emplace_back(spec).parts = {part};
    return runs;
  }
  runs = split_by_format(in_context(spec, context), context.weights);
  if (runs.size() == 1) runs.clear();
  return runs;
}

const float* load_bounds(const std::string& module, WeightLoader& weights) {
  const Matrix bounds = weights.allocate(1, 4, DType::kF32);
  const std::string parent = module.substr(0, module.rfind('.') + 1);
  int column = 0;
  for (const char* name : {"input_min", "input_max", "output_min", "output_max"}) {
    weights.fill(
        parent + name, Shape{},
        {.rows = Slice::whole(1), .cols = Slice::whole(1), .out = {bounds.col_range(column, 1)}},
        {.mean = column % 2 == 0 ? -8.0F : 8.0F});
    ++column;
  }
  return bounds.at<float>(0);
}

}  // namespace

LinearBase::LinearBase(const LinearWeights& weights, const LinearSpec& spec, const Scope& scope,
                       const char* label)
    : weights_(weights),
      adapters_(spec, weight(), scope),
      dtype_(scope.context().dtype),
      experts_(spec.expert_outputs > 0),
      label_(label) {}

Operand LinearBase::wide_input(Step& step, std::int64_t rows) const {
  return {step.scratch(rows, weight().inputs, dtype_)};
}

Operand LinearBase::multiplied_input(Step& step, std::int64_t rows) const {
  const std::int64_t cols = weight().inputs;
  const WeightFormat& format = weight().format;
  Operand x{step.scratch(rows, cols, format.element), format.activations, weight().input_scale};
  if (scaled_at_run_time(x.scaling)) {
    x.scales = step.scratch(1, scale_count(x.scaling, rows, cols), DType::kF32).at<float>(0);
  }
  return x;
}

Operand LinearBase::converted(Step& step, const Operand& x) const {
  if (x.scaling == weight().format.activations) return x;
  const Operand copy = multiplied_input(step, x.values.rows);
  step.run(Convert{.in = x, .out = copy});
  return copy;
}

Matrix LinearBase::permuted(Step& step, const Matrix& x, const Routes& routes, bool gather) const {
  const Q4Weight& q4 = weight().q4;
  if (q4.order == nullptr) return x;
  const Matrix out = step.scratch(routes.rows > 0 ? routes.pairs() : x.rows, q4.inputs, dtype_);
  step.run(PermuteInputs{x, q4.order, out, routes, gather});
  return out;
}

// A kernel quantises its output only as it does its input, and never by rows, which span its tiles.
bool LinearBase::has_glu_epilogue(Activation activation, Scaling out) const {
  if (is_q4()) return out == Scaling::kNone && has_q4_glu(weight().q4, activation);
  const Scaling in = weight().format.activations;
  const bool static_scale = out == Scaling::kTensor && !scaled_at_run_time(in);
  const bool groups = out == Scaling::kGroup && in == out && experts_;
  return activation.is_sigmoidal() && (out == Scaling::kNone || static_scale || groups);
}

Linear::Linear(const LinearSpec& spec, const Scope& scope, const char* label)
    : Linear(spec, separate_runs(spec, scope.context()), scope, label) {}

Linear::Linear(const LinearSpec& spec, const std::vector<LinearSpec>& runs, const Scope& scope,
               const char* label)
    : LinearBase(runs.empty()
                     ? load_linear_weights(in_context(spec, scope.context()), scope.context().dtype,
                                           scope.context().weights)
                     : LinearWeights{{{scope.context().dtype}, spec.outputs(), spec.inputs.count}},
                 runs.empty() ? spec : LinearSpec{}, scope, label),
      sums_ranks_(!spec.inputs.is_whole() && !spec.caller_sums) {
  for (LinearSpec run : runs) {
    run.caller_sums = true;
    pieces_.push_back(Linear(run, {}, scope, label));
    if (!scope.context().clamped_linears) continue;
    pieces_.back().bounds_ = load_bounds(run.parts.front().module, scope.context().weights);
  }
}

Linear::Linear(const Matrix& weight, const Slice& outputs, const Scope& scope, const char* label)
    : LinearBase({plain_weight(weight)},
                 {.parts = {{scope.path(), outputs}}, .inputs = Slice::whole(weight.cols)}, scope,
                 label) {}

bool Linear::uses_gemv(const Step& step, std::int64_t rows) const {
  if (step.lora_rank_groups() > 0 || !pieces_.empty()) return false;
  return is_q4() ? prefers_q4_gemv(rows, weight().q4, step.stream())
                 : prefers_gemv(rows, weight().values(), step.stream());
}

bool Linear::runs_as_gemv(const Step& step, const LinearInput& x) const {
  return is_plain() && x.operand.scaling == Scaling::kNone && uses_gemv(step, x.rows());
}

Operand Linear::input(Step& step, std::int64_t rows) const {
  const bool wide = adapters_.active(step) || uses_gemv(step, rows);
  return wide ? wide_input(step, rows) : multiplied_input(step, rows);
}

Operand Linear::piecewise_input(Step& step, std::int64_t rows, int piece) const {
  const Scaling scaling = weight().format.activations;
  const bool wide =
      scaling == Scaling::kRow || (scaling == Scaling::kGroup && piece != kScaleBlock);
  return wide ? wide_input(step, rows) : input(step, rows);
}

Gemv Linear::gemv(const LinearInput& x, const Operand& out, Epilogue epilogue) const {
  return {.x = x.for_gemv(),
          .weight = weight().operand(),
          .bias = weights_.bias,
          .out = out,
          .epilogue = epilogue,
          .settles = x.settles};
}

Operand Linear::normalised(Step& step, const LinearInput& x) const {
  if (!x.norm.present()) return converted(step, x.operand);
  const Operand in = multiplied_input(step, x.rows());
  step.run(NormOp{.residual = x.operand.values, .weight = x.norm, .epsilon = x.epsilon, .out = in});
  return in;
}

void Linear::run_q4(Step& step, const LinearInput& x, const Matrix& out, Epilogue epilogue,
                    Activation activation) const {
  const Step::Frame frame(step);
  const bool normalises = x.norm.present() && uses_gemv(step, x.rows());
  step.run(
      Q4Gemm{.x = normalises ? x.for_gemv() : GemvInput{permuted(step, normalised(step, x).values)},
             .weight = weight().q4,
             .bias = weights_.bias,
             .out = out,
             .epilogue = epilogue,
             .activation = activation},
      label_);
}

void Linear::run_pieces(Step& step, const LinearInput& x, const Matrix& out,
                        const std::int32_t* gather) const {
  const Operand in = normalised(step, x);
  std::int64_t column = 0;
  for (const Linear& piece : pieces_) {
    const Matrix own = out.col_range(column, piece.outputs());
    column += piece.outputs();
    if (piece.bounds_ == nullptr) {
      piece(step, in, own, gather);
      continue;
    }
    const Step::Frame frame(step);
    const Operand clamped = wide_input(step, x.rows());
    step.run(AdjustColumns{.in = in.values, .bounds = piece.bounds_, .out = clamped.values});
    piece(step, clamped, own, gather);
    step.run(AdjustColumns{.in = own, .bounds = piece.bounds_ + 2, .out = own});
  }
}

Gemm Linear::gemm(Step& step, const LinearInput& x, const Operand& out) const {
  return {.x = normalised(step, x),
          .weight = weight().operand(),
          .bias = weights_.bias,
          .out = out,
          .activations = dtype_,
          .next_weight = step.weight_after(weight().values())};
}

void Linear::operator()(Step& step, const LinearInput& x, const Matrix& out,
                        const std::int32_t* gather) const {
  const Step::Frame frame(step);
  if (!pieces_.empty()) {
    run_pieces(step, x, out, gather);
  } else if (adapters_.active(step)) {
    const Shrink shrink = adapters_.shrink(step, x.operand.values, gather);
    if (is_q4()) {
      run_q4(step, x, out, Epilogue::kStore);
      step.run(shrink);
    } else {
      step.run(GemmAndShrink{gemm(step, x, {out}), shrink}, label_);
    }
    step.run(Expand{.low = shrink.low, .bias = weights_.bias, .out = out});
  } else if (is_q4()) {
    run_q4(step, x, out, Epilogue::kStore);
  } else if (runs_as_gemv(step, x)) {
    step.run(gemv(x, {out}, Epilogue::kStore), label_);
  } else {
    step.run(gemm(step, x, {out}), label_);
  }
  if (sums_ranks_) step.all_reduce(out);
}

bool Linear::try_add(Step& step, const Operand& x, const Matrix& sum) const {
  if (adapters_.active(step) || sums_ranks_ || !pieces_.empty()) return false;
  if (is_q4()) {
    run_q4(step, x, sum, Epilogue::kAdd);
    return true;
  }
  if (runs_as_gemv(step, x)) {
    step.run(gemv(x, {sum}, Epilogue::kAdd), label_);
    return true;
  }
  const Step::Frame frame(step);
  Gemm op{{x.values, weight().format.activations},
          weight().operand(),
          weights_.bias,
          {sum},
          Epilogue::kAdd};
  op.x.values.dtype = weight().format.element;
  if (!can_fuse(op, step.stream())) return false;
  op = gemm(step, x, op.out);
  op.epilogue = Epilogue::kAdd;
  step.run(op, label_);
  return true;
}

bool Linear::rope_and_cache(Step& step, const LinearInput& x, const RopeAndCache& rope) const {
  const bool as_gemv = runs_as_gemv(step, x);
  if (as_gemv && fits_gemv(rope)) {
    Gemv both = gemv(x, {rope.qkv}, Epilogue::kStore);
    both.rope = rope;
    step.run(both, label_);
    return true;
  }
  if (adapters_.active(step) || as_gemv || !is_plain()) {
    (*this)(step, x, rope.qkv);
  } else {
    const Step::Frame frame(step);
    const GemmAndRope both{gemm(step, x, {rope.qkv}), rope};
    if (can_fuse(both, step.stream())) {
      step.run(both, label_);
      return true;
    }
    step.run(both.gemm, label_);
  }
  step.run(rope);
  return false;
}

void Linear::activated(Step& step, const LinearInput& x, Activation activation,
                       const Matrix& out) const {
  if (adapters_.active(step) || runs_as_gemv(step, x) || !is_plain() || sums_ranks_) {
    (*this)(step, x, out);
    return step.run(
        Pointwise{.formula = Formula::kActivate, .activation = activation, .in = out, .out = out});
  }
  const Step::Frame frame(step);
  GemmAndActivation both{gemm(step, x, {out})};
  both.gemm.activation = activation;
  step.run(both, label_);
}

void Linear::glu(Step& step, const LinearInput& x, Activation activation,
                 const Operand& out) const {
  const bool as_gemv = runs_as_gemv(step, x);
  if (as_gemv && has_glu_epilogue(activation, out.scaling)) {
    Gemv op = gemv(x, out, Epilogue::kGlu);
    op.activation = activation;
    return step.run(op, label_);
  }
  const Step::Frame frame(step);
  // Taken even if it goes unused: the step that sizes the arena may fuse where a smaller does not.
  const Matrix gate_up = step.scratch(x.rows(), outputs(), dtype_);
  if (is_q4() && !adapters_.active(step) && has_glu_epilogue(activation, out.scaling)) {
    return run_q4(step, x, out.values, Epilogue::kGlu, activation);
  }
  if (adapters_.active(step) || as_gemv || !is_plain()) {
    (*this)(step, x, gate_up);
  } else {
    const Gemm op = gemm(step, x, {gate_up});
    if (try_glu(step, op, activation, out)) return;
    step.run(op, label_);
  }
  step.run(Glu{.gate_up = gate_up, .out = out, .activation = activation});
}

}  // namespace tokenmill

#include "layers/linear.h"

#include "kernels/norm/rms_norm.h"
#include "kernels/pointwise/convert.h"
#include "kernels/pointwise/glu.h"

namespace tokenmill {
namespace {

bool scaled_at_run_time(Scaling scaling) {
  return scaling == Scaling::kRow || scaling == Scaling::kGroup;
}

}  // namespace

Operand multiplied_input(Step& step, const LinearWeights& layer, std::int64_t rows) {
  const Matrix& weight = layer.weight.values;
  Operand x{step.scratch(rows, weight.cols, weight.dtype), layer.input_scaling, layer.input_scale};
  if (scaled_at_run_time(x.scaling)) {
    x.scales = step.scratch(1, scale_count(x.scaling, rows, weight.cols), DType::kF32).at<float>(0);
  }
  return x;
}

Operand converted_for(Step& step, const LinearWeights& layer, const Operand& x) {
  if (x.scaling == layer.input_scaling) return x;
  const Operand converted = multiplied_input(step, layer, x.values.rows);
  step.run(Convert{.in = x, .out = converted});
  return converted;
}

Linear::Linear(const LinearSpec& spec, const Scope& scope, const char* label)
    : weights_(load_linear_weights(spec, scope.context().dtype, scope.context().weights)),
      adapters_(spec, weights_.weight, scope),
      dtype_(scope.context().dtype),
      sums_ranks_(!spec.inputs.is_whole() && !spec.caller_sums),
      label_(label) {}

Linear::Linear(const Matrix& weight, const Slice& outputs, const Scope& scope, const char* label)
    : weights_{.weight = {weight}},
      adapters_({.parts = {{scope.path(), outputs}}, .inputs = Slice::whole(weight.cols)},
                weights_.weight, scope),
      dtype_(weight.dtype),
      label_(label) {}

bool Linear::uses_gemv(const Step& step, std::int64_t rows) const {
  return step.lora_rank_groups() == 0 && prefers_gemv(rows, weights_.weight.values, step.stream());
}

bool Linear::runs_as_gemv(const Step& step, const LinearInput& x) const {
  return x.operand.scaling == Scaling::kNone && uses_gemv(step, x.rows());
}

Operand Linear::input(Step& step, std::int64_t rows) const {
  if (!adapters_.active(step) && !uses_gemv(step, rows))
    return multiplied_input(step, weights_, rows);
  return {step.scratch(rows, weights_.weight.values.cols, dtype_)};
}

Operand Linear::piecewise_input(Step& step, std::int64_t rows) const {
  if (!scaled_at_run_time(weights_.input_scaling)) return input(step, rows);
  return {step.scratch(rows, weights_.weight.values.cols, dtype_)};
}

Gemv Linear::gemv(const LinearInput& x, const Operand& out, Epilogue epilogue) const {
  return {.x = x.for_gemv(),
          .weight = weights_.weight,
          .bias = weights_.bias,
          .out = out,
          .epilogue = epilogue,
          .settles = x.settles};
}

Gemm Linear::gemm(Step& step, const LinearInput& x, const Operand& out) const {
  Operand in = x.operand;
  if (x.norm.present()) {
    in = multiplied_input(step, weights_, x.rows());
    step.run(
        RmsNormOp{.residual = x.operand.values, .weight = x.norm, .epsilon = x.epsilon, .out = in});
  }
  return {.x = converted_for(step, weights_, in),
          .weight = weights_.weight,
          .bias = weights_.bias,
          .out = out,
          .next_weight = step.weight_after(weights_.weight.values)};
}

void Linear::operator()(Step& step, const LinearInput& x, const Matrix& out,
                        const std::int32_t* gather) const {
  const Step::Frame frame(step);
  if (adapters_.active(step)) {
    const Shrink shrink = adapters_.shrink(step, x.operand.values, gather);
    step.run(GemmAndShrink{gemm(step, x, {out}), shrink}, label_);
    step.run(Expand{.low = shrink.low, .bias = weights_.bias, .out = out});
  } else if (runs_as_gemv(step, x)) {
    step.run(gemv(x, {out}, Epilogue::kStore), label_);
  } else {
    step.run(gemm(step, x, {out}), label_);
  }
  if (sums_ranks_) step.all_reduce(out);
}

bool Linear::try_add(Step& step, const Operand& x, const Matrix& sum) const {
  if (adapters_.active(step) || sums_ranks_) return false;
  if (runs_as_gemv(step, x)) {
    step.run(gemv(x, {sum}, Epilogue::kAdd), label_);
    return true;
  }
  const Step::Frame frame(step);
  const Operand converted{x.values, weights_.input_scaling};
  Gemm op{converted, weights_.weight, weights_.bias, {sum}, Epilogue::kAdd};
  op.x.values.dtype = weights_.weight.values.dtype;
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
  if (adapters_.active(step) || as_gemv) {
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

void Linear::glu(Step& step, const LinearInput& x, Activation activation,
                 const Operand& out) const {
  const bool as_gemv = runs_as_gemv(step, x);
  const bool may_fuse = activation == Activation::kSilu && !scaled_at_run_time(out.scaling);
  if (as_gemv && may_fuse) return step.run(gemv(x, out, Epilogue::kSwiGlu), label_);
  const Step::Frame frame(step);
  // Taken even if it goes unused: the step that sizes the arena may fuse where a smaller does not.
  const Matrix gate_up = step.scratch(x.rows(), outputs(), dtype_);
  if (adapters_.active(step) || as_gemv) {
    (*this)(step, x, gate_up);
    return step.run(Glu{.gate_up = gate_up, .out = out, .activation = activation});
  }
  const Gemm plain = gemm(step, x, {gate_up});
  Gemm fused = plain;
  fused.out = out;
  fused.epilogue = Epilogue::kSwiGlu;
  fused.activations = dtype_;
  if (may_fuse && can_fuse(fused, step.stream())) {
    step.run(fused, label_);
  } else {
    step.run(plain, label_);
    step.run(Glu{.gate_up = gate_up, .out = out, .activation = activation});
  }
}

}  // namespace tokenmill

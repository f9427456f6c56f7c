#include "layers/recurrent.h"

#include "base/error.h"
#include "kernels/gated_norm.h"

namespace tokenmill {
namespace {

// A stored matrix repeats `widths` of rows for each group. The parts take its fields in `order`,
// each over all groups.
std::vector<LinearPart> deinterleave(const Scope& module, int groups,
                                     const std::vector<int>& widths,
                                     std::initializer_list<int> order) {
  std::vector<std::int64_t> firsts{0};
  for (const int width : widths) firsts.push_back(firsts.back() + width);
  std::vector<LinearPart> parts;
  for (const int field : order) {
    for (int group = 0; group < groups; ++group) {
      parts.push_back(
          {module.path(),
           {group * firsts.back() + firsts[field], widths[field], groups * firsts.back()}});
    }
  }
  return parts;
}

LinearSpec recurrent_input_spec(const Scope& scope, const RecurrentConfig& config) {
  const ScanShape& shape = config.shape;
  LinearSpec spec{.inputs = Slice::whole(config.hidden), .bias = config.projection_bias};
  if (!shape.delta) {
    spec.parts = {{(scope / "in_proj").path(),
                   Slice::whole(shape.value_width() + shape.channels() + shape.heads)}};
  } else if (config.interleaved) {
    const int values = shape.group_heads() * shape.value_dim;
    spec.parts = deinterleave(scope / "in_proj_qkvz", shape.groups,
                              {shape.key_dim, shape.key_dim, values, values}, {3, 0, 1, 2});
  } else {
    spec.parts = {{(scope / "in_proj_z").path(), Slice::whole(shape.value_width())},
                  {(scope / "in_proj_qkv").path(), Slice::whole(shape.channels())}};
  }
  return spec;
}

LinearSpec delta_input_spec(const Scope& scope, const RecurrentConfig& config) {
  const ScanShape& shape = config.shape;
  LinearSpec spec{.parts = {{(scope / "in_proj_b").path(), Slice::whole(shape.heads)},
                            {(scope / "in_proj_a").path(), Slice::whole(shape.heads)}},
                  .inputs = Slice::whole(config.hidden),
                  .keep_wide = true,
                  .always_widen = true};
  if (config.interleaved) {
    spec.parts = deinterleave(scope / "in_proj_ba", shape.groups,
                              {shape.group_heads(), shape.group_heads()}, {0, 1});
  }
  return spec;
}

const float* load_floats(const Scope& tensor, std::int64_t count, const DummyValues& dummy) {
  WeightLoader& weights = tensor.context().weights;
  const Matrix values = weights.allocate(1, count, DType::kF32);
  weights.fill_vector(tensor.path(), Slice::whole(count), values, dummy);
  return values.at<float>(0);
}

Convolve load_convolution(const Scope& scope, const RecurrentConfig& config) {
  BuildContext& context = scope.context();
  const int channels = config.shape.channels();
  const Matrix taps = context.weights.allocate(channels, kConvolutionTaps, DType::kF32);
  context.weights.fill(
      (scope / "weight").path(), {channels, 1, kConvolutionTaps},
      {.rows = Slice::whole(channels), .cols = Slice::whole(kConvolutionTaps), .out = {taps}},
      {.deviation = 0.5F});
  const std::int64_t bytes = Convolve::window_bytes(channels, context.dtype, context.max_drafts);
  return {.weights = taps.at<float>(0),
          .bias = config.convolution_bias
                      ? load_floats(scope / "bias", channels, {.deviation = 0.1F})
                      : nullptr,
          .window = context.state.declare_fixed(bytes).offset};
}

ScanState declare_scan_state(BuildContext& context, const RecurrentConfig& config) {
  ScanState state{.dtype = context.recurrent_dtype.value_or(config.state_dtype),
                  .drafts = context.max_drafts};
  const std::int64_t checkpoint_bytes = config.shape.state_values() * size_of(state.dtype);
  const std::int64_t ring_bytes = state.drafts * Scan::draft_bytes(config.shape, context.dtype);
  state.checkpoint = context.state.declare_fixed(checkpoint_bytes + ring_bytes).offset;
  state.ring = state.checkpoint + checkpoint_bytes;
  return state;
}

}  // namespace

RecurrentPosition::RecurrentPosition(const Scope& scope)
    : state_(scope.context().state.declare_fixed(sizeof(std::int32_t))),
      key_(scope.step_key(text("recurrence {}", state_.offset))) {
  require(scope.context().ranks.size() == 1,
          "recurrent layers cannot be shared among ranks; use one");
}

RecurrentPlan RecurrentPosition::plan(Step& step) const {
  const Batch& batch = step.batch();
  void* memory = step.once(key_, [&] {
    void* kept = step.keep_bytes(RecurrentPlan::bytes(batch));
    step.run(PlanRecurrence{batch, state_, RecurrentPlan::at(kept, batch)});
    return kept;
  });
  return RecurrentPlan::at(memory, batch);
}

Recurrent::Recurrent(const Scope& scope, const RecurrentConfig& config,
                     const RecurrentPosition& position)
    : position_(position),
      input_(recurrent_input_spec(scope, config), scope, "gemm recurrent input"),
      output_({.parts = {{(scope / "out_proj").path(), Slice::whole(config.hidden)}},
               .inputs = Slice::whole(config.shape.value_width()),
               .bias = config.projection_bias},
              scope, "gemm recurrent output"),
      convolve_(load_convolution(scope / "conv1d", config)),
      // Dummy heads remember from a few tokens to a few hundred.
      gates_{.shape = config.shape,
             .step_bias = load_floats(scope / "dt_bias", config.shape.heads, {-1, 0.5F}),
             .log_rates = load_floats(scope / "A_log", config.shape.heads, {-2.5F, 1}),
             .least_step = config.least_step,
             .most_step = config.most_step},
      scan_{.shape = config.shape, .state = declare_scan_state(scope.context(), config)},
      norm_((scope / "norm")
                .vector(config.shape.delta ? config.shape.value_dim : config.shape.value_width(),
                        RmsNorm::kDummyWeight)),
      epsilon_(config.epsilon) {
  if (config.shape.delta) {
    delta_input_.emplace(delta_input_spec(scope, config), scope, "gemm delta gates");
  } else {
    scan_.skip = load_floats(scope / "D", config.shape.heads, {1, 0.1F});
  }
}

Matrix Recurrent::operator()(Step& step, const Normed& x) const {
  const Step::Frame frame(step);
  const ScanShape& shape = scan_.shape;
  const int rows = step.batch().rows;
  const int width = shape.value_width();
  const DType dtype = norm_.dtype;
  Convolve convolve = convolve_;
  MakeGates gates = gates_;
  Scan scan = scan_;
  convolve.batch = scan.batch = step.batch();
  convolve.plan = scan.plan = position_.plan(step);

  const Operand in = x.input_of(delta_input_ ? *delta_input_ : input_, step);
  const Matrix projected = step.scratch(rows, input_.outputs(), dtype);
  input_(step, in, projected);
  if (delta_input_) {
    const Matrix both = step.scratch(rows, delta_input_->outputs(), DType::kF32);
    (*delta_input_)(step, in, both);
    gates.strengths = both.col_range(0, shape.heads);
    gates.steps = both.col_range(shape.heads, shape.heads);
  } else {
    gates.steps = projected.col_range(width + shape.channels(), shape.heads);
  }
  convolve.in = projected.col_range(width, shape.channels());
  convolve.out = gates.channels = scan.channels = step.scratch(rows, shape.channels(), dtype);
  scan.gates = gates.out =
      step.scratch(rows, shape.heads * sizeof(Gates), DType::kFp8).at<Gates>(0);
  scan.out = step.scratch(rows, width, dtype);
  step.run(convolve);
  step.run(gates);
  step.run(scan);
  step.run(GatedNorm{.in = scan.out,
                     .gate = projected.col_range(0, width),
                     .weight = norm_,
                     .group = shape.delta ? shape.value_dim : width / shape.groups,
                     .gate_first = !shape.delta,
                     .epsilon = epsilon_,
                     .out = scan.out});
  return x.finish(step, output_, {scan.out});
}

}  // namespace tokenmill

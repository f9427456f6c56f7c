#include "layers/layer_inputs.h"

#include <cmath>

#include "kernels/pointwise/pointwise.h"
#include "kernels/step/segments.h"

namespace tokenmill {
namespace {

Linear whole_linear(const Scope& scope, const std::string& name, int outputs, int inputs) {
  return {{.parts = scope.linear_parts({{name, Slice::whole(outputs)}}),
           .inputs = Slice::whole(inputs)},
          scope,
          "gemm layer input"};
}

}  // namespace

LayerInputs::LayerInputs(const Scope& root, const LayerInputsSpec& spec, int layers)
    : table_(root / spec.table, (root / spec.table / "weight").path(), spec.tokens,
             layers * spec.width,
             rounded_scale(std::sqrt(static_cast<float>(spec.width)), root.context().dtype)),
      projection_(whole_linear(root, spec.projection, layers * spec.width, root.context().hidden)),
      norm_(Norm(root, spec.norm, spec.width).rms()),
      root_of_half_(root.context().weights.upload({std::sqrt(0.5F)})),
      image_token_(spec.image_token) {
  // As good as dividing the norm's input by the root of this.
  norm_.epsilon *= static_cast<float>(root.context().hidden);
}

Matrix LayerInputs::operator()(Step& step, const Matrix& embeddings) const {
  const std::int64_t width = norm_.weight.cols;
  const Step::Frame frame(step);
  std::int32_t* ids = nullptr;
  if (step.segment_table().present()) {
    ids = step.scratch(1, embeddings.rows, DType::kF32).at<std::int32_t>(0);
    step.run(ReplaceImageTokens{step.batch(), image_token_, ids});
  }
  const Matrix out = table_(step, ids);
  const Matrix projected = step.scratch(out.rows, out.cols, out.dtype);
  projection_(step, embeddings, projected);
  const auto by_layer = [&](const Matrix& all) -> Matrix {
    return {all.data, all.dtype, all.rows * (all.cols / width), width};
  };
  step.run(AddNormed{.residual = by_layer(out),
                     .parts = {by_layer(projected)},
                     .norms = {norm_},
                     .factor = root_of_half_});
  return out;
}

LayerInputGate::LayerInputGate(const Scope& layer, const LayerInputGateSpec& spec)
    : gate_(whole_linear(layer, spec.gate, spec.width, layer.context().hidden)),
      down_(whole_linear(layer, spec.down, layer.context().hidden, spec.width)),
      activation_(spec.activation),
      layer_(layer.context().layer) {}

BranchResult LayerInputGate::operator()(Step& step, const BranchCall& call) const {
  const std::int64_t width = gate_.outputs();
  const Matrix gated = step.scratch(call.out.rows, width, call.out.dtype);
  gate_(step, call.input.read_by(gate_, step), gated);
  step.run(Pointwise{.formula = Formula::kActivateAndMultiply,
                     .activation = activation_,
                     .in = gated,
                     .other = call.layer_inputs.col_range(layer_ * width, width),
                     .out = gated});
  return {&down_, {gated}};
}

}  // namespace tokenmill

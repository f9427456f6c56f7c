#include "models/towers/projector.h"

#include "kernels/tower/tower.h"

namespace tokenmill {
namespace {

const float* load_tower_vector(const Scope& root, const std::string& name, float dummy_mean) {
  if (name.empty()) return nullptr;
  BuildContext& context = root.context();
  const Matrix values = context.weights.allocate(1, context.hidden, DType::kF32);
  context.weights.fill_vector((root / name).path(), Slice::whole(context.hidden), values,
                              {dummy_mean, 0.1F});
  return values.at<float>(0);
}

Linear load_projector_layer(const Scope& scope, int inputs, int outputs, bool bias, bool bare) {
  const LinearPart part{.module = scope.path(),
                        .outputs = Slice::whole(outputs),
                        .suffix = bare ? "" : ".weight",
                        .transposed = bare};
  return {{.parts = {part}, .inputs = Slice::whole(inputs), .bias = bias}, scope, "gemm projector"};
}

}  // namespace

Projector::Projector(const Scope& top, const TowerSpec& tower, const ProjectorSpec& spec, int width)
    : square_(tower.merge * tower.merge),
      pooling_factor_(spec.pooling_factor),
      merged_width_(pooling_factor_ > 0 ? tower.hidden : square_ * tower.hidden),
      shift_(load_tower_vector(top / tower.root, spec.shift, 0)),
      scale_(load_tower_vector(top / tower.root, spec.scale, 1)),
      activation_(spec.activation),
      output_(load_projector_layer(top / spec.name / spec.output,
                                   spec.inner.empty() ? merged_width_ : spec.inner_width, width,
                                   spec.bias, spec.bare_output)) {
  const Scope scope = top / spec.name;
  if (spec.patch_norm) patch_norm_.emplace(scope, *spec.patch_norm, tower.hidden);
  if (spec.norm) norm_.emplace(scope, *spec.norm, merged_width_);
  if (spec.inner.empty()) return;
  inner_ =
      load_projector_layer(scope / spec.inner, merged_width_, spec.inner_width, spec.bias, false);
}

Matrix Projector::merged(Step& step, const Matrix& patches) const {
  const std::int64_t tokens = patches.rows / square_;
  if (pooling_factor_ <= 0) return {patches.data, patches.dtype, tokens, merged_width_};
  // Before it is shifted and scaled, a sum may be beyond FP16.
  const Matrix sums = step.scratch(tokens, merged_width_, DType::kF32);
  const Matrix out = step.scratch(tokens, merged_width_, patches.dtype);
  step.run(BlendRows{.table = patches, .taps = square_, .factor = pooling_factor_, .out = sums});
  step.run(AdjustColumns{.in = sums, .shift = shift_, .scale = scale_, .out = out});
  return out;
}

void Projector::operator()(Step& step, const Matrix& patches, const Matrix& out) const {
  const Step::Frame frame(step);
  if (patch_norm_) (*patch_norm_)(step, patches, {patches});
  Matrix x = merged(step, patches);
  if (norm_) (*norm_)(step, x, {x});
  if (inner_) {
    const Matrix wide = step.scratch(x.rows, inner_->outputs(), x.dtype);
    inner_->activated(step, x, activation_, wide);
    x = wide;
  }
  output_(step, x, out);
}

}  // namespace tokenmill

#include "layers/mlp.h"

#include <cmath>
#include <tuple>

#include "base/error.h"

namespace tokenmill {
namespace {

// GEMMs need a multiple of 8, which Qwen2.5-VL's tower does not have. Its first rows are then
// repeated, and the last layer has zeros for them.
int width_padding(const MlpSpec& spec) { return (8 - spec.width % 8) % 8; }

Linear load_up(const Scope& scope, const MlpSpec& spec) {
  const Slice width = scope.share(spec.width);
  std::vector<NamedOutputs> modules{{spec.names.up, width}};
  if (!spec.names.gate.empty()) modules.insert(modules.begin(), {spec.names.gate, width});
  const int padding = width_padding(spec);
  std::vector<LinearPart> parts;
  for (const LinearPart& part : scope.linear_parts(modules, spec.transposed)) {
    parts.push_back(part);
    if (padding > 0) parts.emplace_back(part).outputs.count = padding;
  }
  return {{.parts = parts,
           .inputs = Slice::whole(scope.context().hidden),
           .bias = spec.bias,
           .always_dequantise = padding > 0},
          scope,
          modules.size() > 1 ? "gemm gate_up" : "gemm up"};
}

Linear load_down(const Scope& scope, const MlpSpec& spec, bool caller_sums) {
  const Slice hidden = Slice::whole(scope.context().hidden);
  return {{.parts = scope.linear_parts({{spec.names.down, hidden}}, spec.transposed),
           .inputs = scope.share(spec.width),
           .bias = spec.bias,
           .always_dequantise = width_padding(spec) > 0,
           .caller_sums = caller_sums,
           .padding = width_padding(spec)},
          scope,
          "gemm down"};
}

Xielu read_xielu(const std::string& module, WeightLoader& weights) {
  if (weights.dummy()) return {};
  const auto value = [&](const char* name) {
    const StoredTensor& tensor = weights.get(module + name);
    if (!tensor.shape.empty()) tensor.require_shape({1});
    return tensor.read_floats().front();
  };
  const auto softplus = [](float x) {
    return std::max(x, 0.0F) + std::log1p(std::exp(-std::abs(x)));
  };
  const float slope = value("beta");
  return {softplus(value("alpha_p")), slope + softplus(value("alpha_n")), slope, value("eps")};
}

Derived<Xielu> load_xielu(const Scope& scope, const MlpSpec& spec) {
  if (spec.xielu.empty()) return nullptr;
  require(spec.names.gate.empty(), "{}: xielu needs an MLP without a gate", scope.path());
  WeightLoader& weights = scope.context().weights;
  const std::string module = (scope / spec.xielu).path() + ".";
  const std::vector names{module + "alpha_p", module + "alpha_n", module + "beta", module + "eps"};
  for (const std::string& name : names) weights.note_tensor(name, std::nullopt);
  return weights.derive<Xielu>({{module}, names},
                               [module](WeightLoader& from) { return read_xielu(module, from); });
}

}  // namespace

Mlp::Mlp(const Scope& parent, const MlpSpec& spec, bool caller_sums)
    : up_(load_up(parent / spec.name, spec)),
      down_(load_down(parent / spec.name, spec, caller_sums)),
      activation_(spec.activation),
      xielu_(load_xielu(parent / spec.name, spec)),
      gated_(!spec.names.gate.empty()),
      dtype_(parent.context().dtype) {}

Operand Mlp::activations(Step& step, const LinearInput& x) const {
  if (gated_) {
    const Operand out = down_.input(step, x.rows());
    up_.glu(step, x, activation_, out);
    return out;
  }
  const Matrix out = step.scratch(x.rows(), up_.outputs(), dtype_);
  if (xielu_) {
    up_(step, x, out);
    step.run(Pointwise{.formula = Formula::kXielu, .in = out, .out = out, .xielu = *xielu_});
  } else {
    up_.activated(step, x, activation_, out);
  }
  return {out};
}

SharedExpert Mlp::as_expert(Step& step, const Activation& activation, const Matrix& out) const {
  const auto fields = [](const Activation& a) {
    return std::tuple{a.kind, a.alpha, a.limit, a.up_offset};
  };
  if (!gated_ || fields(activation) != fields(activation_) || !up_.is_bare(step) ||
      !down_.is_bare(step)) {
    return {};
  }
  return {up_.weight().operand(), down_.weight().operand(), down_.multiplied_input(step, out.rows),
          out};
}

void Mlp::operator()(Step& step, const LinearInput& x, const Matrix& out) const {
  const Step::Frame frame(step);
  LinearInput in(activations(step, x));
  in.settles = x.settles;
  down_(step, in, out);
}

}  // namespace tokenmill

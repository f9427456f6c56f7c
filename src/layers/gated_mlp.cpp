#include "layers/gated_mlp.h"

namespace tokenmill {
namespace {

std::vector<LinearPart> gate_and_up(const Scope& scope, bool fused, const Slice& width) {
  if (!fused) return {{(scope / "gate_proj").path(), width}, {(scope / "up_proj").path(), width}};
  const std::string both = (scope / "input_linear").path();
  return {{both, {width.first, width.count, 2 * width.total}},
          {both, {width.total + width.first, width.count, 2 * width.total}}};
}

}  // namespace

GatedMlp::GatedMlp(const Scope& scope, const MlpConfig& config, const Slice& width)
    : gate_up_({.parts = gate_and_up(scope, config.fused, width),
                .inputs = Slice::whole(config.hidden),
                .bias = config.bias},
               scope, "gemm gate_up"),
      down_({.parts = {{(scope / (config.fused ? "output_linear" : "down_proj")).path(),
                        Slice::whole(config.hidden)}},
             .inputs = width,
             .bias = config.bias,
             .caller_sums = config.caller_sums},
            scope, "gemm down") {}

Matrix GatedMlp::operator()(Step& step, const Normed& x) const {
  const Step::Frame frame(step);
  const LinearInput in = x.input_of(gate_up_, step);
  const Operand gated = down_.input(step, in.rows());
  gate_up_.glu(step, in, Activation::kSilu, gated);
  return x.finish(step, down_, gated);
}

void GatedMlp::operator()(Step& step, const LinearInput& x, const Matrix& out) const {
  const Step::Frame frame(step);
  const Operand gated = down_.input(step, x.rows());
  gate_up_.glu(step, x, Activation::kSilu, gated);
  LinearInput in(gated);
  in.settles = x.settles;
  down_(step, in, out);
}

}  // namespace tokenmill

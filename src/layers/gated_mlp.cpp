#include "layers/gated_mlp.h"

namespace tokenmill {

GatedMlp::GatedMlp(const Scope& scope, const MlpConfig& config, const Slice& width)
    : gate_up_(
          {.parts = {{(scope / "gate_proj").path(), width}, {(scope / "up_proj").path(), width}},
           .inputs = Slice::whole(config.hidden),
           .bias = config.bias},
          scope, "gemm gate_up"),
      down_({.parts = {{(scope / "down_proj").path(), Slice::whole(config.hidden)}},
             .inputs = width,
             .bias = config.bias},
            scope, "gemm down") {}

Matrix GatedMlp::operator()(Step& step, const Normed& x) const {
  const Step::Frame frame(step);
  const Operand in = x.input_of(gate_up_, step);
  const Operand gated = down_.input(step, in.values.rows);
  gate_up_.swiglu(step, in, gated);
  return x.finish(step, down_, gated);
}

}  // namespace tokenmill

#include "layers/relu_mlp.h"

#include "kernels/pointwise/pointwise.h"

namespace tokenmill {

ReluMlp::ReluMlp(const Scope& scope, const MlpConfig& config)
    : up_({.parts = {{(scope / "up_proj").path(), scope.share(config.intermediate)}},
           .inputs = Slice::whole(config.hidden),
           .bias = config.bias},
          scope, "gemm up"),
      down_({.parts = {{(scope / "down_proj").path(), Slice::whole(config.hidden)}},
             .inputs = scope.share(config.intermediate),
             .bias = config.bias,
             .caller_sums = config.caller_sums},
            scope, "gemm down"),
      dtype_(scope.context().dtype) {}

Operand ReluMlp::activations(Step& step, const LinearInput& x) const {
  const Matrix wide = step.scratch(x.rows(), up_.outputs(), dtype_);
  up_(step, x, wide);
  step.run(Pointwise{.formula = Formula::kActivate,
                     .activation = Activation::kSquaredRelu,
                     .in = wide,
                     .out = wide});
  return {wide};
}

Matrix ReluMlp::operator()(Step& step, const Normed& x) const {
  const Step::Frame frame(step);
  return x.finish(step, down_, activations(step, x.input_of(up_, step)));
}

void ReluMlp::operator()(Step& step, const LinearInput& x, const Matrix& out) const {
  const Step::Frame frame(step);
  down_(step, activations(step, x), out);
}

}  // namespace tokenmill

#include "layers/norm.h"

namespace tokenmill {

Norm::Norm(const Scope& parent, const NormSpec& spec, int size, const DummyValues& dummy)
    : op_{.epsilon = spec.epsilon, .layer_norm = spec.layer_norm} {
  const Scope scope = parent / spec.name;
  WeightLoader& weights = scope.context().weights;
  const auto allocate = [&] { return weights.allocate(1, size, scope.context().dtype); };
  // The first BERTs have TensorFlow's names.
  const auto tensor = [&](const char* name, const char* older) {
    return scope.path() + (weights.stores(scope.path() + older) ? older : name);
  };
  op_.weight = allocate();
  if (spec.weightless) {
    weights.upload(std::vector<float>(size, 1), op_.weight);
  } else if (spec.one_plus) {
    weights.fill_one_plus(scope.path() + ".weight", op_.weight, dummy);
  } else {
    weights.fill_vector(tensor(".weight", ".gamma"), Slice::whole(size), op_.weight, dummy);
  }
  if (!spec.bias) return;
  op_.bias = allocate();
  weights.fill_vector(tensor(".bias", ".beta"), Slice::whole(size), op_.bias,
                      {.deviation = dummy.deviation});
}

void Norm::operator()(Step& step, const Matrix& in, const Operand& out) const {
  NormOp op = op_;
  op.residual = in;
  op.out = out;
  step.run(op);
}

}  // namespace tokenmill

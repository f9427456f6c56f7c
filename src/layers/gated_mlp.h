#pragma once

#include "layers/norm.h"

namespace tokenmill {

struct MlpConfig {
  int hidden = 0;
  int intermediate = 0;
  bool bias = false;
  bool fused = false;  // stored as input_linear, the gate's rows and then up's, and output_linear
  bool caller_sums = false;  // see `LinearSpec`
};

// down(silu(gate(x)) * up(x))
class GatedMlp {
 public:
  GatedMlp(const Scope& scope, const MlpConfig& config)
      : GatedMlp(scope, config, scope.share(config.intermediate)) {}

  Matrix operator()(Step& step, const Normed& x) const;
  void operator()(Step& step, const LinearInput& x, const Matrix& out) const;
  bool uses_gemv(const Step& step, std::int64_t rows) const {
    return gate_up_.uses_gemv(step, rows);
  }

 private:
  GatedMlp(const Scope& scope, const MlpConfig& config, const Slice& width);

  Linear gate_up_;
  Linear down_;
};

}  // namespace tokenmill

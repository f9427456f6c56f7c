#pragma once

#include "kernels/encoder/head.h"
#include "layers/vocabulary.h"

namespace tokenmill {

// activation(scale * (norm(x) * weight^T + bias)). Names are relative to the checkpoint.
struct DenseSpec {
  std::string name{};
  int outputs = 0;
  bool bias = true;
  std::optional<NormSpec> norm{};  // a LayerNorm
  float scale = 1;
  DenseActivation activation{};
  std::string folder{};  // inside the model's, if its tensors are in a checkpoint of their own
  bool tied = false;     // if it stores no weight, that is the embedding's
  std::vector<std::int32_t> kept{};  // of the outputs, in order; empty is all
  std::vector<float> constants{};    // the weight, if it has no name
};

// What follows the last layer of a model that does not generate: pooling, then dense layers.
struct EncoderSpec {
  EncoderInfo info{};
  std::vector<DenseSpec> layers{};
};

// Whether the only state that is pooled is the first, and is in the step that ends its input.
inline bool reads_first_row(const EncoderInfo& info) {
  return info.bidirectional && info.pooling == std::vector{Pooling::kCls};
}

// Runs an `EncoderSpec`, whole on each rank. A causal model that pools over several positions keeps
// their final states in its pages, so its inputs can still be chunked and their prefixes reused.
class EncoderHead {
 public:
  // `width` is that of a final state.
  EncoderHead(const Scope& top, const Scope& embedding, const EncoderSpec& spec, int width);

  // Otherwise it reads only those that `rows` names.
  bool reads_all_rows() const { return !modes_.empty(); }
  // As `Vocabulary::head`, but it runs in every step, even if `out` has no rows.
  void operator()(Step& step, const Vocabulary& vocabulary, const Residual& x,
                  const std::int32_t* rows, const Matrix& out) const;

 private:
  std::vector<Pooling> modes_;  // none if an output is made from one row
  TokenLog log_{};
  std::vector<Dense> layers_;  // less their inputs and outputs
};

}  // namespace tokenmill

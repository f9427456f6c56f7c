#pragma once

#include "kernels/pointwise/activation.h"
#include "layers/branch.h"
#include "layers/vocabulary.h"

// Gemma 4's per-layer inputs: each token brings a short vector for each layer.

namespace tokenmill {

// Names are relative to the model's root.
struct LayerInputsSpec {
  int width = 0;  // for each layer
  int tokens = 0;
  std::string table = "embed_tokens_per_layer";
  std::string projection = "per_layer_model_projection";
  NormSpec norm{};
  int image_token = 0;  // whose row of the table the tokens of images take
};

// (sqrt(width) * table[token] + norm(projection(embedding) / sqrt(hidden))) / sqrt(2)
class LayerInputs {
 public:
  LayerInputs(const Scope& root, const LayerInputsSpec& spec, int layers);

  // [rows, layers * width], as kept memory.
  Matrix operator()(Step& step, const Matrix& embeddings) const;

 private:
  Embedding table_;
  Linear projection_;
  RmsNorm norm_;
  const float* root_of_half_;
  int image_token_;
};

class LayerInputGate;

// The op that reads them: down(activation(gate(x)) * the layer's input).
struct LayerInputGateSpec {
  using Layer = LayerInputGate;

  int width = 0;
  Activation activation{};
  std::string gate = "per_layer_input_gate";
  std::string down = "per_layer_projection";
};

// It is so narrow that each rank runs all of it.
class LayerInputGate {
 public:
  LayerInputGate(const Scope& layer, const LayerInputGateSpec& spec);

  BranchResult operator()(Step& step, const BranchCall& call) const;

 private:
  Linear gate_;
  Linear down_;
  Activation activation_;
  int layer_;
};

}  // namespace tokenmill

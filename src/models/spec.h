#pragma once

#include "layers/block.h"
#include "layers/encoder_head.h"

// A model as data. A family is a function from a config to this: it sees no weights, ranks or
// device. Any name may list alternatives, as `Scope` describes.

namespace tokenmill {

// A checkpoint's multi-token prediction module. From the model's normed output at one position and
// the token after it, it predicts the token after that. Names are relative to the checkpoint.
struct MtpSpec {
  NormSpec token_norm{};
  NormSpec state_norm{};
  std::string projection{};  // of both norms side by side, the token's first
  std::string layer_name{};
  LayerSpec layer{};
  NormSpec output_norm{};
  std::vector<std::string> unused{};  // tensors that it may store and has no use for
};

// The heads of a family's classes for classification. A last layer of no outputs gets one for each
// label.
struct ClassifierSpec {
  Pooling pooling = Pooling::kLastToken;  // before `of_sequence`
  std::vector<DenseSpec> of_sequence{{.name = "score", .bias = false}};
  std::vector<DenseSpec> of_token{{.name = "score|classifier"}};
};

struct ModelSpec {
  std::string root = "model";  // holds the embeddings, the layers and the last norm
  int hidden = 0;
  int max_positions = 0;
  VocabularySpec vocabulary{};
  std::string layers_name = "layers";
  std::vector<LayerSpec> layers{};
  float residual_multiplier = 1;  // of every branch's result; each must then have a norm before it
  std::optional<LayerInputsSpec> layer_inputs{};
  std::vector<std::string> unused{};  // tensors that each layer may store and has no use for
  std::optional<MtpSpec> mtp{};
  std::string mtp_obstacle{};  // why the module that the config states cannot run, if so
  ClassifierSpec classifier{};
  std::optional<EncoderSpec> encoder{};  // not the family's to set: see `choose_encoder`
};

}  // namespace tokenmill

#pragma once

#include "models/spec.h"

namespace tokenmill {

struct MtpModule {
  MtpModule(const Scope& top, const MtpSpec& spec, int index);

  Norm token_norm;
  Norm state_norm;
  Linear projection;
  Block block;
  Norm output_norm;
};

// The same model with a `residual_multiplier` of 1, whose stream is the true one divided by the
// multiplier. So the multiplier costs nothing, and GEMMs can still add to the stream.
ModelSpec with_divided_stream(ModelSpec spec);

// As in `Placement`: all from the first layer whose keys and values another reads.
int count_joined_layers(const ModelSpec& spec);

// A spec's layers, with their weights. Building has no effect but through the scope, because it is
// done twice: see `WeightLoader`.
struct Network {
  Network(const Scope& top, const ModelSpec& spec, bool wants_mtp);

  Residual embed(Step& step) const;

  Vocabulary vocabulary;
  std::optional<LayerInputs> layer_inputs;
  std::vector<Block> blocks;
  std::optional<EncoderHead> encoder;  // in place of the vocabulary's head
  std::optional<MtpModule> mtp;        // if it has one, and that is wanted
};

}  // namespace tokenmill

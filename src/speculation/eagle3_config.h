#pragma once

#include "models/families/decoder_config.h"
#include "models/model.h"

namespace tokenmill {

// An Eagle3 head's config.json, in the original, SpecForge or speculators format, checked against
// the model that it drafts for.
struct Eagle3Config {
  // `layers` is `SpeculationConfig::eagle3_layers`.
  Eagle3Config(const ModelConfig& config, const ModelInfo& model, const std::vector<int>& layers);

  DecoderConfig decoder;
  int draft_vocab;
  int target_hidden;
  std::vector<int> aux_layers;
  bool norm_before_residual;  // the layer's residual is the normed state
  bool norm_before_fc;        // one norm over all features
  bool fc_norm;               // a norm for each
  bool norm_output;           // later passes get the normed output
};

// With the layer's sizes at the top, whichever format it has.
ModelConfig read_eagle3_file(const std::string& folder);

// For each of the head's outputs, the target's token id.
std::vector<Token> read_draft_tokens(WeightLoader& weights, const Eagle3Config& config);

}  // namespace tokenmill

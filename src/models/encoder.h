#pragma once

#include "checkpoint/model_config.h"
#include "models/spec.h"
#include "tokenmill/config.h"

namespace tokenmill {

// What the name of a class in transformers says that the model ends in.
enum class ClassHead : std::uint8_t {
  kLanguageModel,
  kNone,
  kSequenceClassifier,
  kTokenClassifier,
  kReward,         // Qwen's, of two layers
  kProcessReward,  // the same for each token
  kUnknown,
};

// By its ending alone; `kUnknown` for all but classifiers and reward models.
ClassHead head_by_ending(const std::string& name);

bool is_bidirectional(const ModelSpec& spec);

// Gives the spec an `encoder` in place of its LM head, if the checkpoint or the caller says that it
// encodes. Refuses the settings that such a model has no use for.
void choose_encoder(ModelSpec& spec, ClassHead head, const ModelConfig& model,
                    const EngineConfig& config);

}  // namespace tokenmill

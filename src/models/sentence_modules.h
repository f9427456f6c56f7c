#pragma once

#include "layers/encoder_head.h"

namespace tokenmill {

// What sentence-transformers' modules.json puts after the model.
struct SentenceModules {
  std::vector<Pooling> pooling{};  // empty if it has no such module
  bool pools_prompt = true;
  std::vector<DenseSpec> layers{};
  bool normalizes = false;
  std::vector<std::int32_t> score_tokens{};  // see `EncoderConfig`
};

// All is empty if the folder has no such file. Refuses a module that would change the result and
// is not known.
SentenceModules read_sentence_modules(const std::string& folder);

}  // namespace tokenmill

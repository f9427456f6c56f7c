#pragma once

#include "models/spec_file/spec_file.h"
#include "tokenmill/config.h"

namespace tokenmill {

// All that the configs say of a model. Reads `model`, `config_overrides`, `model_spec`,
// `max_seq_len` and `encoder`, and no weights.
struct ModelDescription {
  explicit ModelDescription(const EngineConfig& settings);
  ModelDescription(const ModelDescription&) = delete;

  ModelConfig config;
  std::optional<SpecFile> file;
  ModelSpec spec;
  std::string architecture;
};

}  // namespace tokenmill

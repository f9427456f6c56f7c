#pragma once

#include <memory>

#include "models/model.h"
#include "speculation/drafter.h"

namespace tokenmill {

// The drafter that `config.speculation` asks for, or null if none runs on the device. It may use
// `model`, which has been loaded to `target` and must outlive it.
std::unique_ptr<Drafter> make_drafter(const EngineConfig& config, const Model& model,
                                      const ModelTarget& target);

std::unique_ptr<Drafter> make_ngram_drafter(const SpeculationConfig& config, Device& device);
// Throws what loading the head on these ranks would, as far as its config shows.
void dry_load_eagle3(const EngineConfig& config, const ModelInfo& model, const Communicator& ranks);
std::unique_ptr<Drafter> load_eagle3(const EngineConfig& config, const Model& model,
                                     const ModelTarget& target);
std::unique_ptr<Drafter> make_mtp_drafter(const SpeculationConfig& config, const Model& model,
                                          StateLayout& state);
// What a draft model is loaded with.
EngineConfig draft_model_config(const EngineConfig& config);
std::unique_ptr<Drafter> load_draft_model(const EngineConfig& config, const Model& model,
                                          const ModelTarget& target);

}  // namespace tokenmill

#pragma once

#include <set>

#include "checkpoint/weight_loader.h"
#include "models/spec.h"

namespace tokenmill {

// A user's description of a model, as changes to a known family: see docs/spec-files.md. Whatever
// is wrong with it is a `CheckpointError` that names the option, the key or the tensor.
class SpecFile {
 public:
  // `json` is the file's content. It sets the keys of `config` that the file gives the base.
  SpecFile(const std::string& json, ModelConfig& config);

  // What the checkpoint calls its architecture.
  std::string architecture() const;
  ModelSpec describe() const;

  // These two are for a model that has been built. Nobody has reviewed this architecture, so a key
  // or a tensor that has no use may be one that changes the equations.
  void require_every_key_read(const ModelSpec& spec) const;
  void require_every_tensor_used(const ModelSpec& spec, WeightLoader& weights) const;

 private:
  void require_values() const;
  void set_base_keys();
  std::vector<std::string> unread_keys_of(const ModelSpec& spec) const;

  Json file_;
  ModelConfig& config_;
  ModelConfig checkpoint_;  // as it was
  ModelSpec (*base_)(const ModelConfig&) = nullptr;
  std::set<std::string> accounted_;  // keys that the file names, such as "a" and "b.c"
};

}  // namespace tokenmill

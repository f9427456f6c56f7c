#pragma once

#include <map>
#include <optional>

#include "lora/peft_files.h"
#include "lora/target.h"

namespace tokenmill {

// The tensors that PEFT saved under one name.
struct PeftModule {
  std::string name{};                      // as the config's patterns see it
  const PeftTensor* down = nullptr;        // lora_A
  const PeftTensor* up = nullptr;          // lora_B
  const PeftTensor* magnitudes = nullptr;  // DoRA's, [outputs]
  const PeftTensor* base = nullptr;        // the whole weight, changed or not
  const PeftTensor* bias = nullptr;        // likewise
  const PeftTensor* trained = nullptr;     // the rows of its trainable tokens

  std::vector<int> targets{};  // several if the layer is cut differently here
  int expert = -1;             // among those of all ranks, if the module is one routed expert's
  bool stacked = false;        // it adapts a tensor of all experts
  bool is_piece = false;       // of its targets' stored module
};

// Finds a model's targets under the names that versions of transformers and PEFT give them.
class TargetIndex {
 public:
  explicit TargetIndex(const std::vector<AdapterTarget>& targets);

  // Throws `CheckpointError` for a tensor that belongs to no target. They point into `files`.
  // Those of towers are left out.
  std::vector<PeftModule> modules(const PeftFiles& files) const;
  // Of those that the vision tower runs. Unset if any is not the LoRA or DoRA of a target.
  std::optional<std::vector<PeftModule>> tower_modules(const PeftFiles& files) const;

 private:
  using Targets = std::map<std::string, std::vector<int>>;

  bool is_for_shared_kv(const std::string& module) const;
  bool is_unread_by_tower(const std::string& module) const;
  void find_targets(const PeftFiles& files, PeftModule& module) const;

  Targets by_module_;
  Targets by_piece_;
  Targets by_expert_module_;  // without the expert's number
  Targets by_parameter_;
  // Of each module of experts, the names of its tensors in transformers' order.
  std::map<std::string, std::vector<std::string>> parameters_;
};

}  // namespace tokenmill

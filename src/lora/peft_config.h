#pragma once

#include <chrono>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/regex.h"

namespace tokenmill {

// adapter_config.json. It throws `CheckpointError` for any option that is on and not implemented.
// For one thread at a time.
class PeftConfig {
 public:
  // `origin` names the document in errors.
  PeftConfig(const std::string& document, const std::string& origin);

  bool dora() const { return dora_; }
  // `module` is named as PEFT saw it, such as "model.layers.0.self_attn.q_proj".
  int rank(const std::string& module) const;
  float scale(const std::string& module) const;
  // Whether `target_parameters` names a tensor, such as "model.layers.0.mlp.experts.down_proj".
  bool targets_parameter(const std::string& name) const;
  // Whether `modules_to_save` gives the module a copy of its own.
  bool saves_whole(const std::string& module) const;
  // Whether a tied head then shares the embedding's copy.
  bool keeps_tie() const { return keeps_tie_; }
  // The module's `trainable_token_indices`, or null. A plain list is the input embedding's.
  const std::vector<std::int64_t>* trainable_tokens(const std::string& module, bool is_input) const;
  // Before 0.19, PEFT gave a tensor of experts a lora_A on its outputs and a lora_B on its inputs.
  // Empty if the config states no version.
  std::optional<bool> swaps_stacked_factors() const { return swaps_stacked_factors_; }

 private:
  // Its key must match a module's whole name, or its end after a dot.
  struct Override {
    std::string key;
    double value = 0;
    std::optional<Regex> regex{};  // unless the key is a plain name
  };

  double look_up(const std::vector<Override>& overrides, const std::string& module,
                 double fallback) const;

  std::string origin_;
  mutable std::chrono::nanoseconds matching_{0};
  int rank_ = 0;
  double alpha_ = 0;
  bool rank_stabilised_ = false;
  bool dora_ = false;
  std::vector<Override> ranks_;
  std::vector<Override> alphas_;
  std::vector<std::string> parameters_;
  std::vector<std::string> saved_modules_;
  bool keeps_tie_ = false;
  std::map<std::string, std::vector<std::int64_t>>
      trainable_tokens_;  // a plain list's key is empty
  std::optional<bool> swaps_stacked_factors_;
};

}  // namespace tokenmill

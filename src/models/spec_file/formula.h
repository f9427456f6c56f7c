#pragma once

#include <optional>
#include <set>

#include "checkpoint/model_config.h"

// A spec file's formulas, such as "$head_dim else $hidden_size / $num_attention_heads".
// docs/spec-files.md has the syntax. Errors are `CheckpointError`s that name the option.

namespace tokenmill {

struct FormulaInputs {
  const ModelConfig& config;
  std::optional<int> layer{};
};

// Text with a "$". Where an option takes a number or a flag, any text is a formula.
bool names_keys(const Json& value);

// A formula that only names a key gives the config's own value.
Json evaluate(const Json& formula, const FormulaInputs& inputs);

// The value with each text that names keys evaluated, at any depth, as JSON.
std::string with_keys_filled_in(const Json& value, const FormulaInputs& inputs);

// Adds the keys that are named at any depth, such as "a" and "b.c".
void collect_named_keys(const Json& value, std::set<std::string>& keys);

// 1 is the same as 1.0.
bool same_value(const Json& one, const Json& other);

// Any value, from its JSON.
Json json_value(const std::string& json);
std::string json_quoted(const std::string& raw);

}  // namespace tokenmill

#pragma once

#include <map>
#include <string>
#include <vector>

#include "checkpoint/json.h"
#include "tokenmill/request.h"

namespace tokenmill {

// config.json with the caller's overrides. Where transformers has two spellings, each is found
// under one of them (`dtype`, `rope_theta`, `rope_scaling`), so an override in either takes effect.
// The keys of a `text_config` are found as if they stood outside it.
class ModelConfig {
 public:
  ModelConfig(std::string folder, const std::string& overrides);

  const std::string& folder() const { return folder_; }
  Json operator[](const std::string& key) const;
  // Lifts the keys of a nested object to the top.
  void lift(const std::string& key) { apply((*this)[key]); }
  // A size that must be stated.
  int size(const std::string& key, int most) const;

  // Of config.json and generation_config.json together, less those that cannot be generated.
  std::vector<Token> end_tokens(int vocab_size) const;

 private:
  void apply(const Json& settings);

  std::string folder_;
  Json file_;
  std::map<std::string, Json> values_;
};

}  // namespace tokenmill

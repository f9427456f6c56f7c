#pragma once

#include <map>
#include <optional>
#include <set>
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
  ModelConfig(std::string folder, const std::string& overrides, int max_seq_len = 0);

  const std::string& folder() const { return folder_; }
  Json operator[](const std::string& key) const;
  // Puts an object's keys over those that it has.
  void apply(const Json& settings);
  // Lifts the keys of a nested object to the top.
  void lift(const std::string& key) { apply((*this)[key]); }
  void set(const std::string& key, const Json& value) { values_.insert_or_assign(key, value); }
  bool asked(const std::string& key) const { return asked_.contains(key); }
  // Those that have a value, and that nothing has looked up.
  std::vector<std::string> unasked_keys() const;
  // The caller's limit, by which some kinds of RoPE are chosen; 0 if there is none.
  int max_seq_len() const { return max_seq_len_; }
  // A size that must be stated.
  int size(const std::string& key, int most) const;

  // Of config.json and generation_config.json together, less those that cannot be generated.
  std::vector<Token> end_tokens(int vocab_size) const;

  bool overrides(const std::string& key) const;
  // For an object that would change any family's equations, once the family has been read.
  void refuse_if_unread(const std::string& key, const char* advice) const;
  // Once the model is built: throws `InvalidArgument` for an override that nothing has asked for
  // and that config.json does not have either, which is most likely misspelt.
  void require_known_overrides() const;

 private:
  std::string folder_;
  int max_seq_len_;
  Json file_;
  std::optional<Json> overrides_;
  std::map<std::string, Json> values_;
  mutable std::set<std::string> asked_;
};

// Whether it is one that `rope_scaling` may have.
bool is_rope_key(const std::string& key);

}  // namespace tokenmill

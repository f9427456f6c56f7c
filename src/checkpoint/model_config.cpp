#include "checkpoint/model_config.h"

#include <algorithm>
#include <initializer_list>
#include <limits>

#include "base/error.h"
#include "checkpoint/file.h"

namespace tokenmill {
namespace {

Json read_config_file(const std::string& folder) {
  require<CheckpointError>(is_folder(folder),
                           "\"{}\" is not a folder; give the folder that holds the model's "
                           "config.json",
                           folder);
  return Json::read(folder + "/config.json");
}

using Keys = std::initializer_list<std::string_view>;

bool is_among(const std::string& key, Keys keys) { return std::ranges::count(keys, key) > 0; }

// Other spellings of keys that are read, and what any config may hold without changing a result.
bool is_common_key(const std::string& key) {
  return is_among(key, {"dtype", "torch_dtype", "rope_parameters", "text_config", "bos_token_id",
                        "pad_token_id", "use_cache"});
}

void require_known_key(bool known, const std::string& key) {
  require(known,
          "model_kwargs (config_overrides) has the key {:.200}, which this model neither reads nor "
          "has in its config.json; correct or remove it",
          key);
}

}  // namespace

bool is_rope_key(const std::string& key) {
  return is_among(key, {"rope_type",       "type",
                        "rope_theta",      "partial_rotary_factor",
                        "factor",          "original_max_position_embeddings",
                        "low_freq_factor", "high_freq_factor",
                        "beta_fast",       "beta_slow",
                        "truncate",        "attention_factor",
                        "mscale",          "mscale_all_dim",
                        "mrope_section",   "mrope_interleaved",
                        "short_factor",    "long_factor",
                        "alpha",           "llama_4_scaling_beta"});
}

ModelConfig::ModelConfig(std::string folder, const std::string& overrides, int max_seq_len)
    : folder_(std::move(folder)), max_seq_len_(max_seq_len), file_(read_config_file(folder_)) {
  apply(file_);
  if (overrides.empty()) return;
  try {
    overrides_ = Json::parse(overrides, "config_overrides");
    apply(*overrides_);
  } catch (const CheckpointError& error) {
    throw InvalidArgument(error.what());
  }
}

void ModelConfig::apply(const Json& settings) {
  const auto alias = [&](const char* key, const Json& value) {
    if (value.present()) values_.insert_or_assign(key, value);
  };
  for (const std::string& key : settings.keys()) values_.insert_or_assign(key, settings[key]);
  if (!settings["dtype"].present()) alias("dtype", settings["torch_dtype"]);
  if (settings["rope_scaling"].keys().empty()) alias("rope_scaling", settings["rope_parameters"]);
  for (const char* key : {"rope_theta", "partial_rotary_factor"}) {
    alias(key, settings["rope_parameters"][key]);
    alias(key, settings["rope_scaling"][key]);
  }
  // NVIDIA gives each release of transformers' `nemotron_h_omni` a type and a class of its own.
  const std::string stated =
      settings["llm_config"].is_object() ? settings["model_type"].string_or("") : "";
  const bool is_nemotron = stated == "nemotron_h_omni" || stated.starts_with("NemotronH_");
  if (is_nemotron) {
    const Json names = Json::parse(
        R"({"model_type": "nemotron_h_omni", "architectures": ["NemotronH_Omni_Reasoning_V3"]})",
        "");
    for (const std::string& key : names.keys()) alias(key.c_str(), names[key]);
  }
  const Json inner = settings[is_nemotron ? "llm_config" : "text_config"];
  if (!inner.is_object()) return;
  // The outer names say which family this is.
  const Json type = (*this)["model_type"];
  const Json architectures = (*this)["architectures"];
  apply(inner);
  if (const Json tied = settings["tie_word_embeddings"]; tied.flag_or(false)) {
    alias("tie_word_embeddings", tied);  // either may tie them
  }
  alias("model_type", type);
  alias("architectures", architectures);
}

Json ModelConfig::operator[](const std::string& key) const {
  asked_.insert(key);
  const auto found = values_.find(key);
  return found == values_.end() ? file_[key] : found->second;
}

std::vector<std::string> ModelConfig::unasked_keys() const {
  std::vector<std::string> keys;
  for (const auto& [key, value] : values_) {
    if (value.present() && !asked_.contains(key)) keys.push_back(key);
  }
  return keys;
}

int ModelConfig::size(const std::string& key, int most) const {
  return static_cast<int>((*this)[key].integer(1, most));
}

bool ModelConfig::overrides(const std::string& key) const {
  return overrides_ && ((*overrides_)[key].stated() || (*overrides_)["text_config"][key].stated());
}

void ModelConfig::refuse_if_unread(const std::string& key, const char* advice) const {
  if (!asked_.contains(key) && !(*this)[key].keys().empty()) (*this)[key].refuse(advice);
}

void ModelConfig::require_known_overrides() const {
  if (!overrides_) return;
  const auto in_file = [&](const auto& look_up) {
    return look_up(file_).stated() || look_up(file_["text_config"]).stated();
  };
  for (const Json& settings : {*overrides_, (*overrides_)["text_config"]}) {
    for (const std::string& key : settings.keys()) {
      const auto member = [&](const Json& file) { return file[key]; };
      require_known_key(asked_.contains(key) || is_common_key(key) || in_file(member), key);
    }
    for (const char* rope : {"rope_scaling", "rope_parameters"}) {
      for (const std::string& key : settings[rope].keys()) {
        const auto member = [&](const Json& file) { return file[rope][key]; };
        require_known_key(is_rope_key(key) || in_file(member), text("{}.{}", rope, key));
      }
    }
  }
}

std::vector<Token> ModelConfig::end_tokens(int vocab_size) const {
  std::vector<Json> lists{(*this)["eos_token_id"]};
  // A `text_config` hides the outer key, which may list more.
  if (!overrides("eos_token_id")) lists.push_back(file_["eos_token_id"]);
  if (const std::string path = folder_ + "/generation_config.json"; path_exists(path)) {
    lists.push_back(Json::read(path)["eos_token_id"]);
  }
  std::set<Token> tokens;
  for (const Json& list : lists) {
    for (const Json& item : list.is_array() ? list.items() : std::vector{list}) {
      const Token token = item.integer_or(-1, -1, std::numeric_limits<Token>::max());
      if (token >= 0 && token < vocab_size) tokens.insert(token);
    }
  }
  // A gpt-oss reply ends with <|return|> or <|call|>, and its config.json names only the first.
  constexpr Token kReturn = 200002;
  constexpr Token kCall = 200012;
  const bool harmony = file_["model_type"].string_or("") == "gpt_oss" && kCall < vocab_size;
  if (harmony && tokens.contains(kReturn) && !overrides("eos_token_id")) tokens.insert(kCall);
  return {tokens.begin(), tokens.end()};
}

}  // namespace tokenmill

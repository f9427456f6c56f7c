#include "lora/peft_config.h"

#include <algorithm>
#include <cctype>
#include <cmath>
#include <limits>
#include <set>

#include "base/error.h"

namespace tokenmill {
namespace {

constexpr int kLargestStatedRank = 1 << 20;
constexpr std::chrono::seconds kLongestMatching{20};  // each match is bounded, but not their number

bool is_turned_off(const Json& value) {
  if (value.is_object()) return value.keys().empty();
  if (value.is_array()) return value.items().empty();
  if (value.is_string()) return value.string().empty() || value.string() == "none";
  return !value.present() || (value.is_flag() && !value.flag_or(false));
}

// Any option that is not known to be harmless must be off, so PEFT's future ones are refused too.
void refuse_other_peft_options(const Json& json) {
  static const std::set<std::string> kKnown{
      // These are read.
      "alpha_pattern", "ensure_weight_tying", "init_lora_weights", "lora_alpha", "modules_to_save",
      "peft_type", "peft_version", "r", "rank_pattern", "target_parameters",
      "trainable_token_indices", "use_dora", "use_rslora",
      // The tensors say what is adapted.
      "exclude_modules", "layers_pattern", "layers_to_transform", "target_modules",
      // These matter only to training, or to an option that must be off.
      "auto_mapping", "base_model_name_or_path", "fan_in_fan_out", "inference_mode", "lora_dropout",
      "megatron_core", "monteclora_config", "qalora_group_size", "revision", "runtime_config",
      "task_type", "velora_config",
      // These go with init_lora_weights, and stay behind when an adapter is converted to plain
      // LoRA.
      "astra_config", "corda_config", "eva_config", "loftq_config", "lora_ga_config"};
  // Values of init_lora_weights that leave the base weights as they are.
  static const std::set<std::string> kPlainStarts{"eva", "gaussian", "mica", "orthogonal"};
  if (json["peft_type"].string_or("LORA") != "LORA") {
    json["peft_type"].refuse("only LORA adapters are implemented");
  }
  for (const std::string& key : json.keys()) {
    if (!kKnown.contains(key) && !is_turned_off(json[key])) {
      json[key].refuse("that is not implemented, so merge the adapter into the model");
    }
  }
  const Json start = json["init_lora_weights"];
  if (start.is_string() && !kPlainStarts.contains(start.string())) {
    start.refuse("that assumes changed base weights, so convert it to a plain LoRA adapter");
  }
}

bool is_plain_key(const std::string& key) {
  return std::ranges::all_of(
      key, [](unsigned char c) { return std::isalnum(c) != 0 || c == '_' || c == '.'; });
}

// As its regular expression would, and far quicker: there may be a key for each expert.
bool plain_key_matches(const std::string& key, const std::string& module) {
  if (module.size() < key.size()) return false;
  const std::size_t start = module.size() - key.size();
  return (start == 0 || module[start - 1] == '.') &&
         std::equal(key.begin(), key.end(), module.begin() + start,
                    [](char wanted, char found) { return wanted == '.' || wanted == found; });
}

// The first pattern that matches wins, and `Json` forgets their order.
std::vector<std::string> keys_as_written(const Json& json, const std::string& name,
                                         const std::string& document) {
  constexpr std::size_t kMostPatterns = 4096;
  const std::vector<std::string> keys = json[name].keys();
  if (keys.size() > kMostPatterns) json[name].refuse(text("it may have {} keys", kMostPatterns));
  const std::size_t start = document.find(text("\"{}\"", name));
  std::set<std::pair<std::size_t, std::string>> places;
  for (const std::string& key : keys) {
    std::string escaped;
    for (const char letter : key) escaped.append(letter == '\\' ? 2 : 1, letter);
    places.emplace(document.find(text("\"{}\"", escaped), start), key);
  }
  std::vector<std::string> ordered;
  ordered.reserve(keys.size());
  for (const auto& place : places) ordered.push_back(place.second);
  return ordered;
}

}  // namespace

PeftConfig::PeftConfig(const std::string& document, const std::string& origin) : origin_(origin) {
  const Json json = Json::parse(document, origin);
  refuse_other_peft_options(json);
  rank_ = json["r"].integer_or(8, 1, kLargestStatedRank);
  alpha_ = json["lora_alpha"].positive_or(8);
  rank_stabilised_ = json["use_rslora"].flag_or(false);
  dora_ = json["use_dora"].flag_or(false);
  for (auto [name, overrides] : {std::pair{"rank_pattern", &ranks_}, {"alpha_pattern", &alphas_}}) {
    for (const std::string& key : keys_as_written(json, name, document)) {
      const Json value = json[name][key];
      overrides->push_back(
          {key, overrides == &ranks_ ? value.integer(1, kLargestStatedRank) : value.positive()});
      if (!is_plain_key(key)) overrides->back().regex.emplace(text(R"((.*\.)?({})$)", key), value);
    }
  }
  for (const Json& name : json["target_parameters"].items()) parameters_.push_back(name.string());
  for (const Json& name : json["modules_to_save"].items()) saved_modules_.push_back(name.string());
  keeps_tie_ = json["ensure_weight_tying"].flag_or(false);
  const Json trainable = json["trainable_token_indices"];
  for (const std::string& key :
       trainable.is_array() ? std::vector<std::string>(1) : trainable.keys()) {
    for (const Json& token : (trainable.is_array() ? trainable : trainable[key]).items()) {
      trainable_tokens_[key].push_back(token.integer(0, std::numeric_limits<std::int32_t>::max()));
    }
  }
  if (const std::string version = json["peft_version"].string_or(""); !version.empty()) {
    swaps_stacked_factors_ = version.starts_with("0.17.") || version.starts_with("0.18.");
  }
}

bool PeftConfig::targets_parameter(const std::string& name) const {
  return std::ranges::any_of(parameters_, [&](const std::string& parameter) {
    return name == parameter || name.ends_with("." + parameter);
  });
}

bool PeftConfig::saves_whole(const std::string& module) const {
  return std::ranges::any_of(saved_modules_,
                             [&](const std::string& key) { return module.ends_with(key); });
}

const std::vector<std::int64_t>* PeftConfig::trainable_tokens(const std::string& module,
                                                              bool is_input) const {
  for (const auto& [key, tokens] : trainable_tokens_) {
    if (key.empty() ? is_input : module.ends_with(key)) return &tokens;
  }
  return nullptr;
}

double PeftConfig::look_up(const std::vector<Override>& overrides, const std::string& module,
                           double fallback) const {
  for (const auto& [key, value, regex] : overrides) {
    if (!regex) {
      if (plain_key_matches(key, module)) return value;
      continue;
    }
    const auto start = std::chrono::steady_clock::now();
    if (regex->matches(module)) return value;
    matching_ += std::chrono::steady_clock::now() - start;
    require<CheckpointError>(
        matching_ < kLongestMatching,
        "{}: rank_pattern and alpha_pattern take too long to match, so name the modules", origin_);
  }
  return fallback;
}

int PeftConfig::rank(const std::string& module) const {
  return static_cast<int>(look_up(ranks_, module, rank_));
}

float PeftConfig::scale(const std::string& module) const {
  const double r = rank(module);
  return static_cast<float>(look_up(alphas_, module, alpha_) /
                            (rank_stabilised_ ? std::sqrt(r) : r));
}

}  // namespace tokenmill

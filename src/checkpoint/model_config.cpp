#include "checkpoint/model_config.h"

#include <limits>
#include <set>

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

}  // namespace

ModelConfig::ModelConfig(std::string folder, const std::string& overrides)
    : folder_(std::move(folder)), file_(read_config_file(folder_)) {
  apply(file_);
  if (overrides.empty()) return;
  try {
    apply(Json::parse(overrides, "config_overrides"));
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
  if (!settings["text_config"].is_object()) return;
  // The outer names say which family this is.
  const Json type = (*this)["model_type"];
  const Json architectures = (*this)["architectures"];
  apply(settings["text_config"]);
  alias("model_type", type);
  alias("architectures", architectures);
}

Json ModelConfig::operator[](const std::string& key) const {
  const auto found = values_.find(key);
  return found == values_.end() ? file_[key] : found->second;
}

int ModelConfig::size(const std::string& key, int most) const {
  return static_cast<int>((*this)[key].integer(1, most));
}

std::vector<Token> ModelConfig::end_tokens(int vocab_size) const {
  std::vector<Json> lists{(*this)["eos_token_id"]};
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
  return {tokens.begin(), tokens.end()};
}

}  // namespace tokenmill

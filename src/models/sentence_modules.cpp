#include "models/sentence_modules.h"

#include <array>

#include "checkpoint/file.h"
#include "models/families/decoder_config.h"

namespace tokenmill {
namespace {

struct PoolingName {
  const char* name;
  const char* flag;  // before version 6
  Pooling mode;
};

// In the order in which flags concatenate them.
constexpr std::array<PoolingName, 6> kPoolingNames{
    {{"cls", "pooling_mode_cls_token", Pooling::kCls},
     {"max", "pooling_mode_max_tokens", Pooling::kMax},
     {"mean", "pooling_mode_mean_tokens", Pooling::kMean},
     {"mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens", Pooling::kMeanSqrtLength},
     {"weightedmean", "pooling_mode_weightedmean_tokens", Pooling::kWeightedMean},
     {"lasttoken", "pooling_mode_lasttoken", Pooling::kLastToken}}};

std::string class_in(const std::string& python_path) {
  return python_path.substr(python_path.rfind('.') + 1);
}

std::vector<Pooling> read_pooling_modes(const Json& config) {
  const Json stated = config["pooling_mode"];
  std::vector<Pooling> modes;
  for (const Json& name : stated.is_string() ? std::vector{stated} : stated.items()) {
    const auto* found = std::ranges::find(kPoolingNames, name.string(), &PoolingName::name);
    if (found == kPoolingNames.end()) name.refuse("sentence-transformers has no such pooling");
    modes.push_back(found->mode);
  }
  for (const PoolingName& known : kPoolingNames) {
    if (!stated.present() && config[known.flag].flag_or(false)) modes.push_back(known.mode);
  }
  return modes.empty() ? std::vector{Pooling::kMean} : modes;
}

// A module can be told to read or write another of the pipeline's features.
void require_feature(const Json& config, const std::string& feature) {
  for (const char* key : {"module_input_name", "module_output_name"}) {
    if (config[key].string_or(feature) != feature) config[key].refuse("it must be " + feature);
  }
}

DenseSpec read_dense_module(const Json& config, const std::string& folder) {
  static const std::map<std::string, DenseActivation> known{
      {"Identity", {}},
      {"Tanh", {DenseActivation::kTanh}},
      {"Sigmoid", {DenseActivation::kSigmoid}},
      {"ReLU", {DenseActivation::kOfMlp, {Activation::kRelu}}},
      {"GELU", {DenseActivation::kOfMlp, {Activation::kGelu}}},
      {"SiLU", {DenseActivation::kOfMlp, {Activation::kSilu}}}};
  const Json function = config["activation_function"];
  const auto found = known.find(class_in(function.string_or("Tanh")));
  if (found == known.end()) {
    function.refuse("only Identity, Tanh, Sigmoid, ReLU, GELU and SiLU are supported");
  }
  refuse_if_set(config["use_residual"], "a dense layer with a residual is not supported");
  require_feature(config, "sentence_embedding");
  return {.name = folder + ".linear",
          .outputs = static_cast<int>(config["out_features"].integer(1, kMaxWidth)),
          .bias = config["bias"].flag_or(true),
          .activation = found->second,
          .folder = folder};
}

}  // namespace

SentenceModules read_sentence_modules(const std::string& folder) {
  SentenceModules modules;
  if (!path_exists(folder + "/modules.json")) return modules;
  for (const Json& module : Json::read_list(folder + "/modules.json").items()) {
    const std::string kind = class_in(module["type"].string());
    if (!module["type"].string().starts_with("sentence_transformers.")) {
      module["type"].refuse("a checkpoint's own code never runs, and this module is such code");
    }
    const std::string path = module["path"].string_or("");
    if (path.find("..") != std::string::npos) {
      module["path"].refuse("it must be a folder inside the model's");
    }
    const auto config = [&] { return Json::read(text("{}/{}/config.json", folder, path)); };
    const bool is_pooled = !modules.pooling.empty();
    const bool is_open = !modules.normalizes && modules.score_tokens.empty();
    if (kind == "Transformer" || kind == "Dropout") continue;
    if (kind == "Pooling" && is_open && !is_pooled) {
      const Json pooling = config();
      modules.pooling = read_pooling_modes(pooling);
      modules.pools_prompt = pooling["include_prompt"].flag_or(true);
    } else if (kind == "Dense" && is_open && is_pooled) {
      modules.layers.push_back(read_dense_module(config(), path));
    } else if (kind == "Normalize" && is_pooled) {
      modules.normalizes = true;
    } else if (kind == "LogitScore" && is_open && !is_pooled) {
      const Json tokens = config();
      modules.score_tokens = {
          static_cast<Token>(tokens["true_token_id"].integer(0, kMaxVocabulary))};
      const Token other = tokens["false_token_id"].integer_or(-1, 0, kMaxVocabulary);
      if (other >= 0) modules.score_tokens.push_back(other);
    } else {
      module["type"].refuse(
          "the modules that are supported are a Transformer and then either a LogitScore, or a "
          "Pooling, any Dense layers and a Normalize, in that order");
    }
  }
  return modules;
}

}  // namespace tokenmill

#include "checkpoint/formats/scheme.h"

#include <fnmatch.h>

#include <algorithm>

#include "checkpoint/file.h"

namespace tokenmill {

void ModuleFormats::add(const std::string& target, const Json& origin, const WeightFormat& format) {
  formats_.insert(format);
  if (target.starts_with("re:")) {
    patterns_[target] = {Regex(target.substr(3), origin), format};
  } else if (target.find_first_of("*?[\\") != std::string::npos) {
    patterns_["*." + target + ".*"] = {std::nullopt, format};
  } else {
    names_[target] = format;
  }
}

void ModuleFormats::add(const Json& targets, const WeightFormat& format) {
  for (const Json& target : targets.items()) add(target.string(), target, format);
}

const WeightFormat* ModuleFormats::find(const std::string& module) const {
  const std::string dotted = "." + module + ".";
  for (std::size_t dot = 0; dot <= module.size(); dot = dotted.find('.', dot + 1)) {
    for (std::size_t end = module.size() + 1; end > dot; end = dotted.rfind('.', end - 1)) {
      const auto named = names_.find(dotted.substr(dot + 1, end - dot - 1));
      if (named != names_.end()) return &named->second;
    }
  }
  for (const auto& [wildcards, pattern] : patterns_) {
    const auto& [regex, format] = pattern;
    if (regex ? regex->matches(module) : fnmatch(wildcards.c_str(), dotted.c_str(), 0) == 0) {
      return &format;
    }
  }
  return names_.contains("Linear") ? &names_.at("Linear") : nullptr;
}

WeightFormat QuantizationScheme::declared_format(const std::string& module) const {
  const WeightFormat* format = targets.find(module);
  return format != nullptr && ignored.find(module) == nullptr ? *format : WeightFormat{};
}

const WeightFormat* QuantizationScheme::stored_format(const std::string& module) const {
  return targets.formats().size() == 1 ? &*targets.formats().begin() : targets.find(module);
}

void refuse_quantization(const Json& setting) {
  setting.refuse(
      "that quantisation is not supported. Use the unquantised model or an FP8 one (ModelOpt, "
      "compressed-tensors or 128x128 blocks)");
}

void require_fp8_blocks(const Json& sizes) {
  const std::vector<Json> items = sizes.items();
  const auto fits = [](const Json& size) { return size.integer(1, 1 << 30) == kScaleBlock; };
  if (items.size() != 2 || !std::ranges::all_of(items, fits)) refuse_quantization(sizes);
}

void require_fp8_numbers(const Json& arguments) {
  if (arguments["num_bits"].integer_or(8, 1, 64) != 8) refuse_quantization(arguments["num_bits"]);
  if (arguments["type"].string_or("int") != "float") refuse_quantization(arguments["type"]);
  if (!arguments["symmetric"].flag_or(true)) refuse_quantization(arguments["symmetric"]);
}

bool declares_fp8_kv(const Json& setting) {
  if (!setting.present()) return false;
  if (setting.is_object()) {
    require_fp8_numbers(setting);
    const Json strategy = setting["strategy"];
    if (strategy.string_or("tensor") != "tensor") refuse_quantization(strategy);
    return true;
  }
  if (setting.string() == "none") return false;
  if (setting.string() != "FP8") refuse_quantization(setting);
  return true;
}

QuantizationScheme read_quantization(const ModelConfig& config) {
  if (config["quantization"].present()) refuse_quantization(config["quantization"]);  // MLX
  Json settings = config["quantization_config"];
  if (!settings.present()) settings = config["compression_config"];
  const Json method = settings["quant_method"];
  if (method.string_or("modelopt") == "modelopt") {
    if (const std::string path = config.folder() + "/hf_quant_config.json"; path_exists(path)) {
      const Json exported = Json::read(path)["quantization"];
      if (!exported.present()) refuse_quantization(exported);
      return read_modelopt(exported);
    }
    if (!settings.present()) return {};
    if (method.present() || settings["quant_algo"].present()) return read_modelopt(settings);
  }
  if (method.string_or("") == "fp8") return read_transformers_fp8(settings);
  if (method.string_or("") == "compressed-tensors") return read_compressed_tensors(settings);
  refuse_quantization(method);
}

}  // namespace tokenmill

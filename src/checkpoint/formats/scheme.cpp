#include "checkpoint/formats/scheme.h"

#include <fnmatch.h>

#include <algorithm>

#include "base/format.h"
#include "checkpoint/file.h"

namespace tokenmill {
namespace {

QuantizationScheme read_by_method(const Json& settings, const char* usual) {
  const std::string method = settings["quant_method"].string_or(usual);
  if (method == "fp8") return read_transformers_fp8(settings);
  if (method == "compressed-tensors") return read_compressed_tensors(settings);
  if (method == "mxfp4") return read_transformers_mxfp4(settings);
  if (method == "awq") return read_awq(settings);
  if (method == "gptq") return read_gptq(settings);
  for (const char* key : {"load_in_4bit", "load_in_8bit"}) {
    if (method.empty() && settings[key].flag_or(false)) {
      settings[key].refuse("bitsandbytes is not supported; use an AWQ, GPTQ or FP8 checkpoint");
    }
  }
  refuse_quantization(settings["quant_method"]);
}

// AutoGPTQ and AutoAWQ once wrote their settings only there.
QuantizationScheme read_quantiser_file(const ModelConfig& config) {
  for (const auto& [file, method] :
       {std::pair("/quantize_config.json", "gptq"), std::pair("/quant_config.json", "awq")}) {
    const std::string path = config.folder() + file;
    if (path_exists(path)) return read_by_method(Json::read(path), method);
  }
  return {};
}

}  // namespace

void ModuleFormats::add(const std::string& target, const Json& origin, const WeightFormat& format) {
  formats_.insert(format);
  // Lists and tensors differ in where they have a vision wrapper's prefix, and dummy ones lack it.
  constexpr std::string_view kWrapper = "language_model.";
  if (const std::size_t at = target.find(kWrapper);
      at != std::string::npos && !target.starts_with("re:")) {
    add(std::string(target).erase(at, kWrapper.size()), origin, format);
  }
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
  if (const WeightFormat* named = find_named(module)) return named;
  return names_.contains("Linear") ? &names_.at("Linear") : nullptr;
}

const WeightFormat* ModuleFormats::find_named(const std::string& module) const {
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
  return nullptr;
}

bool QuantizationScheme::has_fp8() const {
  return std::ranges::any_of(targets.formats(), &WeightFormat::quantised);
}

bool QuantizationScheme::has_q4() const {
  return std::ranges::any_of(targets.formats(), &Q4Format::present, &WeightFormat::q4);
}

WeightFormat QuantizationScheme::declared_format(const std::string& module) const {
  const WeightFormat* format = targets.find(module);
  return format != nullptr && ignored.find(module) == nullptr ? *format : WeightFormat{};
}

const WeightFormat* QuantizationScheme::stored_format(const std::string& module) const {
  const std::set<WeightFormat>& all = targets.formats();
  if (std::ranges::count_if(all, &WeightFormat::quantised) == 1) {
    return &*std::ranges::find_if(all, &WeightFormat::quantised);
  }
  const WeightFormat* named = targets.find(module);
  return named != nullptr && named->quantised() ? named : nullptr;
}

std::vector<Q4Format> QuantizationScheme::stored_q4_formats(const std::string& module,
                                                            Q4Codes codes) const {
  std::vector<Q4Format> formats;
  for (const WeightFormat& format : targets.formats()) {
    if (format.q4.codes == codes) formats.push_back(format.q4);
  }
  const WeightFormat* named = formats.size() > 1 ? targets.find(module) : nullptr;
  if (named != nullptr && named->q4.codes == codes) formats.insert(formats.begin(), named->q4);
  return formats;
}

void refuse_quantization(const Json& setting) {
  setting.refuse(
      "that quantisation is not supported. Use the unquantised model, an FP8 one, or 4 bits as "
      "AWQ, GPTQ, compressed-tensors, NVFP4 or MXFP4");
}

void require_four_bits(const Json& bits) {
  if (bits.integer(1, 64) == 4) return;
  bits.refuse(text("{}-bit weights are not supported; use a 4-bit checkpoint, or an FP8 one",
                   bits.integer(1, 64)));
}

WeightFormat int4_format(const Json& group, bool zeros) {
  const int size = group.integer_or(-1, -1, 1 << 30);
  return {.q4 = {Q4Codes::kInteger, std::max(size, 0), zeros, DType::kF16}};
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
    if (!settings.present()) return read_quantiser_file(config);
    if (method.present() || settings["quant_algo"].present()) return read_modelopt(settings);
  }
  return read_by_method(settings, "");
}

}  // namespace tokenmill

#include "checkpoint/quantization.h"

#include <fnmatch.h>
#include <strings.h>

#include <algorithm>

#include "checkpoint/file.h"
#include "tokenmill/error.h"

namespace tokenmill {
namespace {

[[noreturn]] void refuse_quantization(const Json& setting) {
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

void append_items(std::vector<Json>& list, const Json& more) {
  for (const Json& item : more.items()) list.push_back(item);
}

QuantizationScheme read_modelopt(const Json& settings) {
  QuantizationScheme scheme;
  const Json algorithm = settings["quant_algo"];
  // ModelOpt writes some names in lower case.
  const auto is = [&](const char* name) {
    return strcasecmp(algorithm.string_or("").c_str(), name) == 0;
  };
  if (is("FP8")) {
    scheme.weights = scheme.activations = Scaling::kTensor;
  } else if (is("FP8_PER_CHANNEL_PER_TOKEN")) {
    scheme.weights = scheme.activations = Scaling::kRow;
  } else if (is("FP8_PB_WO") || is("FP8_BLOCK_SCALES")) {
    scheme = {.weights = Scaling::kBlock, .activations = Scaling::kGroup};
  } else if (algorithm.present()) {
    refuse_quantization(algorithm);
  }
  for (const char* key : {"kv_cache_quant_algo", "kv_cache_scheme"}) {
    if (declares_fp8_kv(settings[key])) scheme.fp8_kv = true;
  }
  for (const char* key : {"exclude_modules", "ignore"}) append_items(scheme.ignored, settings[key]);
  return scheme;
}

// transformers' own "fp8": blocks, or without a block size one scale per tensor.
QuantizationScheme read_plain_fp8(const Json& settings) {
  if (settings["fmt"].string_or("e4m3") != "e4m3") refuse_quantization(settings["fmt"]);
  // "ue8m0" only says that the scales are powers of two.
  if (const std::string scales = settings["scale_fmt"].string_or("float");
      scales != "float" && scales != "ue8m0") {
    refuse_quantization(settings["scale_fmt"]);
  }
  const Json activations = settings["activation_scheme"];
  const bool dynamic = activations.string_or("dynamic") == "dynamic";
  const bool blocks = settings["weight_block_size"].present();
  if (!dynamic && (blocks || activations.string() != "static")) refuse_quantization(activations);
  QuantizationScheme scheme{.weights = Scaling::kTensor,
                            .activations = dynamic ? Scaling::kRow : Scaling::kTensor};
  if (blocks) {
    require_fp8_blocks(settings["weight_block_size"]);
    scheme = {.weights = Scaling::kBlock, .activations = Scaling::kGroup};
  }
  for (const char* key : {"modules_to_not_convert", "ignored_layers"}) {
    append_items(scheme.ignored, settings[key]);
  }
  return scheme;
}

Scaling compressed_weight_scaling(const Json& weights) {
  require_fp8_numbers(weights);
  const std::string strategy = weights["strategy"].string_or("tensor");
  if (strategy == "tensor") return Scaling::kTensor;
  if (strategy == "channel") return Scaling::kRow;
  if (strategy != "block") refuse_quantization(weights["strategy"]);
  require_fp8_blocks(weights["block_structure"]);
  return Scaling::kBlock;
}

Scaling compressed_input_scaling(const Json& inputs, Scaling weights) {
  if (!inputs.present()) return Scaling::kNone;
  require_fp8_numbers(inputs);
  const bool dynamic = inputs["dynamic"].flag_or(false);
  const std::string strategy = inputs["strategy"].string_or("tensor");
  if (weights == Scaling::kBlock) {
    const bool groups = inputs["group_size"].integer_or(0, -1, 1 << 30) == kScaleBlock;
    if (dynamic && groups) return Scaling::kGroup;
  } else if (strategy == "tensor" || (dynamic && strategy == "token")) {
    // One dynamic scale for a whole step would let requests influence each other.
    return dynamic ? Scaling::kRow : Scaling::kTensor;
  }
  refuse_quantization(inputs["strategy"]);
}

QuantizationScheme read_compressed_tensors(const Json& settings) {
  const std::string format = settings["format"].string_or("dense");
  if (format != "float-quantized" && format != "naive-quantized" && format != "dense") {
    refuse_quantization(settings["format"]);
  }
  if (const Json sparse = settings["sparsity_config"]["format"];
      sparse.string_or("dense") != "dense") {
    refuse_quantization(sparse);
  }
  if (!settings["transform_config"].keys().empty()) {
    refuse_quantization(settings["transform_config"]);
  }
  QuantizationScheme scheme{.fp8_kv = declares_fp8_kv(settings["kv_cache_scheme"]),
                            .ignored = settings["ignore"].items()};
  const Json groups = settings["config_groups"];
  for (const std::string& name : groups.keys()) {
    const Json group = groups[name];
    if (group["output_activations"].present()) refuse_quantization(group["output_activations"]);
    const Scaling weights = compressed_weight_scaling(group["weights"]);
    const Scaling activations = compressed_input_scaling(group["input_activations"], weights);
    if (scheme.weights != Scaling::kNone &&
        (scheme.weights != weights || scheme.activations != activations)) {
      groups.refuse("groups with different schemes are not supported, so use a uniform checkpoint");
    }
    scheme.weights = weights;
    scheme.activations = activations;
    append_items(scheme.targets, group["targets"]);
  }
  return scheme;
}

// The "re:" patterns in use are wildcards in another spelling, which match in bounded time.
std::string regex_as_glob(const Json& pattern) {
  const std::string regex = pattern.string().substr(3);
  std::string glob;
  for (std::size_t i = regex.starts_with('^') ? 1 : 0; i < regex.size(); ++i) {
    const std::string_view rest = std::string_view(regex).substr(i);
    if (rest == "$") return glob;
    if (rest.starts_with(".*") || rest.starts_with("\\.")) {
      glob += regex[++i];
    } else if (std::string_view("\\()[]{}|*+?^$").find(rest[0]) == std::string_view::npos) {
      glob += rest[0] == '.' ? '?' : rest[0];
    } else {
      pattern.refuse("dummy weights take only names and .* here, so simplify or remove it");
    }
  }
  return glob + "*";
}

bool any_pattern_names(const std::vector<Json>& patterns, const std::string& module) {
  const std::string dotted = "." + module + ".";
  return std::ranges::any_of(patterns, [&](const Json& pattern) {
    const std::string name = pattern.string();
    if (name == "Linear") return true;
    if (name.starts_with("re:")) {
      return fnmatch(regex_as_glob(pattern).c_str(), module.c_str(), 0) == 0;
    }
    // The common case, and far quicker: a config can list hundreds of names.
    if (name.find_first_of("*?[\\") == std::string::npos) {
      return dotted.find("." + name + ".") != std::string::npos;
    }
    return fnmatch(("*." + name + ".*").c_str(), dotted.c_str(), 0) == 0;
  });
}

bool is_beyond_globs(const Json& pattern) {
  try {
    any_pattern_names({pattern}, "");
    return false;
  } catch (const CheckpointError&) {
    return true;
  }
}

}  // namespace

void QuantizationScheme::drop_hard_patterns() {
  if (std::ranges::any_of(targets, is_beyond_globs)) targets.clear();
  std::erase_if(ignored, is_beyond_globs);
}

bool QuantizationScheme::covers(const std::string& module) const {
  return weights != Scaling::kNone && (targets.empty() || any_pattern_names(targets, module)) &&
         !any_pattern_names(ignored, module);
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
  if (method.string_or("") == "fp8") return read_plain_fp8(settings);
  if (method.string_or("") == "compressed-tensors") return read_compressed_tensors(settings);
  refuse_quantization(method);
}

}  // namespace tokenmill

#include <strings.h>

#include "checkpoint/formats/scheme.h"

namespace tokenmill {
namespace {

// ModelOpt writes some names in lower case.
bool is_algorithm(const Json& algorithm, const char* name) {
  return strcasecmp(algorithm.string_or("").c_str(), name) == 0;
}

WeightFormat modelopt_format(const Json& settings) {
  const Json algorithm = settings["quant_algo"];
  const auto is = [&](const char* name) { return is_algorithm(algorithm, name); };
  if (is("FP8")) return {DType::kFp8, Scaling::kTensor, Scaling::kTensor};
  if (is("FP8_PER_CHANNEL_PER_TOKEN")) return kFp8Rows;
  if (is("FP8_PB_WO") || is("FP8_BLOCK_SCALES")) return kFp8Blocks;
  if (!is("NVFP4") && !is("W4A16_NVFP4")) refuse_quantization(algorithm);
  const Json group = settings["group_size"];
  if (group.integer_or(kNvFp4.group, -1, 1 << 30) != kNvFp4.group) refuse_quantization(group);
  if (settings["pre_quant_scale"].flag_or(false)) refuse_quantization(settings["pre_quant_scale"]);
  return {.q4 = kNvFp4};
}

}  // namespace

QuantizationScheme read_modelopt(const Json& settings) {
  QuantizationScheme scheme{.method = QuantMethod::kModelOpt};
  const Json algorithm = settings["quant_algo"];
  if (is_algorithm(algorithm, "MIXED_PRECISION")) {
    const Json layers = settings["quantized_layers"];
    if (!layers.present()) layers.refuse("it must give each quantised module's quant_algo");
    for (const std::string& module : layers.keys()) {
      scheme.targets.add(module, layers, modelopt_format(layers[module]));
    }
  } else if (algorithm.present()) {
    scheme.targets.add("Linear", algorithm, modelopt_format(settings));
  }
  for (const char* key : {"kv_cache_quant_algo", "kv_cache_scheme"}) {
    if (declares_fp8_kv(settings[key])) scheme.fp8_kv = true;
  }
  for (const char* key : {"exclude_modules", "ignore"}) scheme.ignored.add(settings[key]);
  return scheme;
}

}  // namespace tokenmill

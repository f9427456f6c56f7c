#include "checkpoint/formats/scheme.h"

namespace tokenmill {
namespace {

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

void require_unpacked(const Json& format) {
  const std::set<std::string> known{"dense", "float-quantized", "mixed-precision",
                                    "naive-quantized"};
  if (!known.contains(format.string_or("dense"))) refuse_quantization(format);
}

}  // namespace

QuantizationScheme read_compressed_tensors(const Json& settings) {
  require_unpacked(settings["format"]);
  const Json sparse = settings["sparsity_config"]["format"];
  if (sparse.string_or("dense") != "dense") refuse_quantization(sparse);
  const Json transforms = settings["transform_config"];
  if (!transforms.keys().empty()) refuse_quantization(transforms);
  QuantizationScheme scheme{.fp8_kv = declares_fp8_kv(settings["kv_cache_scheme"])};
  scheme.ignored.add(settings["ignore"]);
  for (const std::string& name : settings["config_groups"].keys()) {
    const Json group = settings["config_groups"][name];
    require_unpacked(group["format"]);
    if (group["output_activations"].present()) refuse_quantization(group["output_activations"]);
    const Scaling weights = compressed_weight_scaling(group["weights"]);
    const WeightFormat format{DType::kFp8, weights,
                              compressed_input_scaling(group["input_activations"], weights)};
    scheme.targets.add(group["targets"], format);
    if (group["targets"].items().empty()) scheme.targets.add("Linear", group, format);
  }
  return scheme;
}

}  // namespace tokenmill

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

// `format` says how the group's weights are packed. Activations stay in 16 bits whatever it says.
WeightFormat compressed_q4_format(const Json& weights, const Json& format) {
  require_four_bits(weights["num_bits"]);
  const Json group = weights["group_size"];
  const Json strategy = weights["strategy"];
  const bool symmetric = weights["symmetric"].flag_or(true);
  const std::string packing = format.string_or("dense");
  if (packing != "mixed-precision" && !packing.ends_with("pack-quantized"))
    refuse_quantization(format);
  if (weights["type"].string_or("int") == "int") {
    const std::string name = strategy.string_or("group");
    if (name != "group" && name != "channel") refuse_quantization(strategy);
    return int4_format(group, /*zeros=*/!symmetric);
  }
  if (!symmetric) refuse_quantization(weights["symmetric"]);
  const std::int64_t size = group.integer(-1, 1 << 30);
  if (size != kNvFp4.group && size != kMxFp4.group) refuse_quantization(group);
  return {.q4 = size == kNvFp4.group ? kNvFp4 : kMxFp4};
}

WeightFormat compressed_format(const Json& group, const Json& format) {
  const std::set<std::string> known{
      "dense",          "float-quantized",      "mixed-precision",     "naive-quantized",
      "pack-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized"};
  const std::string packing = format.string_or("dense");
  if (!known.contains(packing)) refuse_quantization(format);
  if (group["output_activations"].present()) refuse_quantization(group["output_activations"]);
  const Json weights = group["weights"];
  if (packing.ends_with("pack-quantized") || weights["num_bits"].integer_or(8, 1, 64) == 4) {
    return compressed_q4_format(weights, format);
  }
  const Scaling scaling = compressed_weight_scaling(weights);
  return {DType::kFp8, scaling, compressed_input_scaling(group["input_activations"], scaling)};
}

}  // namespace

QuantizationScheme read_compressed_tensors(const Json& settings) {
  const Json sparse = settings["sparsity_config"]["format"];
  if (sparse.string_or("dense") != "dense") refuse_quantization(sparse);
  const Json transforms = settings["transform_config"];
  if (!transforms.keys().empty()) refuse_quantization(transforms);
  QuantizationScheme scheme{.method = QuantMethod::kCompressedTensors,
                            .fp8_kv = declares_fp8_kv(settings["kv_cache_scheme"])};
  scheme.ignored.add(settings["ignore"]);
  for (const std::string& name : settings["config_groups"].keys()) {
    const Json group = settings["config_groups"][name];
    const WeightFormat format =
        compressed_format(group, (group["format"].present() ? group : settings)["format"]);
    if (group["weights"]["actorder"].dump() == R"("group")") scheme.scattered_groups = true;
    scheme.targets.add(group["targets"], format);
    if (group["targets"].items().empty()) scheme.targets.add("Linear", group, format);
  }
  return scheme;
}

}  // namespace tokenmill

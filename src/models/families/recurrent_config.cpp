#include "models/families/recurrent_config.h"

namespace tokenmill {
namespace {

int read_scan_size(const Json& value, int fallback, int most, int multiple = 1) {
  const bool stated = value.present() && !(value.is_string() && value.string() == "auto");
  const int size = stated ? static_cast<int>(value.integer(1, most)) : fallback;
  if (size == 0 || size > most || size % multiple != 0) {
    value.refuse(text("it must be a multiple of {}, up to {}", multiple, most));
  }
  return size;
}

DType read_state_dtype(const ModelConfig& config) {
  Json stated = config["mamba_ssm_cache_dtype"];
  if (!stated.present()) stated = config["mamba_ssm_dtype"];
  const std::string name = stated.string_or("float32");
  if (name == "bfloat16") return DType::kBF16;
  if (name == "float16") return DType::kF16;
  if (name != "float32") stated.refuse("it must be float32, float16 or bfloat16");
  return DType::kF32;
}

}  // namespace

RecurrentSpec read_recurrent(const ModelConfig& config, const RecurrentKeys& keys, float epsilon,
                             const ScanShape& defaults) {
  constexpr int kMaxScanHeads = 1024;
  RecurrentSpec c{
      .name = keys.module,
      .shape = {.heads = read_scan_size(keys.heads, defaults.heads, kMaxScanHeads),
                .groups = read_scan_size(keys.groups, defaults.groups, kMaxScanHeads),
                .value_dim = read_scan_size(keys.value_dim, defaults.value_dim, kMaxScanKeyDim, 8),
                .key_dim = read_scan_size(keys.key_dim, defaults.key_dim, kMaxScanKeyDim, 8),
                .delta = defaults.delta},
      .epsilon = epsilon,
      .state_dtype = read_state_dtype(config)};
  if (c.shape.heads % c.shape.groups != 0) {
    keys.groups.refuse(text("it must divide the {} heads", c.shape.heads));
  }
  if (keys.taps.integer_or(kConvolutionTaps, 1, kMaxWidth) != kConvolutionTaps) {
    keys.taps.refuse(text("only convolutions of {} tokens are supported", kConvolutionTaps));
  }
  if (const std::string name = keys.activation.string_or("silu");
      name != "silu" && name != "swish") {
    keys.activation.refuse("only the silu activation is supported, so use another model");
  }
  if (c.shape.delta || !keys.step_limits.present()) return c;
  const std::vector<Json> limits = keys.step_limits.items();
  constexpr double kLargest = std::numeric_limits<float>::max();
  if (limits.size() != 2 || limits[0].bound() > std::min(limits[1].bound(), kLargest)) {
    keys.step_limits.refuse("it must hold the least time step, then the most");
  }
  c.least_step = static_cast<float>(limits[0].bound());
  c.most_step = static_cast<float>(std::min(limits[1].bound(), kLargest));
  return c;
}

std::vector<bool> read_recurrent_layers(const ModelConfig& config, int layers, int interval) {
  const Json list = config[config["layer_types"].present() ? "layer_types" : "layers_block_type"];
  const std::vector<Json> types = list.items();
  if (list.present() && std::ssize(types) < layers) {
    list.refuse(text("it must name all {} layers", layers));
  }
  std::vector<bool> recurrent;
  for (int layer = 0; layer < layers; ++layer) {
    if (!list.present()) {
      recurrent.push_back(interval == 0 || (layer + 1) % interval != 0);
      continue;
    }
    const std::string type = types[layer].string();
    recurrent.push_back(type == "linear_attention" || type == "mamba");
    if (!recurrent.back() && type != "full_attention" && type != "attention") {
      types[layer].refuse("this family has only linear_attention and full_attention layers");
    }
  }
  return recurrent;
}

}  // namespace tokenmill

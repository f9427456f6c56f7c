#include "models/families/decoder_config.h"

#include "base/error.h"

namespace tokenmill {
namespace {

constexpr int kMaxHeads = 1024;

AttentionShape read_attention_shape(const ModelConfig& config, const DecoderDefaults& defaults,
                                    int hidden) {
  AttentionShape shape{.heads = config.size("num_attention_heads", kMaxHeads)};
  const Json kv_heads = config["num_key_value_heads"];
  const bool by_default = !kv_heads.stated() && defaults.kv_heads > 0;
  shape.kv_heads = kv_heads.integer_or(by_default ? defaults.kv_heads : shape.heads, 1, kMaxHeads);
  if (shape.heads % shape.kv_heads != 0) {
    kv_heads.refuse(text("it must divide the {} attention heads", shape.heads));
  }
  const Json head_dim = config[defaults.head_dim_key];
  shape.head_dim = head_dim.integer_or(
      defaults.head_dim > 0 ? defaults.head_dim : hidden / shape.heads, 1, kMaxWidth);
  if (shape.head_dim == 0 || shape.head_dim % 8 != 0 || shape.head_dim > kMaxHeadDim) {
    head_dim.refuse(text("heads of size {} are not supported, only multiples of 8 up to {}",
                         shape.head_dim, kMaxHeadDim));
  }
  return shape;
}

}  // namespace

int read_gemm_width(const ModelConfig& config, const char* key, int most) {
  const int width = config.size(key, most);
  if (width % 8 != 0) config[key].refuse("it must be a multiple of 8");
  return width;
}

DecoderConfig::DecoderConfig(const ModelConfig& config, const DecoderDefaults& defaults)
    : layers(defaults.layers > 0 ? defaults.layers : config.size("num_hidden_layers", kMaxLayers)),
      norm{.size = read_gemm_width(config, "hidden_size"),
           .epsilon =
               static_cast<float>(config[defaults.epsilon_key].positive_or(defaults.epsilon))},
      vocabulary{.size = config.size("vocab_size", kMaxVocabulary),
                 .norm = norm,
                 .tied = config["tie_word_embeddings"].flag_or(false)},
      attention{.hidden = norm.size,
                .shape = read_attention_shape(config, defaults, norm.size),
                .epsilon = norm.epsilon},
      mlp{.hidden = norm.size, .intermediate = read_gemm_width(config, defaults.mlp_key)},
      rope(defaults.rotary
               ? read_rope(config, attention.shape.head_dim, defaults.max_positions, defaults.rope)
               : no_rope(config, attention.shape.head_dim, defaults.max_positions)),
      windows(layers, 0) {
  const std::string activation = config["hidden_act"].string_or("silu");
  if (activation != "silu" && activation != "swish") {
    config["hidden_act"].refuse("only the silu activation is supported, so use another model");
  }
  if (!config["is_causal"].flag_or(true)) {
    config["is_causal"].refuse("only causal attention is supported, so use another model");
  }
}

void DecoderConfig::read_windows(const ModelConfig& config, bool enabled, int first_layer) {
  int window = 0;
  if (enabled) {
    const Json size = config["sliding_window"];
    window = size.integer_or(size.stated() ? 0 : 4096, 1, kMaxPositions);
  }
  for (int layer = first_layer; layer < layers; ++layer) windows[layer] = window;

  const Json list = config["layer_types"];
  if (!list.present()) return;
  const std::vector<Json> types = list.items();
  if (std::ssize(types) < layers) list.refuse(text("it must name all {} layers", layers));
  for (int layer = 0; layer < layers; ++layer) {
    const std::string type = types[layer].string();
    const bool slides = type == "sliding_attention";
    if (!slides && type != "full_attention" && type != "attention") {
      types[layer].refuse("this family has only full_attention and sliding_attention layers");
    }
    if (slides && window == 0) {
      types[layer].refuse("the config turns on no sliding window, so set one or change the type");
    }
    windows[layer] = slides ? window : 0;
  }
}

AttentionConfig DecoderConfig::attention_of(int layer) const {
  AttentionConfig result = attention;
  result.shape.visibility.window = windows[layer];
  return result;
}

}  // namespace tokenmill

#include "models/families/decoder_config.h"

#include <algorithm>
#include <map>

namespace tokenmill {
namespace {

Json read_key(const ModelConfig& config, const char* spellings) {
  return config[spelling_of(config, spellings)];
}

// `usual` is the fallback of a `text_config`.
int read_size(const ModelConfig& config, const char* spellings, int fallback, int usual, int most) {
  if (fallback == 0 && usual > 0 && config["text_config"].is_object()) fallback = usual;
  const std::string key = spelling_of(config, spellings);
  return fallback > 0 ? config[key].integer_or(fallback, 1, most) : config.size(key, most);
}

int read_width(const ModelConfig& config, const char* spellings, int fallback, int usual) {
  const int width = read_size(config, spellings, fallback, usual, kMaxWidth);
  if (width % 8 != 0) read_key(config, spellings).refuse("it must be a multiple of 8");
  return width;
}

AttentionShape read_attention_shape(const ModelConfig& config, const DecoderDefaults& defaults,
                                    int hidden) {
  AttentionShape shape{.heads = read_size(config, defaults.heads_key, defaults.heads,
                                          defaults.usual.heads, kMaxHeads)};
  const Json kv_heads = read_key(config, defaults.kv_heads_key);
  const bool by_default = !kv_heads.stated() && defaults.kv_heads > 0;
  shape.kv_heads = kv_heads.integer_or(by_default ? defaults.kv_heads : shape.heads, 1, kMaxHeads);
  if (shape.heads % shape.kv_heads != 0) {
    kv_heads.refuse(text("it must divide the {} attention heads", shape.heads));
  }
  const Json head_dim = read_key(config, defaults.head_dim_key);
  const bool usual = !head_dim.stated() && defaults.head_dim > 0;
  shape.head_dim = checked_head_dim(
      head_dim.integer_or(usual ? defaults.head_dim : hidden / shape.heads, 1, kMaxWidth),
      *defaults.head_dim_key == 0 ? read_key(config, defaults.heads_key) : head_dim);
  return shape;
}

Json read_rope_scaling(const ModelConfig& config, const DecoderDefaults& defaults) {
  Json stated = config["rope_scaling"];
  if (stated.present() || *defaults.rope_scaling == 0) return stated;
  // transformers would ignore another base.
  if (config["rope_theta"].positive_or(defaults.rope.theta) != defaults.rope.theta) {
    config["rope_theta"].refuse("this family scales RoPE by default, so give rope_scaling too");
  }
  return Json::parse(defaults.rope_scaling, "the family's rope_scaling");
}

}  // namespace

std::string spelling_of(const ModelConfig& config, std::string_view spellings) {
  std::string chosen;
  std::string key;
  for (std::size_t begin = 0; begin < spellings.size(); begin += key.size() + 1) {
    key = spellings.substr(begin, std::min(spellings.find('|', begin), spellings.size()) - begin);
    if ((config[key].present() && chosen.empty()) || config.overrides(key)) chosen = key;
  }
  return chosen.empty() ? key : chosen;
}

int read_gemm_width(const ModelConfig& config, const char* key, int most) {
  const int width = config.size(key, most);
  if (width % 8 != 0) config[key].refuse("it must be a multiple of 8");
  return width;
}

int checked_head_dim(int size, const Json& key) {
  if (size == 0 || size % 4 != 0 || size > kMaxHeadDim) {
    key.refuse(text("heads of size {} are not supported, only multiples of 4 up to {}", size,
                    kMaxHeadDim));
  }
  return size;
}

Activation read_activation(const Json& name, const char* fallback) {
  using enum Activation::Kind;
  static const std::map<std::string, Activation::Kind> known{
      {"silu", kSilu},         {"swish", kSilu},         {"gelu", kGelu},
      {"gelu_new", kGeluTanh}, {"gelu_fast", kGeluTanh}, {"gelu_pytorch_tanh", kGeluTanh},
      {"relu", kRelu},         {"relu2", kSquaredRelu}};
  const auto found = known.find(name.string_or(fallback));
  if (found == known.end())
    name.refuse("only SiLU, GELU, ReLU and squared ReLU are supported, so use another model");
  return {found->second};
}

void refuse_if_set(const Json& value, const char* advice) {
  if (value.present() && (!value.is_flag() || value.flag_or(false))) value.refuse(advice);
}

void allow_only(const ModelConfig& config,
                std::initializer_list<std::pair<const char*, std::string>> values) {
  for (const auto& [key, only] : values) {
    const Json value = config[key];
    if (value.present() && value.dump() != only)
      value.refuse(text("this family has only {}", only));
  }
}

std::vector<Json> read_layer_list(const Json& list, int layers) {
  std::vector<Json> items = list.items();
  if (!list.present()) return items;
  if (std::ssize(items) < layers) list.refuse(text("it must name all {} layers", layers));
  items.erase(items.begin() + layers, items.end());
  return items;
}

int read_layer_rule(const ModelConfig& config, const char* key, int by_default, int least,
                    const char* list_key) {
  const Json rule = config[key];
  if (!config[list_key].present()) return rule.integer_or(by_default, least, kMaxPositions);
  if (config.overrides(key)) rule.refuse(text("{} decides, so override that instead", list_key));
  return by_default;
}

DecoderConfig::DecoderConfig(const ModelConfig& config, const DecoderDefaults& defaults)
    : layers(defaults.layers > 0
                 ? defaults.layers
                 : read_size(config, defaults.layers_key, 0, defaults.usual.layers, kMaxLayers)),
      hidden(read_width(config, defaults.hidden_key, 0, defaults.usual.hidden)),
      vocab(read_size(config, "vocab_size", defaults.vocab, defaults.usual.vocab, kMaxVocabulary)),
      max_positions(
          read_size(config, defaults.positions_key, defaults.max_positions, 0, kMaxPositions)),
      tied(config["tie_word_embeddings"].flag_or(defaults.tied)),
      norm{.epsilon = static_cast<float>(
               read_key(config, defaults.epsilon_key).positive_or(defaults.epsilon))},
      attention{.shape = read_attention_shape(config, defaults, hidden)},
      mlp{.width = read_width(config, defaults.mlp_key, defaults.mlp_factor * hidden,
                              defaults.usual.mlp_width),
          .activation =
              read_activation(read_key(config, defaults.activation_key), defaults.activation)},
      windows(layers, 0),
      usual_window_(defaults.window) {
  attention.rope.frequencies.resize(attention.shape.head_dim / 2);
  if (defaults.rotary) {
    const RopeConfig read =
        read_rope(config, config["rope_theta"], read_rope_scaling(config, defaults),
                  attention.shape.head_dim, max_positions, defaults.rope);
    attention.rope = read.rope;
    max_positions = read.max_positions;
  }
}

void DecoderConfig::read_windows(const ModelConfig& config, bool enabled,
                                 const std::function<bool(int)>& slides) {
  int window = 0;
  if (enabled) {
    const Json size = config["sliding_window"];
    window = size.integer_or(size.stated() ? 0 : usual_window_, 1, kMaxPositions);
  }
  for (int layer = 0; layer < layers; ++layer) windows[layer] = slides(layer) ? window : 0;

  const std::vector<Json> types = read_layer_list(config["layer_types"], layers);
  for (int layer = 0; layer < std::ssize(types); ++layer) {
    const std::string type = types[layer].string();
    const bool sliding = type == "sliding_attention";
    if (!sliding && type != "full_attention" && type != "attention") {
      types[layer].refuse("this family has only full_attention and sliding_attention layers");
    }
    if (sliding && window == 0) {
      types[layer].refuse("the config turns on no sliding window, so set one or change the type");
    }
    windows[layer] = sliding ? window : 0;
  }
}

void DecoderConfig::read_periodic_windows(const ModelConfig& config, const char* period_key,
                                          int by_default) {
  const int period = read_layer_rule(config, period_key, by_default, 1, "layer_types");
  read_windows(config, true, [&](int layer) { return (layer + 1) % period != 0; });
}

void DecoderConfig::read_layer_ropes(const ModelConfig& config, const RopeDefaults& full,
                                     const RopeDefaults& sliding, const char* sliding_theta_key) {
  const int size = attention.shape.head_dim;
  attention.rope = read_layer_rope(config, {}, size, max_positions, full);
  sliding_rope = read_layer_rope(config, {"sliding_attention", sliding_theta_key, /*scaled=*/false},
                                 size, max_positions, sliding);
}

void DecoderConfig::read_biases(const ModelConfig& config, bool by_default) {
  read_attention_bias(config, by_default);
  mlp.bias = config["mlp_bias"].flag_or(by_default);
}

void DecoderConfig::read_attention_bias(const ModelConfig& config, bool by_default) {
  attention.qkv_bias = attention.output_bias = config["attention_bias"].flag_or(by_default);
}

void DecoderConfig::set_biases(bool present) {
  attention.qkv_bias = attention.output_bias = mlp.bias = present;
}

AttentionSpec DecoderConfig::attention_within(int window) const {
  AttentionSpec result = attention;
  result.shape.visibility.window = window;
  if (window > 0 && sliding_rope) result.rope = *sliding_rope;
  return result;
}

LayerSpec DecoderConfig::layer(OpSpec mixer, OpSpec feed_forward) const {
  const auto named = [&](const std::string& name) {
    return name.empty() ? std::nullopt : std::optional(norm.named(name));
  };
  LayerSpec branches{
      {named(norm_names.before_mixer), std::move(mixer), named(norm_names.after_mixer)},
      {named(norm_names.before_mlp), std::move(feed_forward), named(norm_names.after_mlp),
       parallel}};
  if (norms_follow_sums) {
    for (BranchSpec& branch : branches) branch.after_add.swap(branch.before);
  }
  return branches;
}

ModelSpec DecoderConfig::model(const std::function<LayerSpec(int)>& layer_at) const {
  ModelSpec spec{.hidden = hidden,
                 .max_positions = max_positions,
                 .vocabulary = {.size = vocab, .norm = norm.named("norm"), .tied = tied}};
  for (int index = 0; index < layers; ++index) spec.layers.push_back(layer_at(index));
  return spec;
}

ModelSpec DecoderConfig::model() const {
  return model([&](int index) { return layer(attention_of(index), mlp); });
}

void read_mtp(ModelSpec& spec, const ModelConfig& config, const char* key, int by_default,
              const std::function<MtpSpec()>& read) {
  try {
    const int modules = config[key].integer_or(by_default, 0, kMaxLayers);
    if (config["num_mtp_layers"].integer_or(modules, 0, kMaxLayers) > 0) spec.mtp = read();
  } catch (const CheckpointError& error) {
    spec.mtp_obstacle = error.what();
  }
}

}  // namespace tokenmill

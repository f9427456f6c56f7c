// Gemma's text models. From Gemma 2 on, each branch has a norm on both sides.

#include <algorithm>
#include <cmath>

#include "models/families/decoder_config.h"

namespace tokenmill::families {
namespace {

constexpr DecoderDefaults kGemma{.heads = 8,
                                 .kv_heads = 4,
                                 .head_dim = 256,
                                 .vocab = 256000,
                                 .max_positions = 8192,
                                 .tied = true,
                                 .activation_key = "hidden_activation",
                                 .activation = "gelu_pytorch_tanh"};

DecoderConfig gemma_config(const ModelConfig& config, const DecoderDefaults& defaults) {
  DecoderConfig c(config, defaults);
  c.norm.one_plus = true;
  c.attention.qkv_bias = c.attention.output_bias = config["attention_bias"].flag_or(false);
  return c;
}

// With a RoPE for each type of layer, which the family reads.
DecoderConfig later_gemma_config(const ModelConfig& config, int vocab, int positions,
                                 int window = 4096) {
  DecoderDefaults defaults = kGemma;
  defaults.vocab = vocab;
  defaults.max_positions = positions;
  defaults.rotary = false;
  defaults.window = window;
  return gemma_config(config, defaults);
}

float read_gemma_scale(const ModelConfig& config) {
  return static_cast<float>(1 / std::sqrt(config["query_pre_attn_scalar"].positive_or(256)));
}

// A null is no cap.
float read_softcap(const Json& cap, double fallback) {
  return static_cast<float>(cap.positive_or(cap.stated() ? 0 : fallback));
}

LayerSpec gemma_layer(const NormSpec& norm, const AttentionSpec& attention, const MlpSpec& mlp) {
  return {{norm.named("input_layernorm"), attention, norm.named("post_attention_layernorm")},
          {norm.named("pre_feedforward_layernorm"), mlp, norm.named("post_feedforward_layernorm")}};
}

ModelSpec with_gemma_vocabulary(ModelSpec spec, float logit_softcap) {
  spec.root = "model|language_model.model|model.language_model";  // beside a vision tower
  spec.vocabulary.head = "lm_head|language_model.lm_head";
  spec.vocabulary.embedding_scale = std::sqrt(static_cast<float>(spec.hidden));
  spec.vocabulary.rounds_embedding_scale = true;
  spec.vocabulary.logit_softcap = logit_softcap;
  return spec;
}

// Gemma 4's full layers have other heads. transformers now saves those by layer.
AttentionShape gemma4_heads(const ModelConfig& config, AttentionShape shape, int layer, bool full,
                            bool values_from_keys) {
  Json head_dim = config["global_head_dim"];
  Json kv_heads = config["num_global_key_value_heads"];
  if (const Json by_layer = config["per_layer_config"]; by_layer.stated()) {
    for (const char* key : {"global_head_dim", "num_global_key_value_heads"}) {
      if (config.overrides(key)) config[key].refuse("per_layer_config decides, so override that");
    }
    const std::vector<std::string> keys = by_layer.keys();
    const auto found = std::ranges::find_if(keys, [&](const std::string& key) {
      return key.substr(std::min(key.find_first_not_of('0'), key.size() - 1)) == text("{}", layer);
    });
    if (found == keys.end()) return shape;
    const Json own = by_layer[*found];
    for (const std::string& key : own.keys()) {
      if (key != "head_dim" && key != "num_key_value_heads") {
        own[key].refuse("layers can differ only in head_dim and num_key_value_heads");
      }
    }
    head_dim = own["head_dim"];
    kv_heads = own["num_key_value_heads"];
  } else if (full) {
    shape.head_dim = 512;
    if (!values_from_keys) kv_heads = config["num_key_value_heads"];
  } else {
    return shape;
  }
  shape.head_dim = checked_head_dim(head_dim.integer_or(shape.head_dim, 1, kMaxWidth), head_dim);
  shape.kv_heads = kv_heads.integer_or(shape.kv_heads, 1, kMaxHeads);
  if (shape.heads % shape.kv_heads != 0) kv_heads.refuse("it must divide the attention heads");
  return shape;
}

RopeSpec gemma4_rope(const ModelConfig& config, const DecoderConfig& c, int head_dim, bool full) {
  RopeSpec rope = read_layer_rope(
      config, {full ? "full_attention" : "sliding_attention", "rope_theta", /*scaled=*/false},
      head_dim, c.max_positions, {full ? 1e6 : 1e4});
  if (full && !config["rope_parameters"].present()) {  // proportional, with a quarter that turns
    std::fill(rope.frequencies.begin() + head_dim / 8, rope.frequencies.end(), 0.0F);
  }
  return rope;
}

// The last layers read the keys and values of the last layer of their type that has its own.
std::optional<int> gemma4_kv_source(const ModelConfig& config, const DecoderConfig& c, int layer) {
  const Json shared = config["num_kv_shared_layers"];
  const int owners = c.layers - shared.integer_or(0, 0, c.layers - 1);
  if (layer < owners) return std::nullopt;
  for (int source = owners - 1; source >= 0; --source) {
    if (c.windows[source] == c.windows[layer]) return source;
  }
  shared.refuse("it must leave a layer of each type with its own keys and values");
}

// They run beside the dense MLP, and lie directly under the layer.
MoeSpec gemma4_experts(const ModelConfig& config, const DecoderConfig& c) {
  const int experts = config.size("num_experts", kMaxExperts);
  return {.name = "",
          .router = {.experts = experts,
                     .choices = config.size("top_k_experts", std::min(experts, kMaxExpertChoices)),
                     .normalise = true,
                     .logit_scale = 1 / std::sqrt(static_cast<float>(c.hidden))},
          .experts = {.width = read_gemm_width(config, "moe_intermediate_size"),
                      .activation = c.mlp.activation,
                      .names = {.router = "router.proj"}},
          .expert_scales = true,
          .router_norm = RouterNormSpec{.epsilon = c.norm.epsilon}};
}

// The last layer is a full one, whatever the config says.
DecoderConfig gemma4_config(const ModelConfig& config, int positions, int window) {
  DecoderConfig c = later_gemma_config(config, 262144, positions, window);
  if (const Json both_ways = config["use_bidirectional_attention"];
      both_ways.string_or("vision") != "vision") {
    both_ways.refuse("only causal attention is supported, so use another model");
  }
  for (const char* key : {"rope_theta", "rope_scaling"}) {
    if (config.overrides(key)) config[key].refuse("this family reads only rope_parameters");
  }
  c.norm.one_plus = false;
  c.attention.head_norms = c.norm;
  c.attention.value_norm_epsilon = c.norm.epsilon;
  c.attention.softmax_scale = 1;
  c.read_windows(config, true, [](int layer) { return layer % 6 != 5; });
  c.windows.back() = 0;
  return c;
}

ModelSpec gemma4_model(const ModelConfig& config, const DecoderConfig& c, bool has_experts,
                       int input_width) {
  ModelSpec spec = c.model([&](int index) {
    const bool full = c.windows[index] == 0;
    AttentionSpec attention = c.attention_of(index);
    attention.values_from_keys = config["attention_k_eq_v"].flag_or(false) && full;
    attention.shape =
        gemma4_heads(config, attention.shape, index, full, attention.values_from_keys);
    attention.rope = gemma4_rope(config, c, attention.shape.head_dim, full);
    attention.kv_from = gemma4_kv_source(config, c, index);
    attention.bidirectional_images = !full && config["use_bidirectional_attention"].present();
    MlpSpec mlp = c.mlp;
    if (config["use_double_wide_mlp"].flag_or(false) && attention.kv_from) mlp.width *= 2;

    LayerSpec layer = gemma_layer(c.norm, attention, mlp);
    if (has_experts) {
      layer.back().after = c.norm.named("post_feedforward_layernorm_1");
      layer.push_back({.before = c.norm.named("pre_feedforward_layernorm_2"),
                       .op = gemma4_experts(config, c),
                       .after = c.norm.named("post_feedforward_layernorm_2"),
                       .parallel = true,
                       .after_sum = c.norm.named("post_feedforward_layernorm")});
    }
    if (input_width > 0) {
      layer.push_back({.op = LayerInputGateSpec{input_width, c.mlp.activation},
                       .after = c.norm.named("post_per_layer_input_norm")});
    }
    layer.back().residual_factor = "layer_scalar";
    return layer;
  });
  // The published layers that share keys and values store their own all the same.
  spec.unused = {"self_attn.k_proj.weight", "self_attn.v_proj.weight", "self_attn.k_norm.weight"};
  return with_gemma_vocabulary(spec, read_softcap(config["final_logit_softcapping"], 0));
}

}  // namespace

ModelSpec gemma(const ModelConfig& config) {
  DecoderDefaults defaults = kGemma;
  defaults.heads = defaults.kv_heads = 16;
  defaults.activation_key = "hidden_act";
  DecoderConfig c = gemma_config(config, defaults);
  refuse_if_set(config["use_bidirectional_attention"]);
  // The published configs say "gelu", and mean its approximation.
  if (c.mlp.activation.kind == Activation::kGelu) c.mlp.activation.kind = Activation::kGeluTanh;
  return with_gemma_vocabulary(c.model(), 0);
}

ModelSpec gemma2(const ModelConfig& config) {
  DecoderConfig c = gemma_config(config, kGemma);
  refuse_if_set(config["use_bidirectional_attention"]);
  c.attention.softmax_scale = read_gemma_scale(config);
  c.attention.softcap = read_softcap(config["attn_logit_softcapping"], 50);
  c.read_windows(config, true, [](int layer) { return layer % 2 == 0; });
  return with_gemma_vocabulary(
      c.model([&](int layer) { return gemma_layer(c.norm, c.attention_of(layer), c.mlp); }),
      read_softcap(config["final_logit_softcapping"], 30));
}

ModelSpec vaultgemma(const ModelConfig& config) {
  ModelSpec spec = gemma2(config);
  for (LayerSpec& layer : spec.layers) {
    for (BranchSpec& branch : layer) branch.after.reset();
  }
  return spec;
}

ModelSpec gemma3(const ModelConfig& config) {
  DecoderConfig c = later_gemma_config(config, 262208, 131072);
  refuse_if_set(config["attn_logit_softcapping"]);
  refuse_if_set(config["use_bidirectional_attention"]);
  c.attention.head_norms = c.norm;
  c.attention.softmax_scale = read_gemma_scale(config);
  c.attention.bidirectional_images = true;
  const int period = config["sliding_window_pattern"].integer_or(6, 1, kMaxPositions);
  if (config.overrides("sliding_window_pattern")) {
    refuse_if_set(config["layer_types"], "it decides, so override that and not the pattern");
  }
  c.read_windows(config, true, [&](int layer) { return (layer + 1) % period != 0; });

  const auto rope = [&](const LayerRopeKeys& keys, double theta) {
    return read_layer_rope(config, keys, c.attention.shape.head_dim, c.max_positions, {theta});
  };
  const RopeSpec full = rope({}, 1e6);
  const RopeSpec sliding = rope({"sliding_attention", "rope_local_base_freq", false}, 1e4);
  const ModelSpec spec = c.model([&](int layer) {
    AttentionSpec attention = c.attention_of(layer);
    attention.rope = c.windows[layer] > 0 ? sliding : full;
    return gemma_layer(c.norm, attention, c.mlp);
  });
  return with_gemma_vocabulary(spec, read_softcap(config["final_logit_softcapping"], 0));
}

ModelSpec gemma4(const ModelConfig& config) {
  const DecoderConfig c = gemma4_config(config, 131072, 512);
  const Json stated = config["hidden_size_per_layer_input"];
  const int width = stated.integer_or(stated.stated() ? 0 : 256, 0, 1 << 12);
  if (width % 8 != 0) stated.refuse("it must be a multiple of 8");
  ModelSpec spec = gemma4_model(config, c, config["enable_moe_block"].flag_or(false), width);
  if (width == 0) return spec;
  spec.layer_inputs = {
      .width = width,
      .tokens = config["vocab_size_per_layer_input"].integer_or(262144, c.vocab, kMaxVocabulary),
      .norm = c.norm.named("per_layer_projection_norm"),
      .image_token = config["pad_token_id"].integer_or(0, 0, c.vocab - 1)};
  return spec;
}

ModelSpec gemma4_unified(const ModelConfig& config) {
  return gemma4_model(config, gemma4_config(config, 262144, 1024), /*has_experts=*/false, 0);
}

}  // namespace tokenmill::families

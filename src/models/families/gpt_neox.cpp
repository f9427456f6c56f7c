// GPT-NeoX and its relatives with ALiBi: LayerNorm, an MLP with no gate, and one module for
// queries, keys and values.

#include <cmath>

#include "models/families/decoder_config.h"

namespace tokenmill::families {
namespace {

// transformers takes the usual names too.
const char* usual_or_own(const ModelConfig& config, const char* usual, const char* own) {
  return config[usual].present() ? usual : own;
}

struct NeoxKeys {
  const char* hidden = "hidden_size";
  const char* heads = "num_attention_heads";
  const char* layers = "num_hidden_layers";
  const char* epsilon = "layer_norm_epsilon";
};

struct NeoxConfig {
  NeoxConfig(const ModelConfig& config, const NeoxKeys& keys)
      : hidden(read_gemm_width(config, usual_or_own(config, "hidden_size", keys.hidden))),
        layers(config.size(usual_or_own(config, "num_hidden_layers", keys.layers), kMaxLayers)),
        norm{.epsilon = static_cast<float>(config[keys.epsilon].positive_or(1e-5)),
             .layer_norm = true,
             .bias = true},
        attention{.name = "self_attention",
                  .names = {"query_key_value", "query_key_value", "query_key_value", "dense"}},
        mlp{.width = 4 * hidden,
            .activation = {Activation::kGelu},
            .names = {"", "dense_h_to_4h", "dense_4h_to_h"}} {
    const char* key = usual_or_own(config, "num_attention_heads", keys.heads);
    const int heads = config.size(key, kMaxHeads);
    if (hidden % heads != 0) config[key].refuse(text("it must divide the hidden size, {}", hidden));
    attention.shape = {heads, heads, checked_head_dim(hidden / heads, config[key])};
    attention.qkv_groups = heads;
  }

  void read_rotation(const ModelConfig& config, const RopeDefaults& defaults) {
    const RopeConfig read = read_rope(config, config["rope_theta"], config["rope_scaling"],
                                      attention.shape.head_dim, max_positions, defaults);
    attention.rope = read.rope;
    max_positions = read.max_positions;
  }

  LayerSpec layer(const char* first_norm = "input_layernorm",
                  const char* second_norm = "post_attention_layernorm") const {
    return {{norm.named(first_norm), attention}, {norm.named(second_norm), mlp}};
  }

  // Under BLOOM's names.
  ModelSpec model(const ModelConfig& config, const LayerSpec& layer, int vocab, bool tied) const {
    return {.root = "transformer|",
            .hidden = hidden,
            .max_positions = max_positions,
            .vocabulary = {.size = config["vocab_size"].integer_or(vocab, 1, kMaxVocabulary),
                           .embedding = "word_embeddings",
                           .norm = norm.named("ln_f"),
                           .tied = config["tie_word_embeddings"].flag_or(tied)},
            .layers_name = "h",
            .layers = std::vector<LayerSpec>(layers, layer)};
  }

  int hidden;
  int layers;
  int max_positions = 0;
  NormSpec norm;
  AttentionSpec attention;
  MlpSpec mlp;
};

int read_positions(const Json& key) { return key.integer_or(2048, 1, kMaxPositions); }

// Falcon rounds its slopes to BF16, and scales them with the scores.
std::vector<float> falcon_slopes(const AttentionShape& shape) {
  std::vector<float> slopes = alibi_slopes(shape.heads);
  for (float& slope : slopes) {
    std::uint16_t code = 0;
    narrow(&slope, &code, DType::kBF16, 1);
    widen(&code, DType::kBF16, &slope, 1);
    slope /= std::sqrt(static_cast<float>(shape.head_dim));
  }
  return slopes;
}

LayerSpec falcon_layer(const ModelConfig& config, const NeoxConfig& c, bool grouped) {
  const Json parallel = config["parallel_attn"];
  const Json norms = config["num_ln_in_parallel_attn"];
  if (!parallel.flag_or(true)) {
    if (grouped) parallel.refuse("new_decoder_architecture needs it");
    return c.layer();
  }
  LayerSpec layer = c.layer("ln_attn", "ln_mlp");
  layer[1].parallel = true;
  if (norms.integer_or(grouped ? 2 : 1, 1, grouped ? 2 : 1) == 1) {
    layer[0].before = c.norm.named("input_layernorm");
    layer[1].before.reset();
  }
  return layer;
}

}  // namespace

ModelSpec gpt_neox(const ModelConfig& config) {
  NeoxConfig c(config, {.epsilon = "layer_norm_eps"});
  c.max_positions = read_positions(config["max_position_embeddings"]);
  for (const auto& [old, key] :
       {std::pair{"rotary_emb_base", "rope_theta"}, {"rotary_pct", "partial_rotary_factor"}}) {
    if (config.overrides(old)) refuse_if_set(config[key], "it decides, so override that");
  }
  c.read_rotation(config, {.theta = config["rotary_emb_base"].positive_or(10000),
                           .rotated_share = config["rotary_pct"].positive_or(0.25),
                           .partial = true});
  c.attention.name = "attention";
  c.attention.qkv_bias = c.attention.output_bias = config["attention_bias"].flag_or(true);
  c.mlp.width = read_gemm_width(config, "intermediate_size");
  c.mlp.activation = read_activation(config["hidden_act"], "gelu");
  c.mlp.bias = true;
  LayerSpec layer = c.layer();
  layer[1].parallel = config["use_parallel_residual"].flag_or(true);
  ModelSpec spec = c.model(config, layer, 50432, /*tied=*/false);
  spec.root = "gpt_neox";
  spec.layers_name = "layers";
  spec.vocabulary.embedding = "embed_in";
  spec.vocabulary.norm.name = "final_layer_norm";
  spec.vocabulary.head = "embed_out|lm_head";
  spec.unused = {"attention.bias", "attention.masked_bias", "attention.rotary_emb.inv_freq"};
  return spec;
}

ModelSpec bloom(const ModelConfig& config) {
  NeoxConfig c(config, {"n_embed", "n_head", "n_layer"});
  refuse_if_set(config["apply_residual_connection_post_layernorm"]);
  // With both, transformers drops the biases of two projections.
  if (config["pretraining_tp"].integer_or(1, 1, kMaxHeads) > 1) {
    refuse_if_set(config["slow_but_exact"], "turn it off");
  }
  c.max_positions =
      read_positions(config[usual_or_own(config, "max_position_embeddings", "seq_length")]);
  c.attention.alibi_slopes = alibi_slopes(c.attention.shape.heads);
  c.attention.qkv_bias = c.attention.output_bias = c.mlp.bias = true;
  c.mlp.activation = {Activation::kGeluTanh};
  ModelSpec spec = c.model(config, c.layer(), 250880, /*tied=*/true);
  spec.vocabulary.embedding_norm = c.norm.named("word_embeddings_layernorm");
  return spec;
}

ModelSpec falcon(const ModelConfig& config) {
  NeoxConfig c(config, {.hidden = "n_embed"});
  c.max_positions = read_positions(config["max_position_embeddings"]);
  AttentionShape& shape = c.attention.shape;
  const bool grouped = config["new_decoder_architecture"].flag_or(false);
  const bool multi_query = config["multi_query"].flag_or(true) && !grouped;
  const Json kv_heads = config["num_kv_heads"];
  shape.kv_heads = multi_query ? 1 : kv_heads.integer_or(shape.heads, 1, shape.heads);
  if (shape.heads % shape.kv_heads != 0 ||
      (!grouped && !multi_query && shape.kv_heads != shape.heads)) {
    kv_heads.refuse("it must divide the heads, and without new_decoder_architecture equal them");
  }
  c.attention.qkv_groups = shape.kv_heads;
  if (config["alibi"].flag_or(false)) {
    c.attention.alibi_slopes = falcon_slopes(shape);
  } else {
    c.read_rotation(config, {});
  }
  c.attention.qkv_bias = c.attention.output_bias = c.mlp.bias = config["bias"].flag_or(false);
  if (config["ffn_hidden_size"].present()) c.mlp.width = read_gemm_width(config, "ffn_hidden_size");
  c.mlp.activation = read_activation(config["activation"], "gelu");
  return c.model(config, falcon_layer(config, c, grouped), 65024, /*tied=*/true);
}

// transformers ignores `alibi_bias_max` and `expansion_ratio`. The authors' code reads them.
ModelSpec mpt(const ModelConfig& config) {
  NeoxConfig c(config, {"d_model", "n_heads", "n_layers"});
  const Json options = config["attn_config"];
  for (const Json& flag : {options["alibi"], config["no_bias"]}) {
    if (!flag.flag_or(true)) flag.refuse("this family is supported only with it");
  }
  for (const char* key : {"prefix_lm", "qk_ln", "qk_gn", "rope"}) refuse_if_set(options[key]);
  refuse_if_set(config["logit_scale"]);
  if (options["attn_type"].string_or("multihead_attention") != "multihead_attention") {
    options["attn_type"].refuse("only multihead_attention is supported");
  }
  if (!config["norm_type"].string_or("layernorm").ends_with("layernorm")) {
    config["norm_type"].refuse("only LayerNorm is supported");
  }
  c.max_positions = read_positions(config["max_seq_len"]);
  c.norm.bias = false;
  c.attention = {.name = "attn",
                 .shape = c.attention.shape,
                 .clip = static_cast<float>(options["clip_qkv"].positive_or(0)),
                 .softmax_scale = static_cast<float>(options["softmax_scale"].positive_or(0)),
                 .alibi_slopes = alibi_slopes(c.attention.shape.heads,
                                              options["alibi_bias_max"].positive_or(8)),
                 .names = {"Wqkv", "Wqkv", "Wqkv", "out_proj"}};
  c.mlp.name = "ffn";
  c.mlp.width = c.hidden * config["expansion_ratio"].integer_or(4, 1, 64);
  c.mlp.names = {"", "up_proj", "down_proj"};
  ModelSpec spec = c.model(config, c.layer("norm_1", "norm_2"), 50368, /*tied=*/true);
  spec.vocabulary.embedding = "wte";
  spec.vocabulary.norm.name = "norm_f";
  spec.layers_name = "blocks";
  return spec;
}

}  // namespace tokenmill::families

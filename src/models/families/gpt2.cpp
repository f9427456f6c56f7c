// GPT-2 and the families that took its names: LayerNorm, and an MLP with no gate.

#include <cmath>

#include "models/families/decoder_config.h"

namespace tokenmill::families {
namespace {

DecoderDefaults gpt_defaults(int vocab, int max_positions) {
  return {.vocab = vocab,
          .max_positions = max_positions,
          .epsilon = 1e-5,
          .tied = true,
          .head_dim_key = "",
          .epsilon_key = "layer_norm_epsilon",
          .mlp_key = "n_inner",
          .activation_key = "activation_function",
          .activation = "gelu_new",
          .rotary = false,
          .hidden_key = "hidden_size|n_embd",
          .layers_key = "num_hidden_layers|n_layer",
          .heads_key = "num_attention_heads|n_head",
          .kv_heads_key = "",
          .positions_key = "max_position_embeddings|n_positions",
          .mlp_factor = 4};
}

DecoderConfig gpt_config(const ModelConfig& config, const DecoderDefaults& defaults) {
  refuse_if_set(config["add_cross_attention"]);
  DecoderConfig c(config, defaults);
  c.use_layer_norm();
  c.set_biases(true);
  c.norm_names = {"ln_1", "ln_2"};
  c.attention.name = "attn";
  c.attention.rope = {};
  c.attention.names = {"c_attn", "c_attn", "c_attn", "c_proj"};
  c.mlp.names = {.gate = "", .up = "c_fc", .down = "c_proj"};
  return c;
}

ModelSpec with_gpt_names(ModelSpec spec, const DecoderConfig& c) {
  spec.root = "transformer|";
  spec.layers_name = "h";
  spec.vocabulary.embedding = "wte";
  spec.vocabulary.positions = c.attention.rope.frequencies.empty() ? "wpe" : "";
  spec.vocabulary.norm.name = "ln_f";
  spec.unused = {c.attention.name + ".bias"};  // the causal mask
  return spec;
}

double gpt_softmax_scale(const ModelConfig& config, const DecoderConfig& c) {
  return config["scale_attn_weights"].flag_or(true) ? 1 / std::sqrt(c.attention.shape.head_dim) : 1;
}

DecoderConfig gptj_config(const ModelConfig& config) {
  DecoderDefaults defaults = gpt_defaults(50400, 2048);
  defaults.tied = false;
  DecoderConfig c = gpt_config(config, defaults);
  const int head_dim = c.attention.shape.head_dim;
  const Json stated = config["rotary_dim"];
  const int rotated = stated.integer_or(stated.stated() ? head_dim : 64, 2, kMaxWidth);
  if (rotated % 2 != 0 || rotated > head_dim) {
    stated.refuse(text("it must be even, and at most the head size, {}", head_dim));
  }
  // transformers reads no other key of RoPE here.
  const Json none = Json::parse("{}", "")[""];
  c.attention.rope =
      read_rope(config, none, none, rotated, c.max_positions, {.interleaved = true}).rope;
  c.attention.qkv_bias = c.attention.output_bias = false;
  c.parallel = true;
  c.norm_names.before_mlp = "";
  c.mlp.names = {.gate = "", .up = "fc_in", .down = "fc_out"};
  return c;
}

ModelSpec gptj_model(const DecoderConfig& c) {
  ModelSpec spec = with_gpt_names(c.model(), c);
  spec.vocabulary.head_bias = true;
  return spec;
}

// `attention_types` lists runs, each a list of kinds and how often that repeats.
void read_local_layers(DecoderConfig& c, const ModelConfig& config) {
  const int window = config["window_size"].integer_or(256, 1, kMaxPositions);
  const Json usual =
      Json::parse(R"({"attention_types": [[["global", "local"], 12]]})", "the default");
  const Json runs =
      config["attention_types"].present() ? config["attention_types"] : usual["attention_types"];
  std::vector<int> windows;
  for (const Json& run : runs.items()) {
    const std::vector<Json> parts = run.items();
    if (parts.size() != 2) run.refuse("it must be a list of kinds and a count");
    for (auto left = parts[1].integer(0, kMaxLayers); left > 0 && std::ssize(windows) < c.layers;
         --left) {
      for (const Json& kind : parts[0].items()) {
        if (kind.string() != "local" && kind.string() != "global")
          kind.refuse("it must be global or local");
        windows.push_back(kind.string() == "local" ? window : 0);
      }
    }
  }
  if (std::ssize(windows) < c.layers) runs.refuse(text("it must name all {} layers", c.layers));
  c.windows.assign(windows.begin(), windows.begin() + c.layers);
}

}  // namespace

ModelSpec gpt2(const ModelConfig& config) {
  DecoderConfig c = gpt_config(config, gpt_defaults(50257, 1024));
  c.attention.transposed = c.mlp.transposed = true;
  const double scale = gpt_softmax_scale(config, c);
  const bool by_layer = config["scale_attn_by_inverse_layer_idx"].flag_or(false);
  const auto layer = [&](int index) {
    AttentionSpec attention = c.attention;
    attention.softmax_scale = static_cast<float>(by_layer ? scale / (index + 1) : scale);
    return c.layer(attention, c.mlp);
  };
  return with_gpt_names(c.model(layer), c);
}

ModelSpec openai_gpt(const ModelConfig& config) {
  DecoderDefaults defaults = gpt_defaults(40478, 512);
  defaults.mlp_key = "";
  defaults.activation_key = "afn";
  DecoderConfig c = gpt_config(config, defaults);
  if (c.mlp.activation.kind == Activation::kGelu) c.mlp.activation.kind = Activation::kGeluTanh;
  c.attention.transposed = c.mlp.transposed = c.norms_follow_sums = true;
  ModelSpec spec = with_gpt_names(c.model(), c);
  spec.vocabulary.embedding = "tokens_embed";
  spec.vocabulary.positions = "positions_embed";
  spec.vocabulary.has_norm = false;
  return spec;
}

ModelSpec gpt_bigcode(const ModelConfig& config) {
  DecoderConfig c = gpt_config(config, gpt_defaults(50257, 1024));
  if (config["multi_query"].flag_or(true)) c.attention.shape.kv_heads = 1;
  c.attention.qkv_groups = c.attention.shape.kv_heads;
  c.attention.softmax_scale = static_cast<float>(gpt_softmax_scale(config, c));
  return with_gpt_names(c.model(), c);
}

ModelSpec gpt_neo(const ModelConfig& config) {
  DecoderDefaults defaults = gpt_defaults(50257, 2048);
  defaults.mlp_key = "intermediate_size";
  defaults.layers_key = "num_hidden_layers|num_layers";
  defaults.heads_key = "num_attention_heads|num_heads";
  DecoderConfig c = gpt_config(config, defaults);
  read_local_layers(c, config);
  c.attention.name = "attn.attention";
  c.attention.names = {.output = "out_proj"};
  c.attention.qkv_bias = false;
  c.attention.softmax_scale = 1;
  return with_gpt_names(c.model(), c);
}

ModelSpec gptj(const ModelConfig& config) {
  DecoderConfig c = gptj_config(config);
  c.attention.names = {.output = "out_proj"};
  return gptj_model(c);
}

ModelSpec codegen(const ModelConfig& config) {
  DecoderConfig c = gptj_config(config);
  c.attention.names = {"qkv_proj", "qkv_proj", "qkv_proj", "out_proj"};
  c.attention.qkv_groups = 4;
  c.attention.values_first = true;
  return gptj_model(c);
}

}  // namespace tokenmill::families

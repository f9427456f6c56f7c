// GPT-2: learned positions, LayerNorm, and matrices that are stored transposed.

#include <cmath>

#include "models/families/decoder_config.h"

namespace tokenmill::families {

ModelSpec gpt2(const ModelConfig& config) {
  // transformers takes the usual names too.
  const auto key = [&](const char* usual, const char* own) {
    return config[usual].present() ? usual : own;
  };
  refuse_if_set(config["add_cross_attention"]);
  const int hidden = read_gemm_width(config, key("hidden_size", "n_embd"));
  const int heads = config.size(key("num_attention_heads", "n_head"), kMaxHeads);
  const int head_dim = checked_head_dim(hidden / heads, config["n_head"]);
  const NormSpec norm{.epsilon = static_cast<float>(config["layer_norm_epsilon"].positive_or(1e-5)),
                      .layer_norm = true,
                      .bias = true};
  AttentionSpec attention{.name = "attn",
                          .shape = {heads, heads, head_dim},
                          .qkv_bias = true,
                          .output_bias = true,
                          .names = {"c_attn", "c_attn", "c_attn", "c_proj"},
                          .transposed = true};
  const MlpSpec mlp{
      .width = config["n_inner"].present() ? read_gemm_width(config, "n_inner") : 4 * hidden,
      .activation = read_activation(config["activation_function"], "gelu_new"),
      .bias = true,
      .names = {.gate = "", .up = "c_fc", .down = "c_proj"},
      .transposed = true};
  ModelSpec spec{.root = "transformer|",
                 .hidden = hidden,
                 .max_positions = config[key("max_position_embeddings", "n_positions")].integer_or(
                     1024, 1, kMaxWidth),
                 .vocabulary = {.size = config["vocab_size"].integer_or(50257, 1, kMaxVocabulary),
                                .embedding = "wte",
                                .positions = "wpe",
                                .norm = norm.named("ln_f"),
                                .tied = config["tie_word_embeddings"].flag_or(true)},
                 .layers_name = "h",
                 .unused = {"attn.bias"}};  // the causal mask
  const int layers = config.size(key("num_hidden_layers", "n_layer"), kMaxLayers);
  const double scale = config["scale_attn_weights"].flag_or(true) ? 1 / std::sqrt(head_dim) : 1;
  const bool by_layer = config["scale_attn_by_inverse_layer_idx"].flag_or(false);
  for (int layer = 0; layer < layers; ++layer) {
    attention.softmax_scale = static_cast<float>(by_layer ? scale / (layer + 1) : scale);
    spec.layers.push_back({{norm.named("ln_1"), attention}, {norm.named("ln_2"), mlp}});
  }
  return spec;
}

}  // namespace tokenmill::families

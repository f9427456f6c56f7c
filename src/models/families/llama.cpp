// Llama, and the families that differ from it only in biases, head norms and windows.

#include "models/families/decoder_config.h"
#include "models/network.h"

namespace tokenmill {
namespace {

struct LlamaBlock final : Block {
  LlamaBlock(const DecoderConfig& c, const Scope& s, const Rotary& rotary, int layer)
      : attention_norm(s / "input_layernorm", c.norm),
        attention(s / "self_attn", c.attention_of(layer), rotary, layer),
        mlp_norm(s / "post_attention_layernorm", c.norm),
        mlp(s / "mlp", c.mlp) {}

  void operator()(Step& step, Residual& x) const override {
    x += attention(step, attention_norm(x));
    x += mlp(step, mlp_norm(x));
  }
  bool can_narrow() const override { return true; }

  RmsNorm attention_norm;
  Attention attention;
  RmsNorm mlp_norm;
  GatedMlp mlp;
};

Network llama_network(const DecoderConfig& c, const Scope& root) {
  const Scope s = root / "model";
  const Rotary rotary(s, c.rope);
  Network network{.vocabulary = {{s / "embed_tokens", s / "norm", root / "lm_head"}, c.vocabulary},
                  .max_positions = c.rope.max_positions};
  for (int layer = 0; layer < c.layers; ++layer) {
    const StagePart part(s, layer, c.layers);
    network.blocks.push_back(std::make_unique<LlamaBlock>(c, s / "layers" / layer, rotary, layer));
  }
  return network;
}

DecoderConfig qwen_config(const ModelConfig& config, int head_dim) {
  DecoderConfig c(config, {.kv_heads = 32, .head_dim = head_dim, .max_positions = 32768});
  c.read_windows(config, config["use_sliding_window"].flag_or(false),
                 config["max_window_layers"].integer_or(28, 0, kMaxPositions));
  return c;
}

}  // namespace

Network build_llama(const ModelConfig& config, const Scope& root) {
  DecoderConfig c(config, {.max_positions = 2048});
  c.read_windows(config, false);
  c.attention.qkv_bias = c.attention.output_bias = config["attention_bias"].flag_or(false);
  c.mlp.bias = config["mlp_bias"].flag_or(false);
  return llama_network(c, root);
}

Network build_mistral(const ModelConfig& config, const Scope& root) {
  DecoderConfig c(config, {.kv_heads = 8, .max_positions = 131072});
  c.read_windows(config, true);
  return llama_network(c, root);
}

Network build_qwen2(const ModelConfig& config, const Scope& root) {
  DecoderConfig c = qwen_config(config, 0);
  c.attention.qkv_bias = true;
  return llama_network(c, root);
}

Network build_qwen3(const ModelConfig& config, const Scope& root) {
  DecoderConfig c = qwen_config(config, 128);
  c.attention.qkv_bias = c.attention.output_bias = config["attention_bias"].flag_or(false);
  c.attention.head_norms = true;
  return llama_network(c, root);
}

}  // namespace tokenmill

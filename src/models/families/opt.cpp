// OPT and BioGPT, which come from fairseq: LayerNorm, and learned positions that start at row 2.

#include <cmath>

#include "models/families/decoder_config.h"

namespace tokenmill::families {
namespace {

// transformers gives these norms PyTorch's epsilon, whatever the config says.
DecoderConfig fairseq_config(const ModelConfig& config, DecoderDefaults defaults) {
  defaults.epsilon = 1e-5;
  defaults.epsilon_key = defaults.head_dim_key = defaults.kv_heads_key = "";
  defaults.tied = true;
  defaults.rotary = false;
  DecoderConfig c(config, defaults);
  c.use_layer_norm();
  c.set_biases(true);
  c.norm_names = {"self_attn_layer_norm", "final_layer_norm"};
  c.attention.rope = {};
  c.attention.names.output = "out_proj";
  c.mlp.name = "";
  c.mlp.names = {.gate = "", .up = "fc1", .down = "fc2"};
  return c;
}

ModelSpec fairseq_model(const DecoderConfig& c, const char* root, const char* last_norm) {
  ModelSpec spec = c.model();
  spec.root = root;
  spec.vocabulary.positions = "embed_positions";
  spec.vocabulary.position_offset = 2;
  spec.vocabulary.norm.name = last_norm;
  return spec;
}

}  // namespace

ModelSpec opt(const ModelConfig& config) {
  DecoderConfig c = fairseq_config(config, {.vocab = 50272,
                                            .max_positions = 2048,
                                            .mlp_key = "ffn_dim",
                                            .activation_key = "activation_function",
                                            .activation = "relu"});
  c.set_biases(config["enable_bias"].flag_or(true));
  c.norm.bias = config["layer_norm_elementwise_affine"].flag_or(true);
  c.norm.weightless = !c.norm.bias;
  c.norms_follow_sums = !config["do_layer_norm_before"].flag_or(true);
  ModelSpec spec = fairseq_model(c, "model.decoder|decoder", "final_layer_norm");
  spec.vocabulary.has_norm =
      !config["_remove_final_layer_norm"].flag_or(false) && !c.norms_follow_sums;
  if (config["word_embed_proj_dim"].present()) {
    spec.vocabulary.width = read_gemm_width(config, "word_embed_proj_dim");
  }
  return spec;
}

ModelSpec biogpt(const ModelConfig& config) {
  const DecoderConfig c =
      fairseq_config(config, {.vocab = 42384, .max_positions = 1024, .activation = "gelu"});
  ModelSpec spec = fairseq_model(c, "biogpt|", "layer_norm");
  spec.vocabulary.head = "output_projection";
  if (config["scale_embedding"].flag_or(true)) {
    spec.vocabulary.embedding_scale = std::sqrt(static_cast<float>(c.hidden));
  }
  return spec;
}

}  // namespace tokenmill::families

// Llama's relatives that norm each head of queries and keys, besides Qwen3.

#include "models/families/decoder_config.h"

namespace tokenmill::families {

ModelSpec apertus(const ModelConfig& config) {
  const bool learns_activation = config["hidden_act"].string_or("xielu") == "xielu";
  DecoderConfig c(config, {.max_positions = 65536,
                           .epsilon = 1e-5,
                           .rope = {.theta = 12e6},
                           .activation_key = learns_activation ? "" : "hidden_act",
                           .rope_scaling = R"({"rope_type": "llama3", "factor": 8,
                               "low_freq_factor": 1, "high_freq_factor": 4,
                               "original_max_position_embeddings": 8192})"});
  refuse_if_set(config["post_norm"]);
  c.read_attention_bias(config);
  c.attention.head_norms = c.norm;
  c.norm_names = {"attention_layernorm", "feedforward_layernorm"};
  c.mlp.names.gate = "";
  if (learns_activation) c.mlp.xielu = "act_fn";
  return c.model();
}

ModelSpec hunyuan_v1_dense(const ModelConfig& config) {
  DecoderConfig c(config, {.max_positions = 2048, .epsilon = 1e-5});
  refuse_if_set(config["use_cla"]);  // The authors' code would share keys among layers.
  c.read_attention_bias(config);
  c.attention.head_norms = c.norm;
  c.attention.norms_follow_rope = true;
  c.attention.names = {.query_norm = "query_layernorm", .key_norm = "key_layernorm"};
  return c.model();
}

ModelSpec nanochat(const ModelConfig& config) {
  DecoderConfig c(config, {.max_positions = 2048, .activation = "relu2"});
  c.norm.weightless = true;
  c.read_attention_bias(config);
  c.attention.head_norms = c.norm;
  c.attention.norms_follow_rope = true;
  if (c.attention.rope.when_long) config["rope_scaling"].refuse("this family has no LongRoPE");
  for (float& frequency : c.attention.rope.frequencies) frequency = -frequency;
  c.mlp.names = {.gate = "", .up = "fc1", .down = "fc2"};
  ModelSpec spec = c.model();
  spec.vocabulary.embedding_norm = c.norm;
  const Json cap = config["final_logit_softcapping"];
  spec.vocabulary.logit_softcap = static_cast<float>(cap.positive_or(cap.stated() ? 0 : 15));
  return spec;
}

}  // namespace tokenmill::families

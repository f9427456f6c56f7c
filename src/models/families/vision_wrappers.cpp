// The text models of checkpoints that also hold a vision tower.

#include <algorithm>

#include "models/families/moe_config.h"
#include "models/registry.h"

namespace tokenmill::families {
namespace {

// As published, and as transformers 5 names them.
ModelSpec beside_a_tower(ModelSpec spec) {
  spec.root = "model|language_model.model|model.language_model";
  spec.vocabulary.head = "lm_head|language_model.lm_head";
  return spec;
}

// For a wrapper that takes any text model.
ModelSpec wrapped_text_model(const ModelConfig& config, const char* usual_type) {
  const Json type = config["text_config"]["model_type"];
  const std::string name = type.string_or(usual_type);
  const auto families = model_families();
  const auto family = std::ranges::find(families, name, &ModelFamily::model_type);
  if (family == families.end() ||
      !std::string_view(family->architecture).ends_with("ForCausalLM")) {
    type.refuse("tokenmill does not know this text model");
  }
  return beside_a_tower(family->describe(config));
}

}  // namespace

ModelSpec aria(const ModelConfig& config) { return wrapped_text_model(config, "aria_text"); }

// transformers' wrapper forgets the text model's `logit_scale`. This keeps it, as vLLM does.
ModelSpec cohere2_vision(const ModelConfig& config) {
  return wrapped_text_model(config, "cohere2");
}

ModelSpec llava(const ModelConfig& config) { return wrapped_text_model(config, "llama"); }

ModelSpec idefics3(const ModelConfig& config) {
  ModelSpec spec = wrapped_text_model(config, "llama");
  spec.root = "model.text_model";
  return spec;
}

ModelSpec llava_onevision(const ModelConfig& config) { return wrapped_text_model(config, "qwen2"); }

ModelSpec nemotron_h_omni(const ModelConfig& config) {
  ModelSpec spec = wrapped_text_model(config, "nemotron_h");
  spec.root = "language_model.backbone|language_model.model";
  return spec;
}

ModelSpec internvl(const ModelConfig& config) {
  ModelSpec spec = wrapped_text_model(config, "qwen2");
  spec.vocabulary.tied = config["tie_word_embeddings"].flag_or(true);
  return spec;
}

ModelSpec qwen2_vl(const ModelConfig& config) {
  DecoderConfig c(config, {.kv_heads = 8,
                           .max_positions = 32768,
                           .epsilon = 1e-5,
                           .rope = {.theta = 1e6, .sections = RopeSections{{16, 24, 24}}},
                           .usual = {8192, 29568, 80, 64, 152064}});
  const int first = config["max_window_layers"].integer_or(80, 0, kMaxPositions);
  c.read_windows(config, config["use_sliding_window"].flag_or(false),
                 [&](int layer) { return layer >= first; });
  c.attention.qkv_bias = true;
  return beside_a_tower(c.model());
}

ModelSpec qwen3_vl(const ModelConfig& config) {
  DecoderConfig c(config, {.kv_heads = 32,
                           .head_dim = 128,
                           .max_positions = 128000,
                           .rope = {.theta = 5e5, .sections = RopeSections{{24, 20, 20}, true}},
                           .usual = {4096, 22016, 32, 32, 151936}});
  c.read_attention_bias(config);
  c.attention.head_norms = c.norm;
  return beside_a_tower(c.model());
}

ModelSpec qwen3_vl_moe(const ModelConfig& config) {
  allow_only(config, {{"norm_topk_prob", "true"}});
  DecoderConfig c(config, {.kv_heads = 16,
                           .max_positions = 128000,
                           .rope = {.theta = 5e5, .sections = RopeSections{{24, 20, 20}, true}},
                           .usual = {2048, 5632, 24, 16, 151936}});
  c.read_attention_bias(config);
  c.attention.head_norms = c.norm;
  MoeConfig experts(config, c, "moe_intermediate_size");
  experts.read_qwen_layers(config);
  experts.moe.router.normalise = true;
  // They are published transposed, and transformers 5 saves them as they are held.
  experts.moe.experts.gate_up_layout = experts.moe.experts.down_layout = {.by_shape = true};
  return beside_a_tower(experts.model(c));
}

ModelSpec glm4v_moe(const ModelConfig& config) {
  allow_only(config, {{"use_qk_norm", "false"}});
  DecoderConfig c(config, {.kv_heads = 8,
                           .max_positions = 65536,
                           .epsilon = 1e-5,
                           .rope = {.rotated_share = 0.5, .sections = RopeSections{{8, 12, 12}}},
                           .usual = {4096, 10944, 46, 96, 151424}});
  c.attention.qkv_bias = config["attention_bias"].flag_or(true);
  MoeConfig experts(config, c, "moe_intermediate_size");
  experts.read_deepseek_keys(config, /*dense_layers=*/1, /*shared=*/1, /*scale=*/1);
  experts.read_biased_router(config, /*groups=*/1, /*kept_groups=*/1);
  return beside_a_tower(experts.model(c));
}

}  // namespace tokenmill::families

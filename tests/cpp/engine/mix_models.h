#pragma once

// The models of the mix test. There is one for each op and each form of `Block`, not each family.

#include "base/format.h"
#include "models/model.h"
#include "support/tiny_model.h"

namespace tokenmill {

enum class MixModel : std::uint8_t { kLlama, kGpt2, kGemma3, kStableLm, kMamba2, kGdn, kMoe, kMla };

inline MixModel mix_model(int round, bool mtp) {
  if (round % 7 == 2) return MixModel::kGdn;
  if (mtp) return MixModel::kMla;  // only these two have a module
  if (round % 7 >= 4) return round % 2 == 0 ? MixModel::kMla : MixModel::kMoe;
  if (round % 7 == 0) return static_cast<MixModel>(round / 7 % 4);
  return round % 7 == 1 ? MixModel::kMamba2 : MixModel::kLlama;
}

// Members of a JSON object that make the tiny Llama that model. Unless results are exact, a
// near-tie could send a token to another expert and move its log-probabilities by any amount, so
// then it takes them all.
inline std::string mix_overrides(MixModel model, bool exact) {
  const std::string experts = text(
      R"("moe_intermediate_size": 32, "num_experts": 6, "num_experts_per_tok": {})", exact ? 3 : 6);
  switch (model) {
    case MixModel::kGpt2:
      return R"("model_type": "gpt2")";
    case MixModel::kGemma3:
      return R"("model_type": "gemma3_text", "sliding_window": 12, "sliding_window_pattern": 2)";
    case MixModel::kStableLm:
      return R"("model_type": "stablelm", "partial_rotary_factor": 0.5,
          "use_parallel_residual": true)";
    case MixModel::kMamba2:
      return R"("model_type": "nemotron_h", "hybrid_override_pattern": "M*", "mamba_num_heads": 8,
          "mamba_head_dim": 16, "n_groups": 2, "ssm_state_size": 8)";
    case MixModel::kGdn:
      return R"("model_type": "qwen3_5_text", "full_attention_interval": 2,
          "partial_rotary_factor": 0.5, "linear_num_key_heads": 2, "linear_num_value_heads": 4,
          "linear_key_head_dim": 16, "linear_value_head_dim": 16)";
    case MixModel::kMoe:
      return experts + R"(, "model_type": "qwen3_moe", "norm_topk_prob": true)";
    case MixModel::kMla:
      return experts + R"(, "model_type": "deepseek_v3", "num_key_value_heads": 6,
          "q_lora_rank": 24, "kv_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8,
          "v_head_dim": 16, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1,
          "routed_scaling_factor": 1)";
    default:
      return R"("model_type": "llama")";
  }
}

// Between them these have the other options of attention, of experts and of `Block`.
struct MixVariant {
  const char* overrides;              // as above
  const char* choices_key = nullptr;  // if it has experts
  const char* model_spec = "";
  bool only_exact = false;  // teacher forcing would change its results

  std::string all_overrides(bool exact) const {
    if (choices_key == nullptr) return overrides;
    return text(R"({}, "num_experts": 6, "{}": {})", overrides, choices_key, exact ? 3 : 6);
  }
};

constexpr MixVariant kMixVariants[] = {
    {R"("model_type": "gemma4_text", "num_hidden_layers": 5, "sliding_window": 12,
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention",
                        "sliding_attention", "full_attention"],
        "num_kv_shared_layers": 2, "global_head_dim": 32, "attention_k_eq_v": true,
        "hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": 211,
        "enable_moe_block": true, "moe_intermediate_size": 32)",
     "top_k_experts"},
    {R"("model_type": "gpt_oss", "sliding_window": 12, "swiglu_limit": 1.5)",
     "num_experts_per_tok"},
    {R"("model_type": "llama4_text", "intermediate_size_mlp": 64, "attention_chunk_size": 16,
        "no_rope_layer_interval": 2, "floor_scale": 8)",
     "num_experts_per_tok"},
    {R"("model_type": "lfm2", "full_attn_idxs": [1], "block_multiple_of": 16)"},
    {R"("model_type": "gemma2", "sliding_window": 12, "query_pre_attn_scalar": 16,
        "attn_logit_softcapping": 3)"},
    {R"("model_type": "phi3", "partial_rotary_factor": 0.5, "original_max_position_embeddings": 30,
        "rope_scaling": {"type": "longrope", "short_factor": [1, 1, 2, 2], "long_factor": [2, 3, 5, 9]})",
     nullptr, "", /*only_exact=*/true},
    {R"("model_type": "bloom")"},
    {R"("model_type": "apertus")"},
    {R"("model_type": "gptj", "rotary_dim": 12)"},
    {R"("model_type": "opt", "ffn_dim": 64, "do_layer_norm_before": false,
        "word_embed_proj_dim": 48, "tie_word_embeddings": false)"},
    {R"("model_type": "unknown")", nullptr,
     R"({"version": 1, "base": "llama", "layers": {"attention": {"qk_norm": {"over": "all_heads"},
         "norm_before": null, "norm_after": "last_norm"}}})"}};

inline std::vector<AdapterRef> mix_adapters(const std::vector<AdaptedModule>& modules) {
  std::vector<AdapterRef> adapters;
  for (const int rank : {3, 8, 20}) {
    adapters.push_back({.id = AdapterId(rank), .weights = random_adapter(modules, rank, rank)});
  }
  return adapters;
}

// On every other dense layer.
inline std::vector<AdapterRef> mix_adapters(const ModelInfo& model) {
  std::vector<AdaptedModule> modules;
  bool taken = false;
  for (const AdapterTarget& target : model.adapter_targets) {
    if (target.experts || target.tokens || target.embedding) continue;
    taken = !taken;
    if (!taken) continue;
    modules.push_back({target.module, static_cast<int>(target.outputs.front().total),
                       static_cast<int>(target.inputs.total)});
  }
  return mix_adapters(modules);
}

// More members, for 4-bit weights. GPTQ's inputs have an order, and its k_proj stays wide.
inline std::string mix_q4_overrides(int round) {
  constexpr std::array kSchemes{
      R"("quant_method": "awq", "bits": 4, "group_size": 32)", R"("quant_algo": "NVFP4")",
      R"("quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": true, "lm_head": true,
         "dynamic": {"-:.*k_proj": {}})",
      R"("quant_method": "compressed-tensors", "format": "mxfp4-pack-quantized", "config_groups":
         {"all": {"weights": {"type": "float", "num_bits": 4, "group_size": 32}}})"};
  return text(R"(, "quantization_config": {{{}}})", kSchemes[round % kSchemes.size()]);
}

// Three of different ranks, on modules that the model has.
inline std::vector<AdapterRef> mix_adapters(MixModel model) {
  using enum MixModel;
  std::vector<AdaptedModule> modules = tiny_llama_modules();
  if (model == kGpt2 || model >= kMamba2) modules.resize(2);  // the embedding and the head
  if (model == kGpt2) modules.front() = {"transformer.h.0.attn.c_attn", 3 * 96, 96};
  if (model == kMamba2) modules.front() = {"backbone.layers.0.mixer.in_proj", 296, 96};
  if (model == kGdn) modules.push_back({"model.layers.0.linear_attn.in_proj_qkv", 128, 96});
  if (model == kMla) modules.push_back({"model.layers.0.self_attn.kv_b_proj", 6 * 32, 32});
  if (model >= kMoe) modules.push_back({"model.layers.1.self_attn.o_proj", 96, 96});
  for (int expert = 0; model >= kMoe && expert < 5; ++expert) {
    const std::string module = text("model.layers.1.mlp.experts.{}.", expert);
    modules.push_back({module + (expert % 2 == 0 ? "gate_proj" : "up_proj"), 32, 96});
    modules.push_back({module + "down_proj", 96, 32});
  }
  return mix_adapters(modules);
}

}  // namespace tokenmill

#pragma once

// The models of the mix test. There is one for each op and each form of `Block`, not each family.

#include "base/format.h"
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
  std::vector<AdapterRef> adapters;
  for (const int rank : {3, 8, 20}) {
    adapters.push_back({.id = AdapterId(rank), .weights = random_adapter(modules, rank, rank)});
  }
  return adapters;
}

}  // namespace tokenmill

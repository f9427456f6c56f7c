#include "models/registry.h"

#include "base/error.h"

namespace tokenmill {

// A row names a `model_type`, its class in transformers and its function in families/.
#define TM_FAMILIES(ROW)                                                 \
  ROW("llama", "LlamaForCausalLM", llama)                                \
  ROW("mistral", "MistralForCausalLM", mistral)                          \
  ROW("ministral", "MinistralForCausalLM", mistral)                      \
  ROW("qwen2", "Qwen2ForCausalLM", qwen2)                                \
  ROW("qwen3", "Qwen3ForCausalLM", qwen3)                                \
  ROW("mixtral", "MixtralForCausalLM", mixtral)                          \
  ROW("qwen2_moe", "Qwen2MoeForCausalLM", qwen2_moe)                     \
  ROW("qwen3_moe", "Qwen3MoeForCausalLM", qwen3_moe)                     \
  ROW("glm4_moe", "Glm4MoeForCausalLM", glm4_moe)                        \
  ROW("deepseek_v2", "DeepseekV2ForCausalLM", deepseek_v2)               \
  ROW("deepseek_v3", "DeepseekV3ForCausalLM", deepseek_v3)               \
  ROW("mamba2", "Mamba2ForCausalLM", mamba2)                             \
  ROW("nemotron_h", "NemotronHForCausalLM", nemotron_h)                  \
  ROW("granitemoehybrid", "GraniteMoeHybridForCausalLM", granite_hybrid) \
  ROW("qwen3_next", "Qwen3NextForCausalLM", qwen3_next)                  \
  ROW("qwen3_5", "Qwen3_5ForConditionalGeneration", qwen3_5)             \
  ROW("qwen3_5_text", "Qwen3_5ForCausalLM", qwen3_5)                     \
  ROW("qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration", qwen3_5_moe)  \
  ROW("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM", qwen3_5_moe)          \
  ROW("gpt2", "GPT2LMHeadModel", gpt2)                                   \
  ROW("gemma3", "Gemma3ForConditionalGeneration", gemma3)                \
  ROW("gemma3_text", "Gemma3ForCausalLM", gemma3)                        \
  ROW("stablelm", "StableLmForCausalLM", stablelm)

namespace families {
#define TM_DECLARE(type, architecture, function) ModelSpec function(const ModelConfig&);
TM_FAMILIES(TM_DECLARE)  // NOLINT(readability-redundant-declaration): types may share a function
}  // namespace families

#define TM_FAMILY(type, architecture, function) {type, architecture, families::function},
constexpr ModelFamily kModelFamilies[] = {TM_FAMILIES(TM_FAMILY)};

const ModelFamily& find_family(const ModelConfig& config) {
  std::string advice = "the architectures that are supported are";
  for (const ModelFamily& family : kModelFamilies) {
    advice += text("{} {}", &family == kModelFamilies ? "" : ",", family.architecture);
  }
  const auto find = [&](const Json& name, const char* ModelFamily::*field) -> const ModelFamily& {
    for (const ModelFamily& family : kModelFamilies) {
      if (name.string_or("") == family.*field) return family;
    }
    name.refuse(advice);
  };
  const std::vector<Json> architectures = config["architectures"].items();
  const ModelFamily* family = nullptr;
  if (!architectures.empty()) family = &find(architectures[0], &ModelFamily::architecture);
  if (family == nullptr || config["model_type"].present()) {
    family = &find(config["model_type"], &ModelFamily::model_type);
  }
  if (config["draft_vocab_size"].present()) {
    config["draft_vocab_size"].refuse("this is an Eagle3 draft, so load the model it drafts for");
  }
  if (!config["is_causal"].flag_or(true)) {
    config["is_causal"].refuse("only causal attention is supported, so use another model");
  }
  return *family;
}

}  // namespace tokenmill

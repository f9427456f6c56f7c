#include "support/tiny_adapter.h"

#include <cmath>

#include "base/format.h"
#include "support/device_test.h"
#include "support/tiny_model.h"

namespace tokenmill {

std::vector<AdaptedModule> tiny_llama_modules() {
  return {{"model.embed_tokens", 96, TinyModel::kVocabSize},
          {"lm_head", TinyModel::kVocabSize, 96},
          {"model.layers.0.self_attn.q_proj", 96, 96},
          {"model.layers.0.self_attn.v_proj", 32, 96},
          {"model.layers.0.mlp.up_proj", 176, 96},
          {"model.layers.1.self_attn.k_proj", 32, 96},
          {"model.layers.1.self_attn.o_proj", 96, 96},
          {"model.layers.1.mlp.down_proj", 96, 176}};
}

std::shared_ptr<AdapterWeights> random_adapter(const std::vector<AdaptedModule>& modules, int rank,
                                               int seed) {
  auto weights = std::make_shared<AdapterWeights>();
  weights->config = text(R"({{"peft_type": "LORA", "r": {0}, "lora_alpha": {0}}})", rank);
  const auto add = [&](const std::string& name, int rows, int cols, float gain) {
    const float deviation = gain / std::sqrt(static_cast<float>(cols));
    std::vector<float> values =
        random_values(rows * cols, seed * 1000 + weights->tensors.size(), deviation);
    weights->tensors["base_model.model." + name] = {{rows, cols}, std::move(values)};
  };
  for (const auto& [name, outputs, inputs] : modules) {
    const bool embeds = name.ends_with("embed_tokens");
    add(name + (embeds ? ".lora_embedding_A" : ".lora_A.weight"), rank, inputs, embeds ? 10 : 1);
    add(name + (embeds ? ".lora_embedding_B" : ".lora_B.weight"), outputs, rank, 0.4F);
  }
  return weights;
}

}  // namespace tokenmill

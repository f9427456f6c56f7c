#include "support/tiny_model.h"

#include <cmath>
#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "base/error.h"
#include "support/device_test.h"

namespace tokenmill {

TemporaryFolder::TemporaryFolder() : path_(testing::TempDir() + "tokenmill-XXXXXX") {
  require(mkdtemp(path_.data()) != nullptr, "cannot make the folder {}", path_);
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

std::string TemporaryFolder::write(const std::string& name, const std::string& bytes) const {
  std::string file = path_ + "/" + name;
  std::filesystem::create_directories(std::filesystem::path(file).parent_path());
  std::filesystem::remove(file);  // truncating it instead would wait for the disk
  require((std::ofstream(file, std::ios::binary) << bytes).flush().good(), "cannot write {}", file);
  return file;
}

TinyModel::TinyModel(const std::string& overrides) {
  // Of two equal keys, the later counts.
  const std::size_t first_key = overrides.find('"');
  write(
      "config.json",
      text(R"({{"model_type": "llama", "num_hidden_layers": 2, "hidden_size": 96,
                  "intermediate_size": 176, "num_attention_heads": 6, "num_key_value_heads": 2,
                  "head_dim": 16, "vocab_size": {}, "max_position_embeddings": 2048,
                  "torch_dtype": "float32"{})",
           kVocabSize, first_key == std::string::npos ? "}" : ", " + overrides.substr(first_key)));
}

EngineConfig TinyModel::config(DeviceChoice device) const {
  return {.model = path(), .device = device, .load_format = LoadFormat::kDummy};
}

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

#include "support/tiny_model.h"

#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "base/error.h"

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

}  // namespace tokenmill

#pragma once

#include <string>

#include "tokenmill/config.h"

namespace tokenmill {

// A new empty folder, removed with all that it holds.
class TemporaryFolder {
 public:
  TemporaryFolder();
  TemporaryFolder(const TemporaryFolder&) = delete;
  ~TemporaryFolder();

  const std::string& path() const { return path_; }
  // Returns the file's path.
  std::string write(const std::string& name, const std::string& bytes) const;

 private:
  std::string path_;
};

// A folder with the config.json of a tiny Llama: 2 layers, hidden size 96, 6 query and 2 KV heads
// of 16, 211 tokens, 2,048 positions, FP32 (BF16 on a GPU) and no end token. With dummy weights,
// its greedy tokens depend on the context and on positions.
class TinyModel : public TemporaryFolder {
 public:
  static constexpr int kVocabSize = 211;

  // `overrides` is a JSON object whose keys replace the config's, such as
  // {"model_type": "mistral", "sliding_window": 9, "eos_token_id": 7}.
  explicit TinyModel(const std::string& overrides = "{}");

  // Loads this folder with dummy weights.
  EngineConfig config(DeviceChoice device = DeviceChoice::kCpu) const;
};

struct AdaptedModule {
  std::string name{};
  int outputs = 0;
  int inputs = 0;
};

// Of `TinyModel`: the embedding, the head, and then projections of its layers.
std::vector<AdaptedModule> tiny_llama_modules();

// Strong enough to change a tiny model's greedy tokens.
std::shared_ptr<AdapterWeights> random_adapter(const std::vector<AdaptedModule>& modules, int rank,
                                               int seed);

}  // namespace tokenmill

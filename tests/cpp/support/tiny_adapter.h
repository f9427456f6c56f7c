#pragma once

#include "tokenmill/lora.h"

namespace tokenmill {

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

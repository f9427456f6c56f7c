#pragma once

#include "models/spec.h"

namespace tokenmill {

struct MtpModule {
  MtpModule(const Scope& top, const MtpSpec& spec, int index);

  Norm token_norm;
  Norm state_norm;
  Linear projection;
  Block block;
  Norm output_norm;
};

// A spec's layers, with their weights. Building has no effect but through the scope, because it is
// done twice: see `WeightLoader`.
struct Network {
  Network(const Scope& top, const ModelSpec& spec, bool wants_mtp);

  Vocabulary vocabulary;
  std::vector<Block> blocks;
  std::optional<MtpModule> mtp;  // if it has one, and that is wanted
};

}  // namespace tokenmill

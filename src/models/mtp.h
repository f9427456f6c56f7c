#pragma once

#include "models/network.h"

namespace tokenmill {

// Where a family stores the parts of its `MtpModule`, apart from the block.
struct MtpScopes {
  Scope token_norm;
  Scope state_norm;
  Scope projection;
  Scope output_norm;
};

// Whether the config has a module. `key` counts them in this family.
bool states_mtp(const ModelConfig& config, const char* key, int by_default);

std::unique_ptr<MtpModule> load_mtp(const MtpScopes& scopes, const NormConfig& norm,
                                    std::unique_ptr<Block> block);

}  // namespace tokenmill

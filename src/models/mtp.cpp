#include "models/mtp.h"

#include "models/families/decoder_config.h"

namespace tokenmill {

bool states_mtp(const ModelConfig& config, const char* key, int by_default) {
  const int modules = config[key].integer_or(by_default, 0, kMaxLayers);
  return config["num_mtp_layers"].integer_or(modules, 0, kMaxLayers) > 0;
}

std::unique_ptr<MtpModule> load_mtp(const MtpScopes& scopes, const NormConfig& norm,
                                    std::unique_ptr<Block> block) {
  const LinearSpec projection{.parts = {{scopes.projection.path(), Slice::whole(norm.size)}},
                              .inputs = Slice::whole(2 * norm.size),
                              .keep_wide = true};
  return std::make_unique<MtpModule>(
      MtpModule{.token_norm = {scopes.token_norm, norm},
                .state_norm = {scopes.state_norm, norm},
                .projection = {projection, scopes.projection, "gemm draft input"},
                .block = std::move(block),
                .output_norm = {scopes.output_norm, norm}});
}

}  // namespace tokenmill

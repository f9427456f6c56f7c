#pragma once

#include <memory>
#include <vector>

#include "checkpoint/model_config.h"
#include "kernels/moe/route_log.h"
#include "layers/vocabulary.h"

namespace tokenmill {

// One layer of a model: whatever it adds to the residual stream.
class Block {
 public:
  virtual ~Block() = default;
  virtual void operator()(Step& step, Residual& x) const = 0;
  // Whether all that follows its attention treats rows alike, wherever they are in the batch.
  virtual bool can_narrow() const { return false; }
};

// A checkpoint's multi-token prediction module. From the model's normed output at one position and
// the token after it, it predicts the token after that.
struct MtpModule {
  RmsNorm token_norm;
  RmsNorm state_norm;
  Linear projection;  // of both norms side by side, the token's first
  std::unique_ptr<Block> block;
  RmsNorm output_norm;
};

// What a family builds from its config. Building must have no effect but through the scope, because
// it is done twice: see `WeightLoader`.
struct Network {
  Vocabulary vocabulary;
  std::vector<std::unique_ptr<Block>> blocks{};
  int max_positions = 0;
  RouteLog routes{};
  std::unique_ptr<MtpModule> mtp{};  // if it has one, and `BuildContext::wants_mtp`
};

Network build_deepseek_v2(const ModelConfig& config, const Scope& root);
Network build_deepseek_v3(const ModelConfig& config, const Scope& root);
Network build_glm4_moe(const ModelConfig& config, const Scope& root);
Network build_granite_hybrid(const ModelConfig& config, const Scope& root);
Network build_llama(const ModelConfig& config, const Scope& root);
Network build_mamba2(const ModelConfig& config, const Scope& root);
Network build_mistral(const ModelConfig& config, const Scope& root);
Network build_mixtral(const ModelConfig& config, const Scope& root);
Network build_nemotron_h(const ModelConfig& config, const Scope& root);
Network build_qwen2(const ModelConfig& config, const Scope& root);
Network build_qwen2_moe(const ModelConfig& config, const Scope& root);
Network build_qwen3(const ModelConfig& config, const Scope& root);
Network build_qwen3_moe(const ModelConfig& config, const Scope& root);
Network build_qwen3_next(const ModelConfig& config, const Scope& root);
Network build_qwen3_5(const ModelConfig& config, const Scope& root);
Network build_qwen3_5_moe(const ModelConfig& config, const Scope& root);

}  // namespace tokenmill

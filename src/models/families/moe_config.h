#pragma once

#include "models/families/decoder_config.h"

// What the families with mixtures of experts share.

namespace tokenmill {

struct MoeConfig {
  // Reads the number of experts, under any of its names, and how many of them a token takes. Every
  // layer has them, and routes by a plain softmax.
  MoeConfig(const ModelConfig& config, const DecoderConfig& decoder, const char* width_key);

  // Reads `n_group` and `topk_group`, with these defaults.
  void read_groups(const ModelConfig& config, int groups, int kept_groups);
  // Reads the keys that DeepSeek introduced, with these defaults: leading dense layers, shared
  // experts and a scale.
  void read_deepseek_keys(const ModelConfig& config, int dense_layers, int shared, double scale);
  // DeepSeek-V3's rule: sigmoids, with a bias that only steers the choice.
  void read_biased_router(const ModelConfig& config, int groups, int kept_groups);
  // Reads `decoder_sparse_step` and `mlp_only_layers`.
  void read_qwen_layers(const ModelConfig& config);
  void read_gated_shared_expert(const ModelConfig& config);

  // The layer's experts, or the dense MLP.
  OpSpec feed_forward(const DecoderConfig& c, int layer) const;
  // With GQA in every layer.
  ModelSpec model(const DecoderConfig& c) const;
  // DeepSeek-V3 stores its MTP module as one more layer after the last.
  void read_deepseek_mtp(ModelSpec& spec, const ModelConfig& config, const DecoderConfig& c) const;

  MoeSpec moe;
  std::vector<bool> has_experts;  // per layer
};

}  // namespace tokenmill

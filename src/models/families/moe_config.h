#pragma once

#include "models/families/decoder_config.h"

// What the families with mixtures of experts share.

namespace tokenmill {

// Where a config states them.
struct ExpertSizes {
  Json width;
  Json count;
  Json choices;  // of a token
};

struct MoeConfig {
  // Reads the number of experts, under any of its names, and how many of them a token takes. Every
  // layer has them, and routes by a plain softmax.
  MoeConfig(const ModelConfig& config, const DecoderConfig& decoder, const char* width_key);
  // For a family with keys of its own.
  MoeConfig(const DecoderConfig& decoder, const ExpertSizes& sizes);

  void set_dense_layers(int leading);
  // Reads `mlp_layer_types`, or without that list `first_k_dense_replace`, with this default.
  void read_layer_kinds(const ModelConfig& config, int dense_layers);
  // The key counts experts of the routed ones' width, which are stored as one.
  void read_shared_experts(const ModelConfig& config, const char* spellings, int by_default,
                           const char* name = "shared_experts");
  // Reads `shared_expert_intermediate_size`.
  void read_shared_expert(const ModelConfig& config, const char* name);
  void read_scale(const ModelConfig& config, const char* key, double by_default);
  // Reads `n_group` and `topk_group`, with these defaults.
  void read_groups(const ModelConfig& config, int groups, int kept_groups);
  // Reads the keys that DeepSeek introduced, with these defaults: leading dense layers, shared
  // experts and a scale.
  void read_deepseek_keys(const ModelConfig& config, int dense_layers, int shared, double scale);
  // DeepSeek-V3's rule: sigmoids, with a bias that only steers the choice.
  void read_biased_router(const ModelConfig& config, int groups, int kept_groups);
  void read_sigmoid_router(const ModelConfig& config, int groups, int kept_groups);  // with no bias
  // That rule without groups, and always normalised. `bias` names the tensor.
  void use_biased_sigmoids(const char* bias);
  // Reads `decoder_sparse_step` and `mlp_only_layers`.
  void read_qwen_layers(const ModelConfig& config);
  void read_gated_shared_expert(const ModelConfig& config);

  // The layer's experts, or the dense MLP.
  OpSpec feed_forward(const DecoderConfig& c, int layer) const;
  // With GQA in every layer.
  ModelSpec model(const DecoderConfig& c) const;
  // DeepSeek-V3 stores its MTP module as one more layer after the last.
  void read_deepseek_mtp(ModelSpec& spec, const ModelConfig& config, const DecoderConfig& c,
                         int by_default = 1) const;

  MoeSpec moe;
  std::vector<bool> has_experts;  // per layer
};

}  // namespace tokenmill

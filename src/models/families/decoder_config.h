#pragma once

#include <vector>

#include "checkpoint/model_config.h"
#include "layers/attention/attention.h"
#include "layers/gated_mlp.h"
#include "layers/vocabulary.h"

namespace tokenmill {

// What a family's class in transformers assumes for keys that a config leaves out.
struct DecoderDefaults {
  int kv_heads = 0;  // 0: as many as query heads
  int head_dim = 0;  // 0: the hidden size over the heads
  int max_positions = 0;
  double epsilon = 1e-6;
  RopeDefaults rope{};
  const char* head_dim_key = "head_dim";
  const char* epsilon_key = "rms_norm_eps";
  const char* mlp_key = "intermediate_size";
  int layers = 0;  // if positive, `num_hidden_layers` is not read
  bool rotary = true;
};

constexpr int kMaxWidth = 1 << 18;
constexpr int kMaxLayers = 1024;
constexpr int kMaxVocabulary = 1 << 22;

// A size that must be stated, and be a multiple of 8.
int read_gemm_width(const ModelConfig& config, const char* key, int most = kMaxWidth);

// The keys that Llama and its descendants share, checked against what the ops take.
struct DecoderConfig {
  DecoderConfig(const ModelConfig& config, const DecoderDefaults& defaults);

  // If `enabled`, gives `sliding_window` to the layers that `layer_types` marks, or without that
  // list to those from `first_layer` on.
  void read_windows(const ModelConfig& config, bool enabled, int first_layer = 0);
  AttentionConfig attention_of(int layer) const;

  int layers;
  NormConfig norm;
  VocabularyConfig vocabulary;
  AttentionConfig attention;
  MlpConfig mlp;
  RopeConfig rope;
  std::vector<int> windows;  // per layer; 0 is none
};

}  // namespace tokenmill

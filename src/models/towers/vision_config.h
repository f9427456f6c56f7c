#pragma once

#include "models/families/decoder_config.h"
#include "models/towers/spec.h"

// What the towers' families read alike, from a `vision_config`.

namespace tokenmill {

constexpr int kMaxPatchSide = 256;  // in pixels
constexpr int kMaxTowerSide = 1 << 14;
constexpr int kMaxMerge = 16;

// A multiple of 8.
int read_tower_width(const Json& value, int fallback);
// As `read_activation`, and CLIP's too.
Activation read_tower_activation(const Json& name, const char* fallback);
// With biases, and heads that share `hidden` equally.
EncoderAttentionSpec read_tower_attention(const Json& heads, int fallback, int hidden);
std::vector<float> read_grid_frequencies(const Json& vision, int head_dim, double usual_theta);

inline NormSpec tower_layer_norm(double epsilon) {
  return {.epsilon = static_cast<float>(epsilon), .layer_norm = true, .bias = true};
}

}  // namespace tokenmill

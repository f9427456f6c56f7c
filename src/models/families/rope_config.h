#pragma once

#include "checkpoint/model_config.h"
#include "layers/attention/rotary.h"

namespace tokenmill {

constexpr int kMaxPositions = 1 << 30;

// What a family's class in transformers assumes.
struct RopeDefaults {
  double theta = 10000;
  double rotated_share = 1;  // of a head. A family with 1 takes no other value.
  bool sections = false;     // it may share its pairs among an image's axes, which agree for text
};

struct RopeConfig {
  RopeSpec rope{};
  int max_positions = 0;  // those given, or more where the scaling extends them
};

// Default, linear, llama3 or YaRN, with transformers' roundings. `base` and `scaling` are the
// config's `rope_theta` and `rope_scaling`, unless it has several.
RopeConfig read_rope(const ModelConfig& config, const Json& base, const Json& scaling, int head_dim,
                     int positions, const RopeDefaults& defaults);

}  // namespace tokenmill

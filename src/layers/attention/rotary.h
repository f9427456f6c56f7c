#pragma once

#include <vector>

#include "checkpoint/model_config.h"
#include "layers/scope.h"
#include "layers/step.h"

namespace tokenmill {

constexpr int kMaxPositions = 1 << 30;

struct RopeConfig {
  std::vector<float> frequencies{};  // one per rotated pair, in radians per position
  float factor = 1;                  // multiplies cosines and sines
  int max_positions = 0;             // the config's, or more where the scaling extends it
};

// What a family's class in transformers assumes.
struct RopeDefaults {
  double theta = 10000;
  double rotated_share = 1;  // of a head. A family with 1 takes no other value.
  bool sections = false;     // it may share its pairs among an image's axes, which agree for text
};

// Default, linear, llama3 or YaRN, with transformers' roundings. `trained_positions` stands in for
// a missing max_position_embeddings.
RopeConfig read_rope(const ModelConfig& config, int head_dim, int trained_positions,
                     const RopeDefaults& defaults);

// For attention without positions: every angle is zero.
RopeConfig no_rope(const ModelConfig& config, int head_dim, int trained_positions);

// Rotary positions. Copies share their frequencies, and their angles within a step.
class Rotary {
 public:
  Rotary(const Scope& scope, const RopeConfig& config);

  int max_positions() const { return max_positions_; }
  float factor() const { return factor_; }
  Matrix angles(Step& step) const;  // as `RopeAngles` writes them

 private:
  const float* frequencies_;
  std::int64_t rotated_;
  float factor_;
  int max_positions_;
};

}  // namespace tokenmill

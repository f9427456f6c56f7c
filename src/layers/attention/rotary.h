#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "layers/scope.h"
#include "layers/step.h"

namespace tokenmill {

// LongRoPE: what all tokens of a sequence use instead, once it has more than `short_context`.
struct LongRopeSpec {
  int short_context = 0;
  std::vector<float> frequencies{};
  float factor = 1;
};

struct RopeSpec {
  // One per rotated pair of a head's first elements, in radians per position. Negative ones rotate
  // backwards, and none is attention without positions.
  std::vector<float> frequencies{};
  float factor = 1;          // multiplies cosines and sines
  bool interleaved = false;  // it pairs 2i with 2i + 1, and not the rotated part's two halves
  std::optional<LongRopeSpec> when_long{};
  std::vector<int> axes{};  // M-RoPE: for each pair, which of an image's three positions turns it

  float largest_factor() const { return when_long ? std::max(factor, when_long->factor) : factor; }
};

// RoPE. Layers with equal specs share their frequencies, and their angles within a step.
class Rotary {
 public:
  Rotary(const Scope& scope, const RopeSpec& spec);

  Matrix angles(Step& step) const;  // as `RopeAngles` writes them

 private:
  const float* frequencies_;  // with LongRoPE, the short ones and then the long
  std::int64_t rotated_;
  float factor_;
  std::optional<float> long_factor_;
  const float* axes_ = nullptr;  // they follow the frequencies
};

}  // namespace tokenmill

#pragma once

#include "models/towers/spec.h"

namespace tokenmill {

// Where the patches of a frame go in the tower's rows, and what depends on their places. After any
// class token, a window's tokens are consecutive, and so are a token's patches. Merging is then
// only another view of the rows.
struct FrameLayout {
  static constexpr int kTaps = 4;

  FrameLayout(const TowerSpec& spec, int rows, int columns);

  std::vector<std::int32_t> patches;  // for each row after the class token, the patch that it holds
  std::vector<std::int32_t> tokens;   // for each token of the result, its place among the merged
  std::vector<BatchSpan> spans;       // the whole frame, and then each window
  std::vector<std::int32_t> taps;     // [rows, kTaps] of the position table, as in `BlendRows`
  std::vector<float> tap_weights;
  // [2 * the longer side, frequencies]: the cosines at each position of an axis, then the sines.
  std::vector<float> axis_angles;
  std::vector<std::int32_t> angle_rows;  // [rows, 4] of those, in the order of `RopeAngles`
};

}  // namespace tokenmill

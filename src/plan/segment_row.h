#pragma once

#include <cstdint>

namespace tokenmill {

// What a step with segments knows of each of its rows. The defaults are those of plain text.
struct SegmentRow {
  static constexpr int kAxes = 3;  // M-RoPE's: time, height and width

  std::int32_t source = -1;    // the row of the segment table that replaces its embedding
  std::int32_t image_end = 0;  // for a row of an image, the cache index after the image's last
  std::int32_t rope[kAxes] = {-1, -1, -1};  // unless negative, these replace its RoPE position
};

}  // namespace tokenmill

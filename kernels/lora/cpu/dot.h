#pragma once

#include <cstdint>
#include <numeric>

namespace tokenmill {

// Eight running sums, which the compiler may keep in one vector. `count` is a multiple of 8.
inline float dot_by_eights(const float* left, const float* right, std::int64_t count) {
  float sums[8] = {};
  for (std::int64_t i = 0; i < count; i += 8) {
    for (int lane = 0; lane < 8; ++lane) sums[lane] += left[i + lane] * right[i + lane];
  }
  return std::accumulate(sums, sums + 8, 0.0F);
}

}  // namespace tokenmill

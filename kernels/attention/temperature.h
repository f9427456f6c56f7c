#pragma once

#include <cmath>

#include "base/portable.h"

namespace tokenmill {

// Sharpens attention as a sequence grows: a query is multiplied by
// 1 + scale * ln(1 + floor((position + offset) / period)).
struct QueryTemperature {
  float scale = 0;
  int period = 1;
  int offset = 0;

  TM_PORTABLE float at(int position) const {
    if (scale == 0) return 1;
    const int periods = (position + offset) / period;
    return 1 + scale * log1pf(static_cast<float>(periods));
  }
};

}  // namespace tokenmill

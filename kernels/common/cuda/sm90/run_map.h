#pragma once

#include "kernels/common/cuda/sm90/tma.h"

namespace tokenmill {

// A `slice_map` for a kernel that loads neighbouring slices together, so L2 fetches nothing ahead.
CUtensorMap run_map(const Matrix& matrix, int box_rows);

}  // namespace tokenmill

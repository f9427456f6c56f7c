#pragma once

#include <cuda.h>

#include "base/matrix.h"

namespace tokenmill {

constexpr int kHeadLineValues = 8;

// For the copy engine, with the 128-byte swizzle: rows of 16-bit heads as [line, row of a box,
// channel], in which a line starts every `kHeadLineValues`. So a box can start at any head of any
// row. It has zeros past the head's end, and in its first n rows if it is asked for at row -n.
// Its rows lie 128 bytes apart in shared memory, also if they have fewer than 64 columns.
CUtensorMap head_map(const Matrix& heads, int head_dim, int box_rows, int box_cols);

}  // namespace tokenmill

#pragma once

// Descriptions of memory for Hopper's copy engine. All use the 128-byte swizzle that wgmma reads.

#include <cuda.h>

#include "base/matrix.h"

namespace tokenmill {

// The width of a box, and of the swizzled tiles.
constexpr int kSliceBytes = 128;

// A matrix as rows of bytes, moved in boxes of one slice by `box_rows`. Outside the matrix, loads
// give zeros and stores are dropped.
CUtensorMap slice_map(const Matrix& matrix, int box_rows);
// The same boxes over a 16-bit matrix whose type the engine knows, so that it can add to it.
CUtensorMap typed_slice_map(const Matrix& matrix, int box_rows);
// A 16-bit matrix as [line, row of a box, column], in which lines and rows both step by one of its
// rows. So a box can start anywhere and stop after any number of rows.
CUtensorMap sliding_map(const Matrix& matrix, int box_rows);

}  // namespace tokenmill

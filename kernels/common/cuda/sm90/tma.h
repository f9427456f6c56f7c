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
// A matrix of whole slices as [slice, row, byte], in boxes of several slices of some rows.
CUtensorMap stacked_slice_map(const Matrix& matrix, int box_rows, int box_slices);
// Memory as 16-bit values [line, row of a box, column], in which a line starts every `line_bytes`.
// So a box can start at any line and stop after any number of rows.
CUtensorMap sliding_map(const void* memory, std::int64_t bytes, int line_bytes, int row_bytes,
                        int box_rows);

}  // namespace tokenmill

#pragma once

#include <cuda.h>

#include "base/matrix.h"

namespace tokenmill::linear {

// The width of a box, and of the swizzled tiles that wgmma reads.
constexpr int kSliceBytes = 128;

// Describes a matrix to Hopper's copy engine as rows of bytes, moved in boxes of one slice by
// `box_rows`. Outside the matrix, loads give zeros and stores are dropped.
CUtensorMap slice_map(const Matrix& matrix, int box_rows);
// The same boxes over a 16-bit matrix whose type the engine knows, so that it can add to it.
CUtensorMap typed_slice_map(const Matrix& matrix, int box_rows);

}  // namespace tokenmill::linear

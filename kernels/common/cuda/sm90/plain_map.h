#pragma once

#include <cuda.h>

namespace tokenmill {

struct ByteMatrices {
  int row_bytes;  // a multiple of 16
  int rows;
  int count;
};

// For the copy engine, with no swizzle: matrices that lie one after another, as [matrix, row, word
// of 8 bytes]. Outside a matrix, loads give zeros.
CUtensorMap plain_map(const void* memory, const ByteMatrices& shape, int box_bytes, int box_rows);

}  // namespace tokenmill

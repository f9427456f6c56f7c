#pragma once

#include "base/matrix.h"
#include "kernels/common/op.h"

namespace tokenmill {

// Cuts one frame's 8-bit RGB into normalised patches, as a tower's patch embedding reads them.
struct CutPatches {
  static constexpr const char* kName = "cut_patches";
  // [pictures, rows * side, columns * side, 3]. The last picture fills the rest of `depth`.
  const std::uint8_t* pixels = nullptr;
  int pictures = 1;
  int rows = 0;
  int columns = 0;
  int side = 0;
  int depth = 1;
  int square = 1;              // patches are numbered by squares of this many a side, row by row
  bool channels_last = false;  // a patch is [side, side, 3], and not [3, depth, side, side]
  float scale[3] = {1, 1, 1};  // a value is byte * scale + shift
  float shift[3] = {};
  int first = 0;  // the patch in the first row of `out`
  Matrix out{};   // [patches, cols], with zeros after a patch's values

  // The top left pixel of the patch in a row of `out`.
  TM_PORTABLE const std::uint8_t* corner_of(int row) const {
    const int block = (first + row) / (square * square);
    const int inner = (first + row) % (square * square);
    const std::int64_t y = block / (columns / square) * square + inner / square;
    const std::int64_t x = block % (columns / square) * square + inner % square;
    return pixels + (y * side * columns + x) * side * 3;
  }
  TM_PORTABLE float value_of(const std::uint8_t* corner, int col) const {
    const int area = side * side;
    if (col >= 3 * depth * area) return 0;
    const int channel = channels_last ? col % 3 : col / (depth * area);
    const int place = channels_last ? col / 3 : col % (depth * area);
    const std::int64_t picture = place / area < pictures ? place / area : pictures - 1;
    const std::int64_t line = picture * rows * side + place % area / side;
    const float byte = corner[(line * columns * side + place % side) * 3 + channel];
    return byte * scale[channel] + shift[channel];
  }
  Cost cost() const { return {1.5 * static_cast<double>(out.bytes()), 0}; }
};

void run_cpu(const CutPatches& op, ThreadPool& pool);
void run_cuda(const CutPatches& op, CudaStream& stream);

}  // namespace tokenmill

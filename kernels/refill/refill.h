#pragma once

#include "kernels/common/op.h"
#include "kernels/common/operand.h"

// The ops that turn a trainer's tensors into weights without the host.

namespace tokenmill {

// A tensor's FP8 scales as checkpoints lay them out, seen from a rectangle of the tensor.
struct ScaleGrid {
  float* values = nullptr;
  // What shares a scale. A block is as wide as the tensor, or `kScaleBlock` wide.
  std::int64_t block_rows = 1;
  std::int64_t block_cols = 1;
  std::int64_t across = 1;  // blocks
  // Where the rectangle lies. It starts at a block's edge, unless blocks are as wide as the tensor.
  std::int64_t first_row = 0;
  std::int64_t row_step = 1;
  std::int64_t first_col = 0;

  TM_PORTABLE std::int64_t index(std::int64_t row, std::int64_t col) const {
    return (first_row + row * row_step) / block_rows * across + (first_col + col) / block_cols;
  }
};

// Raises each block's entry to the largest magnitude in it. NaN counts for nothing.
struct RaiseToLargest {
  static constexpr const char* kName = "raise_to_largest";
  Matrix in{};
  ScaleGrid largest{};  // not negative
};

// out = in / its scale, rounded to FP8; or 0 under a scale of 0. It divides, as quantisers do.
struct DivideToFp8 {
  static constexpr const char* kName = "divide_to_fp8";
  Matrix in{};
  ScaleGrid scales{};
  Matrix out{};
};

// Between matrices of one type and shape. `in` may be unaligned, or in another GPU's memory.
struct CopyRows {
  static constexpr const char* kName = "copy_rows";
  Matrix in{};
  Matrix out{};
};

// out[row, col] = in[col, row * step], of one type.
struct Transpose {
  static constexpr const char* kName = "transpose";
  Matrix in{};
  int step = 1;
  Matrix out{};
};

void run_cpu(const RaiseToLargest& op, ThreadPool& pool);
void run_cuda(const RaiseToLargest& op, CudaStream& stream);
void run_cpu(const DivideToFp8& op, ThreadPool& pool);
void run_cuda(const DivideToFp8& op, CudaStream& stream);
void run_cpu(const CopyRows& op, ThreadPool& pool);
void run_cuda(const CopyRows& op, CudaStream& stream);
void run_cpu(const Transpose& op, ThreadPool& pool);
void run_cuda(const Transpose& op, CudaStream& stream);

}  // namespace tokenmill

#pragma once

// For kernels that give a row to a block. A thread holds a few chunks of 8 values, a block's width
// apart.

#include <algorithm>

#include "kernels/common/cuda/values.cuh"
#include "kernels/common/cuda/warp.cuh"

namespace tokenmill::linear {

constexpr int kChunk = 8;
constexpr int kMostRowThreads = 1024;
using Chunk = float[kChunk];

// Every thread gets the result. `slots` is shared memory that nothing else uses.
template <class Combine>
__device__ float reduce_block(float value, float (&slots)[32], const Combine& combine) {
  value = over_lanes(value, combine);
  if (threadIdx.x % 32 == 0) slots[threadIdx.x / 32] = value;
  __syncthreads();
  return over_lanes(threadIdx.x % 32 < blockDim.x / 32 ? slots[threadIdx.x % 32] : 0, combine);
}

__device__ inline float largest_magnitude(const Chunk& values, float largest) {
#pragma unroll
  for (const float value : values) largest = fmaxf(largest, fabsf(value));
  return largest;
}

// Writes one row of an operand with its scales. All threads of the block make the same calls, with
// zeros for columns past the end.
class RowWriter {
 public:
  // A static scale is constant, so this may come before the wait for the previous kernel.
  __device__ explicit RowWriter(const Operand& out)
      : out_(out), scale_(out.scaling == Scaling::kTensor ? *out.scales : 1) {}

  __device__ bool needs_row_scale() const { return out_.scaling == Scaling::kRow; }

  __device__ void set_row_scale(float thread_largest) {
    __shared__ float slots[32];
    scale_ = reduce_block(thread_largest, slots, Larger{}) / kFp8Max;
    if (threadIdx.x == 0) out_.scales[blockIdx.x] = scale_;
  }

  __device__ void write(Chunk& values, int col) {
    const bool inside = col < out_.values.cols;
    if (out_.scaling == Scaling::kGroup) {
      scale_ = lane_max<kScaleBlock / kChunk>(largest_magnitude(values, 0)) / kFp8Max;
      if (inside && col % kScaleBlock == 0)
        out_.scales[scale_index(out_, blockIdx.x, col)] = scale_;
    }
    const float inverse = inverse_scale(scale_);
#pragma unroll
    for (float& value : values) value *= inverse;
    if (inside) store_values(values, out_.values, blockIdx.x, col);
  }

 private:
  const Operand& out_;
  float scale_;  // not yet inverted, or a static one's load would hold up the row's
};

inline int threads_for_row(std::int64_t cols, int held, int most) {
  return static_cast<int>(
      std::clamp<std::int64_t>(round_up(ceil_div(cols, kChunk * held), 32), 32, most));
}

inline bool has_whole_chunks(const Matrix& matrix) {
  return has_aligned_rows(matrix) && matrix.cols * size_of(matrix.dtype) % 16 == 0;
}

inline void require_whole_chunks(const Matrix& matrix, const char* op) {
  require(has_whole_chunks(matrix),
          "{}: rows of {} values do not start and end at multiples of 16 bytes", op, matrix.cols);
}

}  // namespace tokenmill::linear

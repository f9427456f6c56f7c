#pragma once

// LayerNorm over many narrow rows, as encoders and vision towers have them. A block for each row
// would spend its time starting and meeting, so here a warp has one.

#include "kernels/common/cuda/rows.cuh"
#include "kernels/norm/norm.h"

namespace tokenmill::linear {

constexpr int kNarrowNormWarps = 4;
constexpr int kNarrowNormChunks = 5;  // that a lane holds

template <class T>
__global__ void __launch_bounds__(32 * kNarrowNormWarps, 8)
    narrow_layer_norm_kernel(const __grid_constant__ NormOp op) {
  const int hidden = static_cast<int>(op.residual.cols);
  // From the last row: the GEMM before has left those in L2, and the one after starts at the first.
  const std::int64_t row =
      op.residual.rows - 1 - (blockIdx.x * kNarrowNormWarps + threadIdx.x / 32);
  const int first = static_cast<int>(threadIdx.x % 32) * kChunk;
  const auto for_each_chunk = [&](const auto& body) {
#pragma unroll
    for (int i = 0; i < kNarrowNormChunks; ++i) {
      if (const int col = first + i * 32 * kChunk; col < hidden) body(i, col);
    }
  };
  const auto row_of = [&](const Matrix& matrix) {
    return static_cast<T*>(matrix.data) + row * matrix.stride;
  };
  release_next_kernel();
  wait_for_previous_kernel();
  if (row < 0) return;

  Packed<T, kChunk> held[kNarrowNormChunks] = {};
  for_each_chunk([&](int i, int col) { held[i] = read_packed<kChunk>(row_of(op.residual) + col); });
  Chunk values;
  float sum = 0;
  for_each_chunk([&](int i, int /*col*/) {
    unpack(held[i], values);
    for (const float value : values) sum += value;
  });
  const float mean = lane_sum(sum) / static_cast<float>(hidden);
  sum = 0;
  for_each_chunk([&](int i, int /*col*/) {
    unpack(held[i], values);
    for (const float value : values) sum += (value - mean) * (value - mean);
  });
  const float factor = rsqrtf(lane_sum(sum) / static_cast<float>(hidden) + op.epsilon);
  for_each_chunk([&](int i, int col) {
    Chunk gains;
    Chunk shifts = {};
    unpack(held[i], values);
    unpack(read_packed<kChunk>(static_cast<const T*>(op.weight.data) + col), gains);
    if (op.bias.present()) {
      unpack(read_packed<kChunk>(static_cast<const T*>(op.bias.data) + col), shifts);
    }
#pragma unroll
    for (int j = 0; j < kChunk; ++j) values[j] = (values[j] - mean) * factor * gains[j] + shifts[j];
    write_packed(pack<T>(values), row_of(op.out.values) + col);
  });
}

// Returns false, having run nothing, for any other op. Its sums have an order of their own.
inline bool try_narrow_layer_norm(const NormOp& op, CudaStream& stream) {
  const Matrix& out = op.out.values;
  if (!op.layer_norm || op.delta.present() || op.gather != nullptr || stream.deterministic() ||
      op.quantised.values.present() || out.dtype != op.residual.dtype || !has_whole_chunks(out) ||
      out.rows < 1024 || out.cols > 32 * kChunk * kNarrowNormChunks) {
    return false;
  }
  with_half_type(out.dtype, NormOp::kName, [&]<class T>(T) {
    launch(narrow_layer_norm_kernel<T>,
           {.blocks = dim3(ceil_div(out.rows, kNarrowNormWarps)),
            .threads = 32 * kNarrowNormWarps,
            .pdl = true},
           stream, op);
  });
  return true;
}

}  // namespace tokenmill::linear

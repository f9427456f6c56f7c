#pragma once

// How a block normalises one row, of which each thread holds `kHeld` chunks.

#include "kernels/common/cuda/rows.cuh"
#include "kernels/norm/norm.h"

namespace tokenmill::linear {

constexpr int kMostNormThreads = 512;

__device__ inline int held_col(int i) {
  return static_cast<int>(i * blockDim.x + threadIdx.x) * kChunk;
}

template <class T, int kHeld>
__device__ __forceinline__ void write_row(const Packed<T, kChunk> (&held)[kHeld],
                                          RowWriter& writer) {
  Chunk values;
  if (writer.needs_row_scale()) {
    float largest = 0;
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      unpack(held[i], values);
      largest = largest_magnitude(values, largest);
    }
    writer.set_row_scale(largest);
  }
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    unpack(held[i], values);
    writer.write(values, held_col(i));
  }
}

// The whole of a kernel. `load_deltas(row, deltas)` gives the thread's chunks of `op.delta`, if
// that is present, and leaves zeros past the row's end.
template <class T, int kHeld, bool kLayerNorm, class LoadDeltas>
__device__ __forceinline__ void normalise_row(const NormOp& op, const LoadDeltas& load_deltas) {
  const int hidden = static_cast<int>(op.residual.cols);
  const auto chunk_at = [&](const Matrix& matrix, std::int64_t row, int i) {
    return static_cast<T*>(matrix.data) + row * matrix.stride + held_col(i);
  };
  Packed<T, kChunk> gains[kHeld] = {};
  const auto load_gains = [&] {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (held_col(i) < hidden) gains[i] = read_packed<kChunk>(chunk_at(op.weight, 0, i));
    }
  };
  if constexpr (kHeld == 2) load_gains();  // early, where there are registers for them
  RowWriter writer(op.out);
  RowWriter second_writer(op.quantised);
  wait_for_previous_kernel();

  const std::int64_t row = op.gather != nullptr ? op.gather[blockIdx.x] : std::int64_t{blockIdx.x};
  Packed<T, kChunk> held[kHeld] = {};
  Packed<T, kChunk> deltas[kHeld] = {};
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    if (row < 0 || held_col(i) >= hidden) continue;
    held[i] = read_packed<kChunk>(chunk_at(op.residual, row, i));
  }
  if (row >= 0 && op.delta.present()) load_deltas(row, deltas);
  float sum = 0;  // of the squares, or for LayerNorm first of the values
  Chunk values;
  Chunk other;
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    if (op.delta.present()) {
      unpack(held[i], values);
      unpack(deltas[i], other);
#pragma unroll
      for (int j = 0; j < kChunk; ++j) values[j] += other[j];
      held[i] = pack<T>(values);
      if (op.gather == nullptr && held_col(i) < hidden) {
        write_packed(held[i], chunk_at(op.residual, row, i));
      }
    }
    unpack(held[i], values);
#pragma unroll
    for (const float value : values) sum += kLayerNorm ? value : value * value;
  }
  __shared__ float slots[2][32];
  sum = reduce_block(sum, slots[0], Plus{});
  const float mean = kLayerNorm ? sum / static_cast<float>(hidden) : 0;
  if constexpr (kLayerNorm) {
    sum = 0;
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      unpack(held[i], values);
#pragma unroll
      for (const float value : values)
        sum += held_col(i) < hidden ? (value - mean) * (value - mean) : 0;
    }
    sum = reduce_block(sum, slots[1], Plus{});
  }
  if constexpr (kHeld != 2) load_gains();
  const float factor = row < 0 ? 0 : rsqrtf(sum / static_cast<float>(hidden) + op.epsilon);

#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    unpack(held[i], values);
    unpack(gains[i], other);
#pragma unroll
    for (int j = 0; j < kChunk; ++j) values[j] = (values[j] - mean) * factor * other[j];
    if (kLayerNorm && op.bias.present() && row >= 0 && held_col(i) < hidden) {
      unpack(read_packed<kChunk>(chunk_at(op.bias, 0, i)), other);
#pragma unroll
      for (int j = 0; j < kChunk; ++j) values[j] += other[j];
    }
    held[i] = pack<T>(values);
  }
  write_row(held, writer);
  if (op.quantised.values.present()) write_row(held, second_writer);
}

inline void require_gpu_layout(const NormOp& op) {
  for (const Matrix& matrix : {op.residual, op.delta, op.weight, op.bias}) {
    require_whole_chunks(matrix, NormOp::kName);
  }
}

}  // namespace tokenmill::linear

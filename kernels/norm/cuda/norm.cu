#include "kernels/norm/norm.h"

#include <array>

#include "kernels/common/cuda/rows.cuh"
#include "kernels/norm/cuda/narrow_layer_norm.cuh"

namespace tokenmill {
namespace linear {
namespace {

constexpr int kMostNormThreads = 512;

template <class T, int kHeld, bool kLayerNorm>
__global__ void __launch_bounds__(kMostNormThreads, kHeld == 2 ? 2 : 1)
    norm_kernel(const __grid_constant__ NormOp op) {
  const int hidden = static_cast<int>(op.residual.cols);
  const auto col_of = [](int i) { return static_cast<int>(i * blockDim.x + threadIdx.x) * kChunk; };
  const auto chunk_at = [&](const Matrix& matrix, std::int64_t row, int i) {
    return static_cast<T*>(matrix.data) + row * matrix.stride + col_of(i);
  };
  release_next_kernel();
  Packed<T, kChunk> gains[kHeld] = {};
  const auto load_gains = [&] {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (col_of(i) < hidden) gains[i] = read_packed<kChunk>(chunk_at(op.weight, 0, i));
    }
  };
  if constexpr (kHeld == 2) load_gains();  // early, where there are registers for them
  RowWriter writer(op.out);
  wait_for_previous_kernel();

  const std::int64_t row = op.gather != nullptr ? op.gather[blockIdx.x] : std::int64_t{blockIdx.x};
  Packed<T, kChunk> held[kHeld] = {};
  Packed<T, kChunk> deltas[kHeld] = {};
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    if (row < 0 || col_of(i) >= hidden) continue;
    held[i] = read_packed<kChunk>(chunk_at(op.residual, row, i));
    if (op.delta.present()) deltas[i] = read_packed<kChunk>(chunk_at(op.delta, row, i));
  }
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
      if (op.gather == nullptr && col_of(i) < hidden) {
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
        sum += col_of(i) < hidden ? (value - mean) * (value - mean) : 0;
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
    if (kLayerNorm && op.bias.present() && row >= 0 && col_of(i) < hidden) {
      unpack(read_packed<kChunk>(chunk_at(op.bias, 0, i)), other);
#pragma unroll
      for (int j = 0; j < kChunk; ++j) values[j] += other[j];
    }
    held[i] = pack<T>(values);
  }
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
    writer.write(values, col_of(i));
  }
}

}  // namespace
}  // namespace linear

void run_cuda(const NormOp& op, CudaStream& stream) {
  using namespace linear;
  validate(op);
  for (const Matrix& matrix : {op.residual, op.delta, op.weight, op.bias}) {
    require_whole_chunks(matrix, NormOp::kName);
  }
  if (try_narrow_layer_norm(op, stream)) return;
  const std::int64_t hidden = op.residual.cols;
  constexpr int kWidest = 6 * kChunk * kMostNormThreads;
  require(hidden <= kWidest, "norm: the GPU takes up to {} columns, not {}", kWidest, hidden);
  const int held = hidden <= kWidest / 3 ? 2 : 6;
  with_half_type(op.residual.dtype, NormOp::kName, [&]<class T>(T) {
    const std::array kernels{norm_kernel<T, 2, false>, norm_kernel<T, 6, false>,
                             norm_kernel<T, 2, true>, norm_kernel<T, 6, true>};
    launch(kernels[(op.layer_norm ? 2 : 0) + (held == 2 ? 0 : 1)],
           {.blocks = dim3(op.out.values.rows),
            .threads = threads_for_row(hidden, held, kMostNormThreads),
            .pdl = true},
           stream, op);
  });
}

}  // namespace tokenmill

#include "kernels/norm/rms_norm.h"

#include "kernels/common/cuda/rows.cuh"

namespace tokenmill {
namespace linear {
namespace {

constexpr int kMostNormThreads = 512;

template <class T, int kHeld>
__global__ void __launch_bounds__(kMostNormThreads, kHeld == 2 ? 2 : 1)
    rms_norm_kernel(const __grid_constant__ RmsNormOp op) {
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
  float squares = 0;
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
    for (const float value : values) squares += value * value;
  }
  __shared__ float slots[32];
  squares = reduce_block(squares, slots, Plus{});
  if constexpr (kHeld != 2) load_gains();
  const float factor = row < 0 ? 0 : rsqrtf(squares / static_cast<float>(hidden) + op.epsilon);

#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    unpack(held[i], values);
    unpack(gains[i], other);
#pragma unroll
    for (int j = 0; j < kChunk; ++j) values[j] = values[j] * factor * other[j];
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

void run_cuda(const RmsNormOp& op, CudaStream& stream) {
  using namespace linear;
  validate(op);
  for (const Matrix& matrix : {op.residual, op.delta, op.weight}) {
    require_whole_chunks(matrix, RmsNormOp::kName);
  }
  const std::int64_t hidden = op.residual.cols;
  constexpr int kWidest = 6 * kChunk * kMostNormThreads;
  require(hidden <= kWidest, "rms_norm: the GPU takes up to {} columns, not {}", kWidest, hidden);
  const int held = hidden <= kWidest / 3 ? 2 : 6;
  with_half_type(op.residual.dtype, RmsNormOp::kName, [&]<class T>(T) {
    launch(held == 2 ? rms_norm_kernel<T, 2> : rms_norm_kernel<T, 6>,
           {.blocks = dim3(op.out.values.rows),
            .threads = threads_for_row(hidden, held, kMostNormThreads),
            .pdl = true},
           stream, op);
  });
}

}  // namespace tokenmill

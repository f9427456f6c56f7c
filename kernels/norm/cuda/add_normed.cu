// A block has a row. Every load is issued before the first sum, since with few rows the kernel's
// time is that of its chain of latencies.

#include "kernels/common/cuda/rows.cuh"
#include "kernels/norm/norm.h"

namespace tokenmill {
namespace linear {
namespace {

constexpr int kMostAddThreads = 512;

// A thread's chunks of a row, with zeros past its end.
template <class T, int kHeld>
struct HeldRow {
  Packed<T, kChunk> chunks[kHeld] = {};

  __device__ static int col_of(int i) {
    return static_cast<int>(i * blockDim.x + threadIdx.x) * kChunk;
  }
  __device__ static T* place(const Matrix& matrix, std::int64_t row, int i) {
    return static_cast<T*>(matrix.data) + row * matrix.stride + col_of(i);
  }

  __device__ HeldRow(const Matrix& matrix, std::int64_t row) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (matrix.present() && col_of(i) < matrix.cols) {
        chunks[i] = read_packed<kChunk>(place(matrix, row, i));
      }
    }
  }

  // Each value becomes `formula(itself, the other's)`, rounded.
  template <class Formula>
  __device__ void combine(const HeldRow& other, const Formula& formula) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      Chunk values;
      Chunk others;
      unpack(chunks[i], values);
      unpack(other.chunks[i], others);
#pragma unroll
      for (int j = 0; j < kChunk; ++j) values[j] = formula(values[j], others[j]);
      chunks[i] = pack<T>(values);
    }
  }

  __device__ void normalise(const RmsNorm& norm, const HeldRow& gains, float (&slots)[32]) {
    if (!norm.weight.present()) return;
    float squares = 0;
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      Chunk values;
      unpack(chunks[i], values);
#pragma unroll
      for (const float value : values) squares += value * value;
    }
    squares = reduce_block(squares, slots, Plus{});
    const float factor = rsqrtf(squares / static_cast<float>(norm.weight.cols) + norm.epsilon);
    combine(gains, [&](float value, float gain) { return value * factor * gain; });
  }
};

template <class T, int kHeld>
__global__ void __launch_bounds__(kMostAddThreads)
    add_normed_kernel(const __grid_constant__ AddNormed op) {
  using Row = HeldRow<T, kHeld>;
  release_next_kernel();
  const Row gains[3] = {{op.norms[0].weight, 0}, {op.norms[1].weight, 0}, {op.of_sum.weight, 0}};
  const float factor = op.factor != nullptr ? *op.factor : 1;
  wait_for_previous_kernel();

  Row sum(op.parts[0], blockIdx.x);
  Row second(op.parts[1], blockIdx.x);
  const Row residual(op.residual, blockIdx.x);
  __shared__ float slots[3][32];
  sum.normalise(op.norms[0], gains[0], slots[0]);
  if (op.parts[1].present()) {
    second.normalise(op.norms[1], gains[1], slots[1]);
    sum.combine(second, Plus{});
  }
  sum.normalise(op.of_sum, gains[2], slots[2]);
  sum.combine(residual, Plus{});
  if (op.factor != nullptr) sum.combine(sum, [&](float value, float) { return value * factor; });
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    if (Row::col_of(i) < op.residual.cols) {
      write_packed(sum.chunks[i], Row::place(op.residual, blockIdx.x, i));
    }
  }
}

}  // namespace
}  // namespace linear

void run_cuda(const AddNormed& op, CudaStream& stream) {
  using namespace linear;
  validate(op);
  for (const Matrix& matrix : {op.residual, op.parts[0], op.parts[1], op.norms[0].weight,
                               op.norms[1].weight, op.of_sum.weight}) {
    require_whole_chunks(matrix, AddNormed::kName);
  }
  const std::int64_t hidden = op.residual.cols;
  constexpr int kWidest = 4 * kChunk * kMostAddThreads;
  require(hidden <= kWidest, "add_normed: the GPU takes up to {} columns, not {}", kWidest, hidden);
  const int held = hidden <= kWidest / 2 ? 2 : 4;
  with_half_type(op.residual.dtype, AddNormed::kName, [&]<class T>(T) {
    launch(held == 2 ? add_normed_kernel<T, 2> : add_normed_kernel<T, 4>,
           {.blocks = dim3(op.residual.rows),
            .threads = threads_for_row(hidden, held, kMostAddThreads),
            .pdl = true},
           stream, op);
  });
}

}  // namespace tokenmill

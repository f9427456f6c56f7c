// A block takes 64 rows by 64 outputs of one head, 64 inputs at a time; a warp has 16 of the rows.

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/ptx.cuh"
#include "kernels/latent.h"

namespace tokenmill {
namespace latent {
namespace {

constexpr int kSide = 64;
constexpr int kHeadThreads = 128;
constexpr int kHeadStages = 4;
constexpr int kSquareStride = 2 * kSide + 16;  // bytes; the padding spreads rows over the banks
constexpr int kSquareBytes = kSide * kSquareStride;

// Starts to copy the square at (row, col), with zeros outside the matrix.
__device__ void copy_square(std::uint32_t to, const Matrix& matrix, int row, int col) {
  const int chunk = threadIdx.x % 8;
#pragma unroll
  for (int i = 0; i < kSide; i += kHeadThreads / 8) {
    const int line = i + threadIdx.x / 8;
    const bool inside = row + line < matrix.rows && col + 8 * chunk < matrix.cols;
    const std::int64_t index = inside ? (row + line) * matrix.stride + col + 8 * chunk : 0;
    ptx::copy_16(to + line * kSquareStride + 16 * chunk,
                 static_cast<const std::uint16_t*>(matrix.data) + index, inside);
  }
}

template <class T, bool kTransposed>
__global__ void __launch_bounds__(kHeadThreads)
    head_gemm_kernel(const __grid_constant__ HeadGemm op) {
  extern __shared__ __align__(16) std::byte head_shared[];
  release_next_kernel();
  wait_for_previous_kernel();
  const Matrix x = op.x[blockIdx.z];
  const Matrix weight = op.weight[blockIdx.z];
  const int first_row = blockIdx.x * kSide;
  const int first_col = blockIdx.y * kSide;
  const int steps = ceil_div(static_cast<int>(x.cols), kSide);
  const auto stage_of = [&](int step) -> std::uint32_t {
    return ptx::shared_address(head_shared) + step % kHeadStages * 2 * kSquareBytes;
  };
  const auto load = [&](int step) {
    if (step < steps) {
      const int input = step * kSide;
      copy_square(stage_of(step), x, first_row, input);
      copy_square(stage_of(step) + kSquareBytes, weight, kTransposed ? input : first_col,
                  kTransposed ? first_col : input);
    }
    ptx::commit_copies();
  };
#pragma unroll 1
  for (int step = 0; step < kHeadStages - 1; ++step) load(step);

  const int lane = threadIdx.x % 32;
  const int warp_row = threadIdx.x / 32 * 16;
  float sums[kSide / 8][4] = {};
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    ptx::wait_for_copies<kHeadStages - 2>();
    __syncthreads();
    load(step + kHeadStages - 1);
    const auto at = [&](int square, int row, int col) {
      return stage_of(step) + square * kSquareBytes + row * kSquareStride + 2 * col;
    };
#pragma unroll
    for (int k = 0; k < kSide; k += 16) {
      std::uint32_t a[4];
      ptx::load_fragments(a, at(0, warp_row + lane % 16, k + lane / 16 * 8));
#pragma unroll
      for (int n = 0; n < kSide; n += 16) {
        const int output = n + lane / 16 * 8;
        const int input = k + lane / 8 % 2 * 8;
        std::uint32_t b[4];
        ptx::load_fragments<kTransposed>(
            b, kTransposed ? at(1, input + lane % 8, output) : at(1, output + lane % 8, input));
        ptx::mma<T>(sums[n / 8], a, b[0], b[1]);
        ptx::mma<T>(sums[n / 8 + 1], a, b[2], b[3]);
      }
    }
  }

  const Matrix out = op.out[blockIdx.z];
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const int row = first_row + warp_row + lane / 4 + 8 * h;
#pragma unroll
    for (int j = 0; j < kSide / 8; ++j) {
      const int col = first_col + 8 * j + lane % 4 * 2;
      if (row >= out.rows || col >= out.cols) continue;
      *reinterpret_cast<std::uint32_t*>(static_cast<T*>(out.data) + row * out.stride + col) =
          ptx::pack<T>(sums[j][2 * h], sums[j][2 * h + 1]);
    }
  }
}

}  // namespace
}  // namespace latent

void run_cuda(const HeadGemm& op, CudaStream& stream) {
  using namespace latent;
  validate(op);
  const Matrix& out = op.out.first;
  const auto stages =
      static_cast<int>(std::min<std::int64_t>(ceil_div(op.x.first.cols, kSide), kHeadStages));
  with_half_type(out.dtype, HeadGemm::kName, [&]<class T>(T) {
    launch(op.transposed ? head_gemm_kernel<T, true> : head_gemm_kernel<T, false>,
           {.blocks = dim3(ceil_div(out.rows, kSide), ceil_div(out.cols, kSide), op.heads),
            .threads = kHeadThreads,
            .shared = stages * 2 * kSquareBytes,
            .dependent = true},
           stream, op);
  });
}

}  // namespace tokenmill

// A block takes 64 rows by 64 outputs of one head, 64 inputs at a time; a warp has 16 of the rows.

#include "kernels/common/cuda/launch.cuh"
#include "kernels/common/cuda/ptx.cuh"
#include "kernels/common/cuda/warp.cuh"
#include "kernels/mla/mla.h"

namespace tokenmill {
namespace latent {
namespace {

constexpr int kSide = 64;
constexpr int kHeadThreads = 128;
constexpr int kHeadBuffers = 4;
constexpr int kFewRowInputs = 512;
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
  const Matrix x = op.x[blockIdx.z];
  const Matrix weight = op.weight[blockIdx.z];
  const int first_row = blockIdx.x * kSide;
  const int first_col = blockIdx.y * kSide;
  const int steps = ceil_div(static_cast<int>(x.cols), kSide);
  // Few rows would otherwise wait for memory at every step.
  for (int i = threadIdx.x; blockIdx.x == 0 && i < steps * kSide; i += kHeadThreads) {
    const int row = kTransposed ? i : first_col + i / steps;
    const int col = kTransposed ? first_col : i % steps * kSide;
    if (row < weight.rows) ptx::prefetch_line(weight.at(row, col));
  }
  wait_for_previous_kernel();
  const auto buffer_of = [&](int step) -> std::uint32_t {
    return ptx::shared_address(head_shared) + step % kHeadBuffers * 2 * kSquareBytes;
  };
  const auto load = [&](int step) {
    if (step < steps) {
      const int input = step * kSide;
      copy_square(buffer_of(step), x, first_row, input);
      copy_square(buffer_of(step) + kSquareBytes, weight, kTransposed ? input : first_col,
                  kTransposed ? first_col : input);
    }
    ptx::commit_copies();
  };
#pragma unroll 1
  for (int step = 0; step < kHeadBuffers - 1; ++step) load(step);

  const int lane = threadIdx.x % 32;
  const int warp_row = threadIdx.x / 32 * 16;
  float sums[kSide / 8][4] = {};
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    ptx::wait_for_copies<kHeadBuffers - 2>();
    __syncthreads();
    load(step + kHeadBuffers - 1);
    const auto at = [&](int square, int row, int col) {
      return buffer_of(step) + square * kSquareBytes + row * kSquareStride + 2 * col;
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

  // Neighbouring lanes swap pairs, so that each store fills whole sectors of 32 bytes.
  const Matrix out = op.out[blockIdx.z];
  const bool odd = lane % 2 != 0;
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const int row = first_row + warp_row + lane / 4 + 8 * h;
#pragma unroll
    for (int j = 0; j < kSide / 8; j += 2) {
      const std::uint32_t low = ptx::pack<T>(sums[j][2 * h], sums[j][2 * h + 1]);
      const std::uint32_t high = ptx::pack<T>(sums[j + 1][2 * h], sums[j + 1][2 * h + 1]);
      const std::uint32_t other = __shfl_xor_sync(kAllLanes, odd ? low : high, 1);
      const int col = first_col + 8 * j + lane % 2 * 8 + lane % 4 / 2 * 4;
      if (row >= out.rows || col >= out.cols) continue;
      *reinterpret_cast<uint2*>(static_cast<T*>(out.data) + row * out.stride + col) =
          odd ? uint2{other, high} : uint2{low, other};
    }
  }
}

// For up to 8 rows, which take the narrow side of mma.sync. A block has 16 outputs of one head, and
// a warp a quarter of the inputs, whose weights wait in its registers for the kernel ahead.
template <class T, bool kTransposed>
__global__ void __launch_bounds__(kHeadThreads)
    few_row_head_kernel(const __grid_constant__ HeadGemm op) {
  constexpr int kChunks = (kTransposed ? kFewRowInputs / 4 : kFewRowInputs) / kHeadThreads;
  __shared__ float4 warp_sums[kHeadThreads];
  release_next_kernel();
  const Matrix x = op.x[blockIdx.y];
  const Matrix weight = op.weight[blockIdx.y];
  const Matrix out = op.out[blockIdx.y];
  const int line = threadIdx.x % 32 / 4;
  const int output = blockIdx.x * 16 + line;
  const int first = threadIdx.x / 32 * 32 * kChunks + threadIdx.x % 4 * 8;
  const auto read = [&](const Matrix& matrix, int row, uint4(&chunks)[kChunks]) {
    const auto* from = reinterpret_cast<const uint4*>(static_cast<const T*>(matrix.data) +
                                                      row * matrix.stride + first);
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      chunks[i] =
          row < matrix.rows && first + 32 * i < matrix.cols ? __ldcg(from + 4 * i) : uint4{};
    }
  };
  uint4 top[kChunks];
  uint4 bottom[kChunks];
  uint4 own[kChunks];
  if constexpr (kTransposed) {
    const auto* from = static_cast<const std::uint16_t*>(weight.data) + first * weight.stride;
    const auto column = [&](int col) {
      if (first >= weight.rows || col >= weight.cols) return uint4{};
      const auto pair = [&](int row) -> std::uint32_t {
        return from[row * weight.stride + col] | from[(row + 1) * weight.stride + col] << 16;
      };
      return uint4{pair(0), pair(2), pair(4), pair(6)};
    };
    top[0] = column(output);
    bottom[0] = column(output + 8);
  } else {
    read(weight, output, top);
    read(weight, output + 8, bottom);
  }
  wait_for_previous_kernel();
  read(x, line, own);
  float sums[2][4] = {};
#pragma unroll
  for (int i = 0; i < kChunks; ++i) {
    ptx::mma<T>(sums[0], {top[i].x, bottom[i].x, top[i].y, bottom[i].y}, own[i].x, own[i].y);
    ptx::mma<T>(sums[1], {top[i].z, bottom[i].z, top[i].w, bottom[i].w}, own[i].z, own[i].w);
  }
  warp_sums[threadIdx.x] = {sums[0][0] + sums[1][0], sums[0][1] + sums[1][1],
                            sums[0][2] + sums[1][2], sums[0][3] + sums[1][3]};
  __syncthreads();
  // Warp i finishes element i of every lane's fragment.
  const int element = threadIdx.x / 32;
  const float* parts = &warp_sums[threadIdx.x % 32].x + element;
  const int row = threadIdx.x % 4 * 2 + element % 2;
  const int col = output + element / 2 * 8;
  if (row >= out.rows || col >= out.cols) return;
  static_cast<T*>(out.data)[row * out.stride + col] =
      static_cast<T>((parts[0] + parts[128]) + (parts[256] + parts[384]));
}

}  // namespace
}  // namespace latent

void run_cuda(const HeadGemm& op, CudaStream& stream) {
  using namespace latent;
  validate(op);
  const Matrix& out = op.out.first;
  const auto buffers =
      static_cast<int>(std::min<std::int64_t>(ceil_div(op.x.first.cols, kSide), kHeadBuffers));
  with_half_type(out.dtype, HeadGemm::kName, [&]<class T>(T) {
    if (out.rows <= 8 && out.rows > 0 &&
        op.x.first.cols <= kFewRowInputs / (op.transposed ? 4 : 1) && !stream.deterministic()) {
      return launch(
          op.transposed ? few_row_head_kernel<T, true> : few_row_head_kernel<T, false>,
          {.blocks = dim3(ceil_div(out.cols, 16), op.heads), .threads = kHeadThreads, .pdl = true},
          stream, op);
    }
    launch(op.transposed ? head_gemm_kernel<T, true> : head_gemm_kernel<T, false>,
           {.blocks = dim3(ceil_div(out.rows, kSide), ceil_div(out.cols, kSide), op.heads),
            .threads = kHeadThreads,
            .shared = buffers * 2 * kSquareBytes,
            .pdl = true},
           stream, op);
  });
}

}  // namespace tokenmill

// None of these is a PDL launch: the layers that follow may read their batch before they
// wait.

#include "kernels/common/cuda/items.cuh"
#include "kernels/common/cuda/warp.cuh"
#include "kernels/draft/draft.h"
#include "kernels/draft/ngram.h"

namespace tokenmill {
namespace {

constexpr int kSearchThreads = 1024;
constexpr int kCopyThreads = 256;

// A block per span. Only `finish` writes, and only after every thread has searched.
template <class Op>
__global__ void __launch_bounds__(kSearchThreads)
    search_span_kernel(const __grid_constant__ Op op) {
  static_assert(kSearchThreads == 32 * 32);
  __shared__ unsigned long long per_warp[32];
  const int index = static_cast<int>(blockIdx.x);
  const int thread = static_cast<int>(threadIdx.x);
  if (!op.takes(index)) return;
  const unsigned long long found = lane_max(op.search(index, {thread, kSearchThreads}));
  if (thread % 32 == 0) per_warp[thread / 32] = found;
  __syncthreads();
  if (thread >= 32) return;
  const unsigned long long best = lane_max(per_warp[thread]);
  if (thread == 0) op.finish(index, best);
}

template <class Op>
void launch_span_search(const Op& op, CudaStream& stream) {
  launch(search_span_kernel<Op>, {.blocks = dim3(op.span_count()), .threads = kSearchThreads},
         stream, op);
}

__global__ void __launch_bounds__(kSearchThreads) fill_pool_kernel(const FillPool op) {
  op.copy_share({static_cast<int>(threadIdx.x), kSearchThreads});
}

// Block (x, y) takes part y of row x, and each thread 8 values of that.
template <class T>
__global__ void copy_residual_kernel(const CopyResidual op) {
  struct alignas(16) Chunk {
    T values[8];
  };
  const std::int64_t col = (std::int64_t{blockIdx.y} * kCopyThreads + threadIdx.x) * 8;
  if (col >= op.out.cols) return;
  Chunk sum = *op.sum.at<const Chunk>(blockIdx.x, col);
  if (op.pending.present()) {
    const Chunk pending = *op.pending.at<const Chunk>(blockIdx.x, col);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      sum.values[i] = T(static_cast<float>(sum.values[i]) + static_cast<float>(pending.values[i]));
    }
  }
  *op.out.at<Chunk>(blockIdx.x, col) = sum;
}

}  // namespace

void run_cuda(const FillPool& op, CudaStream& stream) {
  launch(fill_pool_kernel, {.blocks = dim3(1), .threads = kSearchThreads}, stream, op);
}

void run_cuda(const MatchNGram& op, CudaStream& stream) { launch_span_search(op, stream); }
void run_cuda(const PickDrafts& op, CudaStream& stream) { launch_span_search(op, stream); }

void run_cuda(const BeginDrafts& op, CudaStream& stream) { launch_items(op, stream); }

void run_cuda(const CopyResidual& op, CudaStream& stream) {
  require(op.out.cols % 8 == 0, "copy_residual: {} columns are not a multiple of 8", op.out.cols);
  const dim3 blocks(op.out.rows, ceil_div(op.out.cols, 8 * kCopyThreads));
  with_half_type(op.out.dtype, CopyResidual::kName, [&]<class T>(T) {
    launch(copy_residual_kernel<T>, {.blocks = blocks, .threads = kCopyThreads}, stream, op);
  });
}

}  // namespace tokenmill

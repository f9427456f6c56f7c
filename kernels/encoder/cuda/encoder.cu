#include "kernels/common/cuda/items.cuh"
#include "kernels/common/cuda/warp.cuh"
#include "kernels/encoder/head.h"
#include "kernels/encoder/inputs.h"

namespace tokenmill {
namespace {

constexpr int kPoolThreads = 64;
constexpr int kDenseWarps = 8;

// A thread per channel, and a row of `out` along x.
template <class T>
__global__ void pool_kernel(const __grid_constant__ Pool op) {
  const int channel = static_cast<int>(blockIdx.y * kPoolThreads + threadIdx.x);
  if (channel >= op.out.cols) return;
  const LogitRow row = op.rows[blockIdx.x];
  float pooled = 0;
  if (row.span >= 0) {
    const BatchSpan span = op.batch.spans[row.span];
    const Pool::Positions range = op.positions_of(row);
    pooled = op.start();
#pragma unroll 8
    for (int position = range.begin; position < range.end; ++position) {
      const T value = static_cast<const T*>(op.state_at(span, position))[channel];
      pooled = op.fold(pooled, static_cast<float>(value), position);
    }
    pooled /= op.divisor(range);
  }
  *op.out.at<float>(blockIdx.x, channel) = pooled;
}

// A warp per output, and a row along x.
__global__ void dense_kernel(const __grid_constant__ Dense op) {
  const int output = static_cast<int>(blockIdx.y * kDenseWarps + threadIdx.x / 32);
  if (output >= op.out.cols) return;
  const int lane = static_cast<int>(threadIdx.x % 32);
  const auto inputs = static_cast<int>(op.x.cols);
  const auto sum_of = [&](const auto& term) {
    float sum = 0;
    for (int i = lane; i < inputs; i += 32) sum += term(i);
    return lane_sum(sum);
  };
  const float* x = op.x.at<float>(blockIdx.x);
  const float* weight = op.weight.at<float>(output);
  float sum = 0;
  if (op.norm_weight == nullptr) {
    sum = sum_of([&](int i) { return x[i] * weight[i]; });
  } else {
    const float mean = sum_of([&](int i) { return x[i]; }) / inputs;
    const float variance = sum_of([&](int i) { return (x[i] - mean) * (x[i] - mean); }) / inputs;
    sum = sum_of([&](int i) { return op.normed(x[i], i, mean, variance) * weight[i]; });
  }
  if (lane == 0) *op.out.at<float>(blockIdx.x, output) = op.finish(sum, output);
}

}  // namespace

void run_cuda(const ReadEncoderInputs& op, CudaStream& stream) { launch_items(op, stream); }
void run_cuda(const CountPositions& op, CudaStream& stream) { launch_items(op, stream); }
void run_cuda(const ReportEncodings& op, CudaStream& stream) { launch_items(op, stream); }

void run_cuda(const Pool& op, CudaStream& stream) {
  const dim3 blocks(op.out.rows, ceil_div(op.out.cols, kPoolThreads));
  with_half_type(op.states.dtype, Pool::kName, [&]<class T>(T) {
    launch(pool_kernel<T>, {.blocks = blocks, .threads = kPoolThreads}, stream, op);
  });
}

void run_cuda(const Dense& op, CudaStream& stream) {
  const dim3 blocks(op.out.rows, ceil_div(op.out.cols, kDenseWarps));
  launch(dense_kernel, {.blocks = blocks, .threads = 32 * kDenseWarps}, stream, op);
}

}  // namespace tokenmill

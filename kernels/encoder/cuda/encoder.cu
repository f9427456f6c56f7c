#include "kernels/common/cuda/items.cuh"
#include "kernels/common/cuda/warp.cuh"
#include "kernels/encoder/head.h"
#include "kernels/encoder/inputs.h"

namespace tokenmill {
namespace {

constexpr int kPoolWarps = 8;
constexpr int kPoolLoads = 8;  // that a thread has in flight
constexpr int kDenseWarps = 8;

// A row of `out` along x. A lane has a channel, and the warps take its positions in turns.
template <class T>
__global__ void __launch_bounds__(32 * kPoolWarps) pool_kernel(const __grid_constant__ Pool op) {
  __shared__ float parts[kPoolWarps][32];
  const int lane = static_cast<int>(threadIdx.x % 32);
  const int warp = static_cast<int>(threadIdx.x / 32);
  const int channel = static_cast<int>(blockIdx.y * 32) + lane;
  const LogitRow row = op.rows[blockIdx.x];
  const bool live = row.span >= 0 && channel < op.out.cols;
  const Pool::Positions range = live ? op.positions_of(row) : Pool::Positions{};
  const BatchSpan& span = op.batch.spans[max(row.span, 0)];
  float pooled = op.start();
  for (int first = range.begin + warp; first < range.end; first += kPoolLoads * kPoolWarps) {
    T values[kPoolLoads];
#pragma unroll
    for (int i = 0; i < kPoolLoads; ++i) {
      const int position = min(first + i * kPoolWarps, range.end - 1);
      values[i] = static_cast<const T*>(op.state_at(span, position))[channel];
    }
#pragma unroll
    for (int i = 0; i < kPoolLoads; ++i) {
      const int position = first + i * kPoolWarps;
      if (position < range.end) pooled = op.fold(pooled, static_cast<float>(values[i]), position);
    }
  }
  parts[warp][lane] = pooled;
  __syncthreads();
  if (warp != 0 || channel >= op.out.cols) return;
  for (int i = 1; i < kPoolWarps; ++i) pooled = op.fold(pooled, parts[i][lane], 0);  // of weight 1
  *op.out.at<float>(blockIdx.x, channel) = live ? pooled / op.divisor(range) : 0;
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
  const dim3 blocks(op.out.rows, ceil_div(op.out.cols, 32));
  with_half_type(op.states.dtype, Pool::kName, [&]<class T>(T) {
    launch(pool_kernel<T>, {.blocks = blocks, .threads = 32 * kPoolWarps}, stream, op);
  });
}

void run_cuda(const Dense& op, CudaStream& stream) {
  const dim3 blocks(op.out.rows, ceil_div(op.out.cols, kDenseWarps));
  launch(dense_kernel, {.blocks = blocks, .threads = 32 * kDenseWarps}, stream, op);
}

}  // namespace tokenmill

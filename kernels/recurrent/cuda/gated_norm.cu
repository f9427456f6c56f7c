// A warp has one group of one row, and reads it twice.

#include "kernels/recurrent/gated_norm.h"

#include "kernels/common/cuda/warp.cuh"
#include "kernels/recurrent/cuda/words.cuh"

namespace tokenmill {
namespace recurrent {
namespace {

constexpr int kNormWarps = 4;

template <bool kShared>  // the group, among ranks
__global__ void __launch_bounds__(32 * kNormWarps)
    gated_norm_kernel(const __grid_constant__ GatedNorm op) {
  release_next_kernel();
  const int row = blockIdx.x;
  const int first = static_cast<int>(blockIdx.y * kNormWarps + threadIdx.x / 32) * op.group;
  if (first >= op.in.cols) return wait_for_previous_kernel();
  const DType dtype = op.in.dtype;
  const int lane = threadIdx.x % 32;
  const uint4* in = op.in.at<uint4>(row, first);
  const uint4* gate = op.gate.at<uint4>(row, first);
  const uint4* weight = op.weight.at<uint4>(0, op.weight.cols == op.group ? 0 : first);
  // Otherwise each round of the second pass would wait for memory by itself.
  for (int piece = lane; piece < op.group / 8; piece += 32) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(weight + piece));
  }
  wait_for_previous_kernel();
  const auto load = [&](int piece, bool gated, float(&values)[8]) {
    float gates[8];
    widen_8(gate[piece], dtype, gates);
    widen_8(in[piece], dtype, values);
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] *= gated ? silu(gates[i]) : 1;
  };
  float squares = 0;
#pragma unroll 4
  for (int piece = lane; piece < op.group / 8; piece += 32) {
    float values[8];
    load(piece, op.gate_first, values);
#pragma unroll
    for (int i = 0; i < 8; ++i) squares += values[i] * values[i];
  }
  squares = lane_sum(squares);
  if (kShared && !op.out.present()) {
    if (lane == 0) *op.squares.at<float>(0, row) = squares;
    return;
  }
  const float mean = kShared ? op.shared_mean_square(row) : squares / static_cast<float>(op.group);
  const float scale = rsqrtf(mean + op.epsilon);
  for (int piece = lane; piece < op.group / 8; piece += 32) {
    float values[8];
    float gains[8];
    widen_8(weight[piece], dtype, gains);
    load(piece, true, values);
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] *= scale * gains[i];
    op.out.at<uint4>(row, first)[piece] = narrow_8(values, dtype);
  }
}

}  // namespace
}  // namespace recurrent

void run_cuda(const GatedNorm& op, CudaStream& stream) {
  using namespace recurrent;
  validate(op);
  require_half_type(op.in.dtype, GatedNorm::kName);
  const dim3 blocks(op.in.rows, ceil_div(op.in.cols / op.group, kNormWarps));
  launch(op.squares.present() ? gated_norm_kernel<true> : gated_norm_kernel<false>,
         {.blocks = blocks, .threads = 32 * kNormWarps, .pdl = true}, stream, op);
}

}  // namespace tokenmill

// A warp has one group of heads of one row.

#include "kernels/common/cuda/warp.cuh"
#include "kernels/recurrent/cuda/words.cuh"
#include "kernels/recurrent/scan.h"

namespace tokenmill {
namespace recurrent {
namespace {

constexpr int kGateWarps = 4;

__device__ float value_at(const Matrix& matrix, int row, int col) {
  if (matrix.dtype == DType::kF32) return *matrix.at<float>(row, col);
  return ptx::unpack(*matrix.at<std::uint16_t>(row, col), matrix.dtype).x;
}

__global__ void __launch_bounds__(32 * kGateWarps)
    gates_kernel(const __grid_constant__ MakeGates op) {
  release_next_kernel();
  wait_for_previous_kernel();
  const ScanShape& shape = op.shape;
  const int row = blockIdx.x;
  const int group = blockIdx.y * kGateWarps + threadIdx.x / 32;
  const int lane = threadIdx.x % 32;
  if (group >= shape.groups) return;
  const auto squares = [&](int first) {
    static_assert(kMaxScanKeyDim <= 8 * 32);
    const int col = first + group * shape.key_dim + 8 * lane;
    float values[8];
    widen_8(8 * lane < shape.key_dim ? *op.channels.at<uint4>(row, col) : uint4{},
            op.channels.dtype, values);
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) sum += values[i] * values[i];
    return lane_sum(sum);
  };
  const float key = shape.delta ? squares(shape.first_key()) : 0;
  const float query = shape.delta ? squares(shape.first_query()) : 0;
  const int heads = shape.group_heads();
  for (int head = group * heads + lane; head < (group + 1) * heads; head += 32) {
    const float strength = shape.delta ? value_at(op.strengths, row, head) : 0;
    op.out[std::int64_t{row} * shape.heads + head] =
        op.of(head, value_at(op.steps, row, head), strength, key, query);
  }
}

}  // namespace
}  // namespace recurrent

void run_cuda(const MakeGates& op, CudaStream& stream) {
  using namespace recurrent;
  validate(op);
  require_half_type(op.channels.dtype, MakeGates::kName);
  const dim3 blocks(op.channels.rows, ceil_div(op.shape.groups, kGateWarps));
  launch(gates_kernel, {.blocks = blocks, .threads = 32 * kGateWarps, .pdl = true}, stream, op);
}

}  // namespace tokenmill

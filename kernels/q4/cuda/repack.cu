#include "kernels/common/cuda/items.cuh"
#include "kernels/common/cuda/values.cuh"
#include "kernels/q4/gemm.h"
#include "kernels/q4/repack_items.h"

namespace tokenmill {
namespace q4 {
namespace {

struct GpuValues {
  static constexpr DeviceKind kKind = DeviceKind::kCuda;

  static __device__ float load(const void* at, DType dtype) {
    return linear::load_value({const_cast<void*>(at), dtype, 1, 1}, 0, 0);
  }
  static __device__ void store(float value, void* at, DType dtype) {
    linear::with_element(dtype, [&]<class T>(T) { *static_cast<T*>(at) = static_cast<T>(value); });
  }
};

// A warp takes four columns of 8 rows, which is half of each word of a block.
constexpr int kItemColumns = kItemThreads / kHalfRows;

template <class Op>
__global__ void q4_item_kernel(const Op op, const Layout layout, const Items items) {
  const std::int64_t index = std::int64_t{blockIdx.x} * kHalfRows + threadIdx.x % kHalfRows;
  const auto column = static_cast<int>(blockIdx.y * kItemColumns + threadIdx.x / kHalfRows);
  if (index >= items.rows || column >= items.columns) return;
  const std::int64_t row = items.first_row + index;
  run_item<GpuValues>(op, Row(weight_of(op), layout, row), row, column);
}

template <class Op>
void launch_q4_items(const Op& op, CudaStream& stream) {
  validate(op);
  const Items items = items_of(op);
  const dim3 blocks(ceil_div(items.rows, kHalfRows), ceil_div(items.columns, kItemColumns));
  launch(q4_item_kernel<Op>, {.blocks = blocks, .threads = kItemThreads}, stream, op,
         Layout(weight_of(op)), items);
}

__global__ void permute_inputs_kernel(const PermuteInputs op) {
  const PermuteInputs::Move move = op.move(static_cast<int>(blockIdx.x));
  if (move.order == nullptr) return;
  const auto* from = op.x.at<std::uint16_t>(move.from);
  auto* to = op.out.at<std::uint16_t>(move.to);
  for (int col = blockIdx.y * kItemThreads + threadIdx.x; col < op.out.cols;
       col += gridDim.y * kItemThreads) {
    const int input = move.order[col];
    to[col] = input < 0 ? 0 : from[input];
  }
}

}  // namespace
}  // namespace q4

void run_cuda(const RepackQ4& op, CudaStream& stream) { q4::launch_q4_items(op, stream); }
void run_cuda(const FillQ4& op, CudaStream& stream) { q4::launch_q4_items(op, stream); }
void run_cuda(const DequantiseQ4& op, CudaStream& stream) { q4::launch_q4_items(op, stream); }

void run_cuda(const PermuteInputs& op, CudaStream& stream) {
  validate(op);
  require_half_type(op.x.dtype, PermuteInputs::kName);
  const int per_thread = op.out.rows > stream.gpu().sms ? 16 : 1;
  launch(q4::permute_inputs_kernel,
         {.blocks = dim3(op.out.rows, ceil_div(op.out.cols, per_thread * kItemThreads)),
          .threads = kItemThreads},
         stream, op);
}

}  // namespace tokenmill

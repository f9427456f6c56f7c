// A thread has 8 columns of one row.

#include "kernels/common/cuda/values.cuh"
#include "kernels/moe/experts.h"

namespace tokenmill {
namespace experts {
namespace {

constexpr int kCombineThreads = 128;
constexpr int kCombineCols = 8;

template <class T>
__global__ void __launch_bounds__(kCombineThreads)
    weigh_inputs_kernel(const __grid_constant__ WeighInputs op) {
  release_next_kernel();
  wait_for_previous_kernel();
  const int pair = blockIdx.x;
  const int place = op.routes.places[pair];
  const int col = static_cast<int>(blockIdx.y * kCombineThreads + threadIdx.x) * kCombineCols;
  if (place < 0 || col >= op.out.cols) return;
  float values[kCombineCols];
  linear::unpack(linear::read_packed<kCombineCols>(op.x.at<T>(pair / op.routes.choices, col)),
                 values);
  const float weight = op.routes.weights[pair];
#pragma unroll
  for (float& value : values) value *= weight;
  linear::write_packed(linear::pack<T>(values), op.out.at<T>(place, col));
}

template <class T>
__global__ void __launch_bounds__(kCombineThreads)
    combine_kernel(const __grid_constant__ CombineExperts op) {
  using Chunk = linear::Packed<T, kCombineCols>;
  release_next_kernel();
  const Routes& routes = op.routes;
  const int row = blockIdx.x;
  const int col = static_cast<int>(blockIdx.y * kCombineThreads + threadIdx.x) * kCombineCols;
  if (col >= op.out.cols) return;
  float sums[kCombineCols] = {};
  const auto add = [&](const Chunk& chunk, float weight) {
    float values[kCombineCols];
    linear::unpack(chunk, values);
#pragma unroll
    for (int i = 0; i < kCombineCols; ++i) sums[i] += weight * values[i];
  };
  constexpr int kLoads = 8;  // on their way at once
  for (int first = 0; first < routes.choices; first += kLoads) {
    int places[kLoads];
    float weights[kLoads];
    Chunk chunks[kLoads] = {};
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const bool exists = first + i < routes.choices;
      places[i] = exists ? routes.places[row * routes.choices + first + i] : -1;
      weights[i] = exists && op.weighs ? routes.weights[row * routes.choices + first + i] : 1;
    }
    wait_for_previous_kernel();  // the routes were final before the experts' products began
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      if (places[i] < 0) continue;
      chunks[i] = linear::read_packed<kCombineCols>(op.values.at<T>(places[i], col));
    }
#pragma unroll
    for (int i = 0; i < kLoads; ++i) add(chunks[i], weights[i]);
  }
  if (op.shared.present()) {
    const bool gated = op.shared_gate.present();
    add(linear::read_packed<kCombineCols>(op.shared.at<T>(row, col)),
        gated ? op.shared_scale / (1 + expf(-*op.shared_gate.at<float>(row))) : op.shared_scale);
  }
  linear::write_packed(linear::pack<T>(sums), op.out.at<T>(row, col));
}

}  // namespace
}  // namespace experts

void run_cuda(const WeighInputs& op, CudaStream& stream) {
  using namespace experts;
  validate(op);
  require_aligned_rows(op.x, WeighInputs::kName);
  require_aligned_rows(op.out, WeighInputs::kName);
  const dim3 blocks(op.out.rows, ceil_div(op.out.cols, kCombineThreads * kCombineCols));
  with_half_type(op.out.dtype, WeighInputs::kName, [&]<class T>(T) {
    launch(weigh_inputs_kernel<T>, {.blocks = blocks, .threads = kCombineThreads, .pdl = true},
           stream, op);
  });
}

void run_cuda(const CombineExperts& op, CudaStream& stream) {
  using namespace experts;
  validate(op);
  const dim3 blocks(op.routes.rows, ceil_div(op.out.cols, kCombineThreads * kCombineCols));
  with_half_type(op.out.dtype, CombineExperts::kName, [&]<class T>(T) {
    launch(combine_kernel<T>, {.blocks = blocks, .threads = kCombineThreads, .pdl = true}, stream,
           op);
  });
}

}  // namespace tokenmill

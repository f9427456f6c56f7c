// A thread has chunks of 8 columns of one row.

#include "kernels/common/cuda/discard.cuh"
#include "kernels/moe/combine_norm.h"
#include "kernels/norm/cuda/norm_row.cuh"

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

// Sums the results of the block's row. It may be made before the wait for the previous kernel: the
// routes were final before the experts' products began.
template <class T>
class RowCombiner {
  using Chunk = linear::Packed<T, kCombineCols>;
  static constexpr int kLoads = 8;  // choices on their way at once

 public:
  __device__ explicit RowCombiner(const CombineExperts& op) : op_(op) { read_choices(0); }

  // Chunk i starts at column `col_of(i)`, and is zeros past the row's end.
  template <int kChunks, class ColOf>
  __device__ __forceinline__ void sum(Chunk (&out)[kChunks], const ColOf& col_of) {
    const auto load = [&](const Matrix& matrix, int row, Chunk(&chunks)[kChunks]) {
#pragma unroll
      for (int c = 0; c < kChunks; ++c) {
        if (row < 0 || col_of(c) >= op_.out.cols) continue;
        chunks[c] = linear::read_packed<kCombineCols>(static_cast<const T*>(matrix.data) +
                                                      row * matrix.stride + col_of(c));
      }
    };
    float sums[kChunks][kCombineCols] = {};
    const auto add = [&](const Chunk(&chunks)[kChunks], float weight) {
#pragma unroll
      for (int c = 0; c < kChunks; ++c) {
        float values[kCombineCols];
        linear::unpack(chunks[c], values);
#pragma unroll
        for (int i = 0; i < kCombineCols; ++i) sums[c][i] = fmaf(weight, values[i], sums[c][i]);
      }
    };
    Chunk shared[kChunks] = {};
    if (op_.shared.present()) load(op_.shared, blockIdx.x, shared);
#pragma unroll 1
    for (int first = 0; first < op_.routes.choices; first += kLoads) {
      if (first > 0) read_choices(first);
      Chunk chunks[kLoads][kChunks] = {};
#pragma unroll
      for (int i = 0; i < kLoads; ++i) load(op_.values, places_[i], chunks[i]);
#pragma unroll
      for (int i = 0; i < kLoads; ++i) add(chunks[i], weights_[i]);
    }
    if (op_.shared.present()) {
      const bool gated = op_.shared_gate.present();
      add(shared, gated ? op_.shared_scale / (1 + expf(-*op_.shared_gate.at<float>(blockIdx.x)))
                        : op_.shared_scale);
    }
#pragma unroll
    for (int c = 0; c < kChunks; ++c) out[c] = linear::pack<T>(sums[c]);
  }

 private:
  __device__ void read_choices(int first) {
    const Routes& routes = op_.routes;
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const bool exists = first + i < routes.choices;
      const int pair = static_cast<int>(blockIdx.x) * routes.choices + first + i;
      places_[i] = exists ? routes.places[pair] : -1;
      weights_[i] = exists && op_.weighs ? routes.weights[pair] : 1;
    }
  }

  const CombineExperts& op_;
  int places_[kLoads];
  float weights_[kLoads];
};

template <class T>
__global__ void __launch_bounds__(kCombineThreads)
    combine_kernel(const __grid_constant__ CombineExperts op) {
  release_next_kernel();
  const int col = static_cast<int>(blockIdx.y * kCombineThreads + threadIdx.x) * kCombineCols;
  if (col >= op.out.cols) return;
  RowCombiner<T> combiner(op);
  wait_for_previous_kernel();
  linear::Packed<T, kCombineCols> sums[1];
  combiner.sum(sums, [&](int /*chunk*/) { return col; });
  linear::write_packed(sums[0], op.out.at<T>(blockIdx.x, col));
}

constexpr int kCombinedChunks = 2;  // as the norm alone has, so that it sums in the same order
constexpr int kMostCombinedThreads = 384;               // more would have too few registers each
constexpr std::int64_t kMostDiscardedBytes = 64 << 20;  // of more, most have already left L2

template <class T>
__global__ void __launch_bounds__(kMostCombinedThreads)
    combine_and_norm_kernel(const __grid_constant__ CombineAndNorm op, bool discards) {
  release_next_kernel();
  RowCombiner<T> combiner(op.combine);
  linear::normalise_row<T, kCombinedChunks, false>(
      op.norm, [&](std::int64_t /*row*/, auto& deltas) {
        combiner.sum(deltas, [](int chunk) { return linear::held_col(chunk); });
      });
  if (!discards) return;
  // The norm's sum has made the block meet since its last read.
  const Routes& routes = op.combine.routes;
  const Matrix& values = op.combine.values;
  for (int choice = threadIdx.x / 32; choice < routes.choices; choice += blockDim.x / 32) {
    const int place = routes.places[blockIdx.x * routes.choices + choice];
    if (place >= 0) discard_bytes(values.at(place), static_cast<int>(values.cols * sizeof(T)));
  }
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

void run_cuda(const CombineAndNorm& op, CudaStream& stream) {
  using namespace experts;
  const std::int64_t hidden = op.norm.residual.cols;
  if (op.norm.layer_norm || op.norm.gather != nullptr ||
      hidden > kCombinedChunks * kCombineCols * kMostCombinedThreads) {
    run_cuda(op.combine, stream);
    return run_cuda(op.norm, stream);
  }
  validate(op.combine);
  validate(op.norm);
  linear::require_gpu_layout(op.norm);
  with_half_type(op.combine.out.dtype, CombineAndNorm::kName, [&]<class T>(T) {
    launch(combine_and_norm_kernel<T>,
           {.blocks = dim3(op.combine.routes.rows),
            .threads = linear::threads_for_row(hidden, kCombinedChunks, kMostCombinedThreads),
            .pdl = true},
           stream, op, op.combine.values.bytes() <= kMostDiscardedBytes);
  });
}

}  // namespace tokenmill

#include "kernels/norm/norm.h"

#include <array>

#include "kernels/norm/cuda/narrow_layer_norm.cuh"
#include "kernels/norm/cuda/norm_row.cuh"

namespace tokenmill {
namespace linear {
namespace {

template <class T, int kHeld, bool kLayerNorm>
__global__ void __launch_bounds__(kMostNormThreads, kHeld == 2 ? 2 : 1)
    norm_kernel(const __grid_constant__ NormOp op) {
  release_next_kernel();
  normalise_row<T, kHeld, kLayerNorm>(op, [&](std::int64_t row, auto& deltas) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (held_col(i) >= op.residual.cols) continue;
      deltas[i] =
          read_packed<kChunk>(static_cast<T*>(op.delta.data) + row * op.delta.stride + held_col(i));
    }
  });
}

}  // namespace
}  // namespace linear

void run_cuda(const NormOp& op, CudaStream& stream) {
  using namespace linear;
  validate(op);
  require_gpu_layout(op);
  if (try_narrow_layer_norm(op, stream)) return;
  const std::int64_t hidden = op.residual.cols;
  constexpr int kWidest = 6 * kChunk * kMostNormThreads;
  require(hidden <= kWidest, "norm: the GPU takes up to {} columns, not {}", kWidest, hidden);
  const int held = hidden <= kWidest / 3 ? 2 : 6;
  with_half_type(op.residual.dtype, NormOp::kName, [&]<class T>(T) {
    const std::array kernels{norm_kernel<T, 2, false>, norm_kernel<T, 6, false>,
                             norm_kernel<T, 2, true>, norm_kernel<T, 6, true>};
    launch(kernels[(op.layer_norm ? 2 : 0) + (held == 2 ? 0 : 1)],
           {.blocks = dim3(op.out.values.rows),
            .threads = threads_for_row(hidden, held, kMostNormThreads),
            .pdl = true},
           stream, op);
  });
}

}  // namespace tokenmill

// A thread has 8 channels. The first blocks each take a span's leading tokens and its window, so
// whoever reads a part of the window also replaces it. The others take tiles of the remaining rows.

#include "kernels/recurrent/convolve.h"

#include "kernels/recurrent/cuda/words.cuh"

namespace tokenmill {
namespace recurrent {
namespace {

constexpr int kConvolveThreads = 128;
constexpr int kTileRows = 8;  // also the leading tokens
static_assert(kTileRows >= Convolve::kHistory && kConvolutionTaps == 4);

class ChannelFilter {
 public:
  __device__ ChannelFilter(const Convolve& op, int channel) : op_(op), channel_(channel) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      weights_[i] = reinterpret_cast<const float4*>(op.weights)[channel + i];
      bias_[i] = op.bias != nullptr ? op.bias[channel + i] : 0;
    }
  }

  // `inputs` are the row's own and the three before it, oldest first.
  __device__ void write(int row, const uint4 (&inputs)[kConvolutionTaps]) const {
    float x[kConvolutionTaps][8];
#pragma unroll
    for (int tap = 0; tap < kConvolutionTaps; ++tap) widen_8(inputs[tap], op_.in.dtype, x[tap]);
    float sums[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float4 w = weights_[i];
      sums[i] = silu(bias_[i] + w.x * x[0][i] + w.y * x[1][i] + w.z * x[2][i] + w.w * x[3][i]);
    }
    *op_.out.at<uint4>(row, channel_) = narrow_8(sums, op_.out.dtype);
  }

 private:
  const Convolve& op_;
  int channel_;
  float4 weights_[8];
  float bias_[8];
};

__device__ void convolve_leading(const Convolve& op, const ChannelFilter& filter, int channel) {
  const RecurrentSpan span = op.plan.spans[blockIdx.x];
  if (span.tokens == 0) return;
  const auto input = [&](int token) {
    const auto* source = static_cast<const uint4*>(op.input(span, token, channel));
    return source != nullptr ? *source : uint4{};
  };
  for (int token = 0; token < min(span.tokens, kTileRows); ++token) {
    filter.write(span.first_row + token,
                 {input(token - 3), input(token - 2), input(token - 1), input(token)});
  }
  const auto keep = [&](std::byte* page, int after, int drafts) {
    for (int row = 0; row < Convolve::kHistory + drafts; ++row) {
      *op.window_in(page).at<uint4>(row, channel) = input(after - Convolve::kHistory + row);
    }
  };
  if (span.snapshot_after > 0) keep(span.snapshot_page, span.snapshot_after, 0);
  keep(span.page, span.certain, span.tokens - span.certain);
}

__device__ void convolve_tile(const Convolve& op, const ChannelFilter& filter, int channel) {
  const Batch& batch = op.batch;
  const int first = (static_cast<int>(blockIdx.x) - batch.span_count) * kTileRows;
  uint4 x[Convolve::kHistory + kTileRows];
#pragma unroll
  for (int i = 0; i < Convolve::kHistory + kTileRows; ++i) {
    const int row = first - Convolve::kHistory + i;
    x[i] = row >= 0 && row < batch.rows ? *op.in.at<uint4>(row, channel) : uint4{};
  }
  bool wanted[kTileRows];
#pragma unroll
  for (int i = 0; i < kTileRows; ++i) {
    const int span = first + i < batch.rows ? batch.row_spans[first + i] : -1;
    wanted[i] = span >= 0 && first + i - batch.spans[span].first_row >= kTileRows;
  }
#pragma unroll
  for (int i = 0; i < kTileRows; ++i) {
    if (wanted[i]) filter.write(first + i, {x[i], x[i + 1], x[i + 2], x[i + 3]});
  }
}

__global__ void __launch_bounds__(kConvolveThreads)
    convolve_kernel(const __grid_constant__ Convolve op) {
  release_next_kernel();
  const int channel = static_cast<int>(blockIdx.y * kConvolveThreads + threadIdx.x) * 8;
  const bool inside = channel < op.in.cols;
  const ChannelFilter filter(op, inside ? channel : 0);
  wait_for_previous_kernel();
  if (!inside) return;
  if (static_cast<int>(blockIdx.x) < op.batch.span_count) {
    convolve_leading(op, filter, channel);
  } else {
    convolve_tile(op, filter, channel);
  }
}

}  // namespace
}  // namespace recurrent

void run_cuda(const Convolve& op, CudaStream& stream) {
  using namespace recurrent;
  validate(op);
  require_half_type(op.in.dtype, Convolve::kName);
  const int tiles = op.batch.max_span_tokens > kTileRows ? ceil_div(op.batch.rows, kTileRows) : 0;
  const dim3 blocks(op.batch.span_count + tiles, ceil_div(op.in.cols, 8 * kConvolveThreads));
  launch(convolve_kernel, {.blocks = blocks, .threads = kConvolveThreads, .pdl = true}, stream, op);
}

}  // namespace tokenmill

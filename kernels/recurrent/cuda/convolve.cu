// A thread has 8 channels. The first blocks each take a span's leading tokens and its window, so
// whoever reads a part of the window also replaces it. The others take tiles of the remaining rows.

#include "kernels/recurrent/convolve.h"

#include "kernels/recurrent/cuda/words.cuh"

namespace tokenmill {
namespace recurrent {
namespace {

constexpr int kConvolveThreads = 128;
constexpr int kTileRows = 8;  // also the leading tokens
static_assert(kTileRows >= kMostGatedTaps - 1 && kConvolutionTaps == 4);

// With fewer than kTaps, the oldest inputs get weights of zero.
template <int kTaps, bool kGated>
class ChannelFilter {
 public:
  static constexpr int kHistory = kTaps - 1;

  __device__ ChannelFilter(const Convolve& op, int channel) : op_(op), channel_(channel) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if constexpr (kGated) {
#pragma unroll
        for (int tap = 0; tap < kTaps; ++tap) {
          const int own = tap - (kTaps - op.taps);
          weights_[i][tap] = own < 0 ? 0 : op.weights[(channel + i) * op.taps + own];
        }
      } else {
        *reinterpret_cast<float4*>(weights_[i]) =
            reinterpret_cast<const float4*>(op.weights)[channel + i];
      }
      bias_[i] = op.bias != nullptr ? op.bias[channel + i] : 0;
    }
  }

  __device__ void convolve_leading() const {
    const RecurrentSpan span = op_.plan.spans[blockIdx.x];
    if (span.tokens == 0) return;
    const auto input = [&](int token) {
      if (token >= 0) return read(span.first_row + token);
      const auto* source = static_cast<const uint4*>(op_.earlier_input(span, token, channel_));
      return source != nullptr ? *source : uint4{};
    };
    for (int token = 0; token < min(span.tokens, kTileRows); ++token) {
      uint4 x[kTaps];
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) x[tap] = input(token - kHistory + tap);
      write(span.first_row + token, x);
    }
    const int history = kGated ? op_.history() : kHistory;
    const auto keep = [&](std::byte* page, int after, int drafts) {
      for (int row = 0; row < history + drafts; ++row) {
        *op_.window_in(page).at<uint4>(row, channel_) = input(after - history + row);
      }
    };
    if (span.snapshot_after > 0) keep(span.snapshot_page, span.snapshot_after, 0);
    keep(span.page, span.certain, span.tokens - span.certain);
  }

  __device__ void convolve_tile() const {
    const Batch& batch = op_.batch;
    const int first = (static_cast<int>(blockIdx.x) - batch.span_count) * kTileRows;
    uint4 x[kHistory + kTileRows];
#pragma unroll
    for (int i = 0; i < kHistory + kTileRows; ++i) {
      const int row = first - kHistory + i;
      x[i] = row >= 0 && row < batch.rows ? read(row) : uint4{};
    }
    bool wanted[kTileRows];
#pragma unroll
    for (int i = 0; i < kTileRows; ++i) {
      const int span = first + i < batch.rows ? batch.row_spans[first + i] : -1;
      wanted[i] = span >= 0 && first + i - batch.spans[span].first_row >= kTileRows;
    }
#pragma unroll
    for (int i = 0; i < kTileRows; ++i) {
      if (wanted[i]) write(first + i, x + i);
    }
  }

 private:
  __device__ void apply_gate(const Matrix& gates, int row, float (&values)[8]) const {
    float factors[8];
    widen_8(*gates.at<uint4>(row, channel_), gates.dtype, factors);
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] *= factors[i];
  }

  __device__ uint4 read(int row) const {
    const uint4 words = *op_.in.at<uint4>(row, channel_);
    if (!kGated) return words;
    float values[8];
    widen_8(words, op_.in.dtype, values);
    apply_gate(op_.in_gate, row, values);
    return narrow_8(values, op_.in.dtype);
  }

  // `inputs` are the row's own and the kHistory before it, oldest first.
  __device__ void write(int row, const uint4* inputs) const {
    float sums[8];
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
      float x[8];
      widen_8(inputs[tap], op_.in.dtype, x);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        sums[i] = fmaf(weights_[i][tap], x[i], tap == 0 ? bias_[i] : sums[i]);
      }
    }
    if constexpr (kGated) {
      apply_gate(op_.out_gate, row, sums);
    } else {
#pragma unroll
      for (float& sum : sums) sum = silu(sum);
    }
    *op_.out.at<uint4>(row, channel_) = narrow_8(sums, op_.out.dtype);
  }

  const Convolve& op_;
  int channel_;
  alignas(16) float weights_[8][kTaps];
  float bias_[8];
};

template <int kTaps, bool kGated>
__global__ void __launch_bounds__(kConvolveThreads)
    convolve_kernel(const __grid_constant__ Convolve op) {
  release_next_kernel();
  const int channel = static_cast<int>(blockIdx.y * kConvolveThreads + threadIdx.x) * 8;
  const bool inside = channel < op.in.cols;
  const ChannelFilter<kTaps, kGated> filter(op, inside ? channel : 0);
  wait_for_previous_kernel();
  if (!inside) return;
  if (static_cast<int>(blockIdx.x) < op.batch.span_count) {
    filter.convolve_leading();
  } else {
    filter.convolve_tile();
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
  const auto gated =
      op.taps <= 4 ? convolve_kernel<4, true> : convolve_kernel<kMostGatedTaps, true>;
  launch(op.in_gate.present() ? gated : convolve_kernel<kConvolutionTaps, false>,
         {.blocks = blocks, .threads = kConvolveThreads, .pdl = true}, stream, op);
}

}  // namespace tokenmill

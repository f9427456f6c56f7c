#pragma once

#include <cmath>

#include "kernels/common/token_log.h"
#include "kernels/pointwise/activation.h"
#include "kernels/sampling/sample.h"
#include "tokenmill/encoder.h"

// From the final states of an input's tokens to its embedding or its logits, in FP32. There are few
// rows, and each sum has one order.

namespace tokenmill {

// Row i of `out` is pooled over the positions of its span's sequence, from the first pooled one to
// its own. Inert rows become zeros.
struct Pool {
  static constexpr const char* kName = "pool";
  Batch batch{};
  Pooling mode = Pooling::kMean;
  const LogitRow* rows = nullptr;
  const std::int32_t* first_pooled = nullptr;  // [spans]
  Matrix states{};                             // [batch.rows, width]
  TokenLog log{};  // if present, it has the states of all positions, and `states` only their type
  Matrix out{};    // [rows, width] FP32

  struct Positions {
    int begin = 0;
    int end = 0;
  };
  TM_PORTABLE Positions positions_of(const LogitRow& row) const {
    const int begin = mode == Pooling::kLastToken ? row.position - 1 : first_pooled[row.span];
    return {begin, mode == Pooling::kCls ? begin + 1 : row.position};
  }
  TM_PORTABLE const void* state_at(const BatchSpan& span, int position) const {
    return log.present() ? log.entry<void>(batch, span, position)
                         : states.at(span.first_row + position - span.start);
  }
  TM_PORTABLE float start() const { return mode == Pooling::kMax ? -INFINITY : 0; }
  // NaN stays NaN.
  TM_PORTABLE float fold(float so_far, float value, int position) const {
    if (mode == Pooling::kMax) return so_far >= value || so_far != so_far ? so_far : value;
    return so_far + value * (mode == Pooling::kWeightedMean ? static_cast<float>(position + 1) : 1);
  }
  TM_PORTABLE float divisor(Positions range) const {
    const auto count = static_cast<float>(range.end - range.begin);
    if (mode == Pooling::kWeightedMean) {
      return count * static_cast<float>(range.begin + range.end + 1) / 2;
    }
    if (mode == Pooling::kMeanSqrtLength) return sqrtf(count);
    return mode == Pooling::kMax ? 1 : count;
  }

  Cost cost() const { return {static_cast<double>(states.bytes()), 0}; }
};

// What follows a dense layer.
struct DenseActivation {
  enum Kind : std::uint8_t { kIdentity, kTanh, kSigmoid, kOfMlp };
  Kind kind = kIdentity;
  Activation of_mlp{};

  TM_PORTABLE float operator()(float x) const {
    if (kind == kTanh) return tanhf(x);
    if (kind == kSigmoid) return 1 / (1 + expf(-x));
    return kind == kOfMlp ? activate(of_mlp, x) : x;
  }
};

// out = activation(scale * (norm(x) * weight^T + bias)), of any sizes. All is FP32.
struct Dense {
  static constexpr const char* kName = "dense";
  Matrix x{};                          // [rows, inputs]
  const float* norm_weight = nullptr;  // [inputs], of a LayerNorm; null is none
  const float* norm_bias = nullptr;    // may be null
  float epsilon = 0;
  Matrix weight{};              // [outputs, inputs]
  const float* bias = nullptr;  // [outputs], or null
  float scale = 1;
  DenseActivation activation{};
  Matrix out{};  // [rows, outputs]

  TM_PORTABLE float normed(float value, std::int64_t input, float mean, float variance) const {
    return (value - mean) / sqrtf(variance + epsilon) * norm_weight[input] +
           (norm_bias != nullptr ? norm_bias[input] : 0);
  }
  TM_PORTABLE float finish(float sum, std::int64_t output) const {
    return activation(scale * (sum + (bias != nullptr ? bias[output] : 0)));
  }
  Cost cost() const {
    return {static_cast<double>(weight.bytes()),
            2.0 * static_cast<double>(x.rows * weight.rows * weight.cols)};
  }
};

void run_cpu(const Pool& op, ThreadPool& pool);
void run_cuda(const Pool& op, CudaStream& stream);
void run_cpu(const Dense& op, ThreadPool& pool);
void run_cuda(const Dense& op, CudaStream& stream);

}  // namespace tokenmill

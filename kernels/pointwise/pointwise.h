#pragma once

#include <cmath>

#include "kernels/common/op.h"
#include "kernels/common/operand.h"
#include "kernels/pointwise/activation.h"

// The ops that treat each value or each row alone.

namespace tokenmill {

enum class Formula : std::uint8_t {
  kScale,                // in * factor
  kActivate,             // activation(in)
  kSoftcap,              // factor * tanh(in / factor)
  kXielu,                // xielu(in)
  kAdd,                  // in + other
  kActivateAndMultiply,  // activation(in) * other
};

// The activation xIELU, whose coefficients each layer learns.
struct Xielu {
  float positive = 0.8F;
  float negative = 0.8F;
  float slope = 0.5F;
  float ceiling = -1e-6F;  // of the exponent

  TM_PORTABLE float operator()(float x) const {
    return slope * x + (x > 0 ? positive * x * x : negative * (expm1f(fminf(x, ceiling)) - x));
  }
};

// A formula of each value by itself, in FP32. No matrix is FP8, and `out` may be an input.
struct Pointwise {
  static constexpr const char* kName = "pointwise";
  Formula formula = Formula::kScale;
  Activation activation{};
  Matrix in{};     // [rows, cols]
  Matrix other{};  // [rows, cols], if the formula has it
  float factor = 1;
  Matrix out{};  // [rows, cols]
  Xielu xielu{};

  Cost cost() const { return {static_cast<double>(in.bytes() + other.bytes() + out.bytes()), 0}; }

  TM_PORTABLE float apply(float x, float y) const {
    if (formula == Formula::kScale) return x * factor;
    if (formula == Formula::kActivate) return activate(activation, x);
    if (formula == Formula::kActivateAndMultiply) return activate(activation, x) * y;
    if (formula == Formula::kXielu) return xielu(x);
    if (formula == Formula::kSoftcap) return factor * tanhf(x / factor);
    return x + y;
  }
};

// out[i] = table[ids[i]], or zeros for an id outside the table.
struct Embed {
  static constexpr const char* kName = "embed";
  Matrix table{};                     // [vocab, hidden]
  const std::int32_t* ids = nullptr;  // [rows]
  Matrix out{};                       // [rows, hidden]; no row of the table

  Cost cost() const { return {2.0 * static_cast<double>(out.bytes()), 0}; }
};

// Copies values between any two types: it casts, quantises, and widens FP8 by its scales. `out` may
// have any scaling but kBlock.
struct Convert {
  static constexpr const char* kName = "convert";
  Operand in{};   // [rows, cols]
  Operand out{};  // [rows, cols]

  Cost cost() const { return {static_cast<double>(in.values.bytes() + out.values.bytes()), 0}; }
};

// out = activate(gate, up), in FP32: SwiGLU, GeGLU and the like.
struct Glu {
  static constexpr const char* kName = "glu";
  Matrix gate_up{};  // [rows, 2 * width]: the gate's columns, then up's
  Operand out{};     // [rows, width], of the same type or FP8
  Activation activation{};

  Cost cost() const { return {static_cast<double>(gate_up.bytes() + out.values.bytes()), 0}; }
};

// Rounds a weight to FP8 with a scale per row. FP8's grid repeats at each power of two, so any
// scale from the least that fits to twice that is as fine as any other: each row takes the
// candidate that happens to leave it the least squared error.
struct QuantiseWeights {
  static constexpr const char* kName = "quantise_weights";
  static constexpr int kCandidates = 32;
  // With y = x * kSplitter, y - (y - x) is x rounded to FP8's four significant bits.
  static constexpr float kSplitter = (1 << 20) + 1;

  Matrix in{};    // [outputs, inputs], not FP8
  Operand out{};  // the same shape, with kRow

  TM_PORTABLE static float candidate(float largest, int index) {
    return largest / kFp8Max * (1 + static_cast<float>(index) / kCandidates);
  }
  Cost cost() const { return {static_cast<double>(in.bytes() + out.values.bytes()), 0}; }
};

// Uniform values in mean +- spread, keyed by (seed, row, column): the same on every device.
struct FillRandom {
  static constexpr const char* kName = "fill_random";
  Matrix out{};  // of any type
  std::uint64_t seed = 0;
  float mean = 0;
  float spread = 0;

  Cost cost() const { return {static_cast<double>(out.bytes()), 0}; }

  TM_PORTABLE std::uint64_t row_key(std::int64_t row) const {
    return mix_bits(mix_bits(seed) + static_cast<std::uint64_t>(row));
  }
  // Columns 4 * quad and the three after it, as odd multiples of 2^-16 between -1 and 1.
  TM_PORTABLE static void draw(std::uint64_t key, std::int64_t quad, float* units) {
    const std::uint64_t bits = mix_bits(key + 0x9e3779b97f4a7c15ULL * quad);
    for (int i = 0; i < 4; ++i) {
      units[i] =
          static_cast<float>(static_cast<int>(bits >> (16 * i) & 0xffff) * 2 - 0xffff) / 65536;
    }
  }
};

void validate(const Pointwise& op);
void run_cpu(const Pointwise& op, ThreadPool& pool);
void run_cuda(const Pointwise& op, CudaStream& stream);
void validate(const Embed& op);
void run_cpu(const Embed& op, ThreadPool& pool);
void run_cuda(const Embed& op, CudaStream& stream);
void validate(const Convert& op);
void run_cpu(const Convert& op, ThreadPool& pool);
void run_cuda(const Convert& op, CudaStream& stream);
void validate(const Glu& op);
void run_cpu(const Glu& op, ThreadPool& pool);
void run_cuda(const Glu& op, CudaStream& stream);
void validate(const QuantiseWeights& op);
void run_cpu(const QuantiseWeights& op, ThreadPool& pool);
void run_cuda(const QuantiseWeights& op, CudaStream& stream);
void run_cpu(const FillRandom& op, ThreadPool& pool);
void run_cuda(const FillRandom& op, CudaStream& stream);

}  // namespace tokenmill

#pragma once

#include <cmath>

#include "base/matrix.h"
#include "kernels/recurrent/plan.h"

// Mamba-2 and GDN are one recurrence. Each head has a state S, [value_dim,
// key_dim], and each token gives it a value v, a key k, a query q and four gates:
//
//   S *= exp(log_decay)
//   S += (write * v - erase * S k) k^T
//   out = read * S q + skip * v
//
// Mamba-2 calls v, k and q x, B and C, and never erases. GDN's gates also make its keys
// and queries unit vectors.

namespace tokenmill {

constexpr int kMaxScanKeyDim = 256;

struct ScanShape {
  int heads = 0;
  int groups = 0;     // consecutive heads share a key and a query; it divides `heads`
  int value_dim = 0;  // a multiple of 8
  int key_dim = 0;    // a multiple of 8, up to 256
  bool delta = false;

  TM_PORTABLE int group_heads() const { return heads / groups; }
  TM_PORTABLE int value_width() const { return heads * value_dim; }
  TM_PORTABLE int key_width() const { return groups * key_dim; }
  // A token's channels are its values, keys and queries, or for GDN the reverse.
  TM_PORTABLE int channels() const { return value_width() + 2 * key_width(); }
  TM_PORTABLE int first_value() const { return delta ? 2 * key_width() : 0; }
  TM_PORTABLE int first_key() const { return delta ? key_width() : value_width(); }
  TM_PORTABLE int first_query() const { return delta ? 0 : value_width() + key_width(); }
  TM_PORTABLE std::int64_t state_values() const { return std::int64_t{value_width()} * key_dim; }
};

struct alignas(16) Gates {
  float log_decay;  // never positive
  float write;
  float erase;
  float read;
};

// Each row's gates. A head's time step is softplus(step + its bias), within the limits.
struct MakeGates {
  static constexpr const char* kName = "scan_gates";
  ScanShape shape{};
  Matrix channels{};                 // [rows, shape.channels()]
  Matrix steps{};                    // [rows, heads], of that type or FP32
  Matrix strengths{};                // likewise, for GDN: their sigmoids are its beta
  const float* step_bias = nullptr;  // [heads]
  const float* log_rates = nullptr;  // [heads]: log_decay = -exp(this) * the time step
  float least_step = 0;
  float most_step = INFINITY;
  Gates* out = nullptr;  // [rows, heads]

  Cost cost() const { return {static_cast<double>(steps.rows * shape.heads * sizeof(Gates)), 0}; }

  // The last two are the sums of the squares of the head's key and query.
  TM_PORTABLE Gates of(int head, float step, float strength, float key, float query) const {
    constexpr float kEpsilon = 1e-6F;
    step += step_bias[head];
    if (step < 20) step = log1pf(expf(step));
    step = fminf(fmaxf(step, least_step), most_step);
    // Nothing survives this decay, and the bound keeps sums of many of them accurate.
    const float log_decay = fmaxf(-expf(log_rates[head]) * step, -100.0F);
    if (!shape.delta) return {log_decay, step, 0, 1};
    const float beta = 1 / (1 + expf(-strength));
    return {log_decay, beta / sqrtf(key + kEpsilon), beta / (key + kEpsilon),
            1 / sqrtf((query + kEpsilon) * static_cast<float>(shape.key_dim))};
  }
};

// Where in a page one layer's scan keeps its state.
struct ScanState {
  DType dtype = DType::kF32;
  int drafts = 0;               // the most that a span may have
  std::int64_t checkpoint = 0;  // [heads, value_dim, key_dim]
  std::int64_t ring = 0;        // per draft, its channels and then its gates
};

// Runs the recurrence over each span, from its checkpoint and in FP32. A deterministic stream
// rounds a 16-bit state after every token, so that no cut of a sequence changes it; others, when it
// is stored. Rows start at multiples of 16 bytes, and inert ones are left unwritten.
struct Scan {
  static constexpr const char* kName = "scan";
  Batch batch{};
  RecurrentPlan plan{};
  ScanShape shape{};
  Matrix channels{};             // [rows, shape.channels()]
  const Gates* gates = nullptr;  // [rows, heads]
  const float* skip = nullptr;   // [heads], or null
  ScanState state{};
  Matrix out{};  // [rows, shape.value_width()], of the channels' type

  Cost cost() const {
    const auto values = static_cast<double>(shape.state_values());
    return {2 * values * size_of(state.dtype) * batch.span_count +
                static_cast<double>(channels.bytes() + out.bytes()),
            (shape.delta ? 6 : 4) * values * batch.rows};
  }

  TM_PORTABLE static std::int64_t draft_bytes(const ScanShape& shape, DType dtype) {
    return std::int64_t{shape.channels()} * size_of(dtype) +
           shape.heads * std::int64_t{sizeof(Gates)};
  }

  struct Token {
    std::byte* channels;
    Gates* gates;
  };
  TM_PORTABLE Token draft(const RecurrentSpan& span, int index) const {
    std::byte* entry = span.page + state.ring + index * draft_bytes(shape, channels.dtype);
    return {entry, reinterpret_cast<Gates*>(entry + channels.cols * size_of(channels.dtype))};
  }
  // A span's token, from -replayed on.
  TM_PORTABLE Token token(const RecurrentSpan& span, int index) const {
    if (index < 0) return draft(span, span.replayed + index);
    const std::int64_t row = span.first_row + index;
    return {channels.at<std::byte>(row), const_cast<Gates*>(gates) + row * shape.heads};
  }
  TM_PORTABLE Matrix checkpoint_in(std::byte* page) const {
    return {page + state.checkpoint, state.dtype, shape.value_width(), shape.key_dim,
            shape.key_dim};
  }
};

void validate(const MakeGates& op);
void validate(const Scan& op);

void run_cpu(const MakeGates& op, ThreadPool& pool);
void run_cuda(const MakeGates& op, CudaStream& stream);
void run_cpu(const Scan& op, ThreadPool& pool);
void run_cuda(const Scan& op, CudaStream& stream);

}  // namespace tokenmill

#pragma once

#include "base/matrix.h"
#include "kernels/common/op.h"

// What vision towers need beside the ops of a layer. Both work in FP32, on any types but FP8.

namespace tokenmill {

// A row of `out` is a weighted sum of `taps` rows of `table`. It interpolates and it pools.
struct BlendRows {
  static constexpr const char* kName = "blend_rows";
  Matrix table{};  // [any, cols]
  int taps = 1;
  const std::int32_t* ids = nullptr;  // [rows, taps]; -1 is none. Null counts up from 0
  const float* weights = nullptr;     // [rows, taps]; null is ones
  float factor = 1;                   // of the sum
  bool adds = false;                  // to what `out` holds
  Matrix out{};                       // [rows, cols]

  TM_PORTABLE std::int64_t id_of(std::int64_t row, int tap) const {
    return ids != nullptr ? ids[row * taps + tap] : row * taps + tap;
  }
  TM_PORTABLE float weight_of(std::int64_t row, int tap) const {
    return weights != nullptr ? weights[row * taps + tap] : 1;
  }
  Cost cost() const { return {(taps + 1.0) * static_cast<double>(out.bytes()), 0}; }
};

// out = (clamp(in) - shift) * scale, where each step may be absent. `out` may be `in`.
struct AdjustColumns {
  static constexpr const char* kName = "adjust_columns";
  Matrix in{};                    // [rows, cols]
  const float* bounds = nullptr;  // the least and the greatest value
  const float* shift = nullptr;   // [cols]
  const float* scale = nullptr;   // [cols]
  Matrix out{};                   // [rows, cols]

  // NaN stays NaN.
  TM_PORTABLE float apply(float x, std::int64_t col) const {
    if (bounds != nullptr) x = x < bounds[0] ? bounds[0] : x > bounds[1] ? bounds[1] : x;
    if (shift != nullptr) x -= shift[col];
    return scale != nullptr ? x * scale[col] : x;
  }
  Cost cost() const { return {static_cast<double>(in.bytes() + out.bytes()), 0}; }
};

void run_cpu(const BlendRows& op, ThreadPool& pool);
void run_cuda(const BlendRows& op, CudaStream& stream);
void run_cpu(const AdjustColumns& op, ThreadPool& pool);
void run_cuda(const AdjustColumns& op, CudaStream& stream);

}  // namespace tokenmill

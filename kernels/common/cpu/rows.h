#pragma once

#include <algorithm>

#include "device/thread_pool.h"
#include "kernels/common/cpu/simd.h"
#include "kernels/common/operand.h"

// One row at a time in FP32: the steps that the CPU's linear ops are made of.

namespace tokenmill {

// The calling thread's own floats, aligned to a cache line. Each `Use` is a separate array, which
// the next call for that use may move.
enum class ScratchUse : std::uint8_t { kRow, kActivations, kWeights, kCount };
float* thread_floats(ScratchUse use, std::int64_t count);

// Widens a row and applies its scales.
void load_row(const Operand& in, std::int64_t row, float* values);

// Narrows or quantises a row, overwriting `values`. FP8 is rounded to `through` first.
void store_row(float* values, const Operand& out, std::int64_t row, DType through);

void round_values(float* values, std::int64_t count, DType dtype);

void add_values(float* values, const float* other, std::int64_t count);

template <class T>
float dot_product(const float* a, const T* b, std::int64_t count) {
  return simd::dispatch([=]<class V>() {
    V sums;
    for (std::int64_t i = 0; i < count; i += simd::kLanes) {
      sums =
          fma(simd::load_first<V>(a + i, count - i), simd::load_first<V>(b + i, count - i), sums);
    }
    return sum(sums);
  });
}

// The GELU of the error function, to within 4e-7 times the value.
void apply_gelu(float* values, std::int64_t count);

// gate = silu(gate) * up
void apply_swiglu(float* gate, const float* up, std::int64_t count);

// Calls `body(row, scratch)` for each row of `shape`, with room for two rows of floats and a
// vector's worth more.
template <class Body>
void for_each_matrix_row(const Matrix& shape, ThreadPool& pool, const Body& body) {
  if (shape.cols == 0) return;
  constexpr std::int64_t kValuesPerTask = 8192;
  const std::int64_t step = ceil_div(kValuesPerTask, shape.cols);
  pool.for_each(ceil_div(shape.rows, step), [&](std::int64_t task, int /*thread*/) {
    float* scratch = thread_floats(ScratchUse::kRow, 2 * shape.cols + simd::kLanes);
    const std::int64_t end = std::min((task + 1) * step, shape.rows);
    for (std::int64_t row = task * step; row < end; ++row) body(row, scratch);
  });
}

}  // namespace tokenmill

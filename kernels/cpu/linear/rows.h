#pragma once

#include "kernels/operand.h"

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

// gate = silu(gate) * up
void apply_swiglu(float* gate, const float* up, std::int64_t count);

}  // namespace tokenmill

#pragma once

#include "base/matrix.h"

namespace tokenmill {

constexpr int kScaleBlock = 128;

// Which values of an FP8 matrix share a scale. A scale multiplies the stored value.
enum class Scaling : std::uint8_t {
  kNone,    // not FP8
  kTensor,  // all: one static scale, which ops read and never write
  kRow,     // a row: [rows]
  kGroup,   // 128 columns of a row, for activations: [ceil(cols / 128), round_up(rows, 4)]
  kBlock,   // 128 x 128, for weights: [ceil(rows / 128), round_up(ceil(cols / 128), 4)]
};

// An input of a GEMM. An op that writes one with `kRow` or `kGroup` also writes its scales, as the
// largest magnitude over 448. An op with a 16-bit input rounds its result to that type before it
// quantises, so that it gives the same bits as the same op followed by `Convert`.
struct Operand {
  Matrix values{};
  Scaling scaling = Scaling::kNone;
  float* scales = nullptr;
};

TM_PORTABLE std::int64_t scale_count(Scaling scaling, std::int64_t rows, std::int64_t cols) {
  const std::int64_t groups = ceil_div(cols, kScaleBlock);
  if (scaling == Scaling::kBlock) return ceil_div(rows, kScaleBlock) * round_up(groups, 4);
  if (scaling == Scaling::kGroup) return groups * round_up(rows, 4);
  if (scaling == Scaling::kRow) return rows;
  return scaling == Scaling::kTensor ? 1 : 0;
}

// Where in `scales` the scale of one value is.
TM_PORTABLE std::int64_t scale_index(const Operand& operand, std::int64_t row, std::int64_t col) {
  const std::int64_t group = col / kScaleBlock;
  if (operand.scaling == Scaling::kBlock) {
    return row / kScaleBlock * round_up(ceil_div(operand.values.cols, kScaleBlock), 4) + group;
  }
  if (operand.scaling == Scaling::kGroup) return group * round_up(operand.values.rows, 4) + row;
  return operand.scaling == Scaling::kRow ? row : 0;
}

// What a value is multiplied by before it is rounded to FP8.
TM_PORTABLE float inverse_scale(float scale) { return scale > 1e-37F ? 1 / scale : 0; }

// Whether every row starts at a multiple of 16 bytes.
bool has_aligned_rows(const Matrix& matrix);
void require_aligned_rows(const Matrix& matrix, const char* op);
void require_matrix(const Matrix& matrix, std::int64_t rows, std::int64_t cols, DType dtype,
                    const char* op, const char* name);
// Throws unless an op can write `out` from rows of type `input`.
void require_activation(const Operand& out, std::int64_t rows, std::int64_t cols, DType input,
                        const char* op);
// Throws unless the operand is [rows, cols], and has scales exactly if it is FP8.
void require_operand(const Operand& operand, std::int64_t rows, std::int64_t cols, const char* op,
                     const char* name);

}  // namespace tokenmill

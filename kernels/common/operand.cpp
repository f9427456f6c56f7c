#include "kernels/common/operand.h"

#include "base/error.h"

namespace tokenmill {

bool has_aligned_rows(const Matrix& matrix) {
  const auto address = reinterpret_cast<std::uintptr_t>(matrix.data);
  return address % 16 == 0 && matrix.stride * size_of(matrix.dtype) % 16 == 0;
}

void require_aligned_rows(const Matrix& matrix, const char* op) {
  require(has_aligned_rows(matrix),
          "{}: the rows of a [{}, {}] matrix do not start at multiples of 16 bytes", op,
          matrix.rows, matrix.cols);
}

void require_matrix(const Matrix& matrix, std::int64_t rows, std::int64_t cols, DType dtype,
                    const char* op, const char* name) {
  require(matrix.rows == rows && matrix.cols == cols && matrix.dtype == dtype,
          "{}: {} is {} [{}, {}], not {} [{}, {}]", op, name, name_of(matrix.dtype), matrix.rows,
          matrix.cols, name_of(dtype), rows, cols);
}

void require_activation(const Operand& out, std::int64_t rows, std::int64_t cols, DType input,
                        const char* op) {
  require_operand(out, rows, cols, op, "out");
  require(input != DType::kFp8, "{}: the input cannot be FP8", op);
  require(out.values.dtype == input || out.values.dtype == DType::kFp8,
          "{}: out is {}, and the input is {}", op, name_of(out.values.dtype), name_of(input));
  require(out.scaling != Scaling::kBlock, "{}: out cannot have block scales", op);
}

void require_operand(const Operand& operand, std::int64_t rows, std::int64_t cols, const char* op,
                     const char* name) {
  require_matrix(operand.values, rows, cols, operand.values.dtype, op, name);
  const bool scaled = operand.scaling != Scaling::kNone;
  require(scaled == (operand.values.dtype == DType::kFp8),
          "{}: {} is {}; FP8 needs scales, and no other type has them", op, name,
          name_of(operand.values.dtype));
}

}  // namespace tokenmill

#pragma once

#include <cstddef>
#include <cstdint>

#include "base/dtype.h"

namespace tokenmill {

// A row-major view of device memory that it does not own. A vector is one row; no data is "absent".
struct Matrix {
  void* data = nullptr;
  DType dtype = DType::kF32;
  std::int64_t rows = 0;
  std::int64_t cols = 0;
  std::int64_t stride = cols;  // elements from one row to the next

  TM_PORTABLE bool present() const { return data != nullptr; }
  TM_PORTABLE std::int64_t bytes() const { return rows * cols * size_of(dtype); }

  template <class T = void>
  TM_PORTABLE T* at(std::int64_t row, std::int64_t col = 0) const {
    void* element = static_cast<std::byte*>(data) + (row * stride + col) * size_of(dtype);
    return static_cast<T*>(element);
  }
  TM_PORTABLE Matrix row_range(std::int64_t first, std::int64_t count) const {
    return {at(first), dtype, count, cols, stride};
  }
  TM_PORTABLE Matrix col_range(std::int64_t first, std::int64_t count) const {
    return {at(0, first), dtype, rows, count, stride};
  }
};

}  // namespace tokenmill

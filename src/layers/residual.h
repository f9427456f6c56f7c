#pragma once

#include "base/matrix.h"

namespace tokenmill {

struct RowChoice {
  const std::int32_t* rows = nullptr;  // [count], in device memory; -1 is padding
  std::int64_t count = 0;
};

// The residual stream, [rows, hidden]. Its value is sum + pending: an addition that no GEMM could
// make waits so that the next norm can make it in the same pass. All are kept memory of the step.
struct Residual {
  Matrix sum{};
  Matrix pending{};  // absent if nothing waits
  Matrix spare{};    // where layers take turns to write what will be pending
  // If set, nothing reads other rows after the last layer, which may then drop them once their keys
  // and values are cached. Row i of a narrowed stream is `wanted.rows[i]`.
  RowChoice wanted{};
  bool may_narrow = false;
  bool narrowed = false;

  // A norm must have read the stream since the last addition.
  void operator+=(const Matrix& update) { pending = update; }
};

}  // namespace tokenmill

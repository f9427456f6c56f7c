#pragma once

#include "base/matrix.h"

namespace tokenmill {

// The residual stream, [rows, hidden]. Its value is sum + pending: the last addition waits so that
// the next norm can make it in the same pass. Both are kept memory of the step.
struct Residual {
  Matrix sum{};
  Matrix pending{};  // absent if nothing waits

  // A norm must have read the stream since the last addition.
  void operator+=(const Matrix& update) { pending = update; }
};

}  // namespace tokenmill

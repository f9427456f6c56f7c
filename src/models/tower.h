#pragma once

#include "base/matrix.h"
#include "device/stream.h"
#include "tokenmill/segments.h"

namespace tokenmill {

// Turns patches into features. It is whole on each rank of the first stage, and owns its weights
// and the memory to run its largest input.
class Tower {
 public:
  virtual ~Tower() = default;

  virtual const TowerInfo& info() const = 0;
  // `content` holds patches that suit `info()`, in host memory, and may be freed on return. `out`
  // is [tokens, width] of the model's dtype. It is called between steps, outside any graph.
  virtual void run(const SegmentContent& content, const Matrix& out, Stream& stream) = 0;
};

}  // namespace tokenmill

#pragma once

#include "layers/step.h"
#include "tokenmill/segments.h"

namespace tokenmill {

// Turns patches into features. It is whole on each rank of the first stage.
class Tower {
 public:
  virtual ~Tower() = default;

  // What `run` takes of the arena for its largest input.
  virtual std::int64_t activation_bytes(Stream& stream) const = 0;
  // `content` holds patches that suit `ModelInfo::tower`, in host memory, and may be freed on
  // return. `out` is [tokens, width] of the model's dtype. It runs between steps, outside graphs.
  virtual void run(const SegmentContent& content, const Matrix& out, Stream& stream,
                   Arena arena) const = 0;
};

}  // namespace tokenmill

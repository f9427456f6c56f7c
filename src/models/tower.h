#pragma once

#include <span>

#include "layers/step.h"
#include "tokenmill/segments.h"

namespace tokenmill {

struct TowerInput {
  // Pixels or patches that suit `ModelInfo::tower`, in host memory.
  const SegmentContent* image = nullptr;
  Matrix out{};              // [tokens, width] of the model's dtype
  int adapter = -1;          // its slot
  int lora_rank_groups = 0;  // 0 without one
};

// Turns images into features. It is whole on each rank of the first stage.
class Tower {
 public:
  virtual ~Tower() = default;

  // What `run` takes of the arena for its largest input, with an adapter of that many groups.
  virtual std::int64_t activation_bytes(Stream& stream, int lora_rank_groups) const = 0;
  // The images may be freed on return. It runs between steps, outside graphs.
  virtual void run(std::span<const TowerInput> inputs, const AdapterTables& adapters,
                   Stream& stream, Arena arena) const = 0;
};

}  // namespace tokenmill

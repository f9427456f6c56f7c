#pragma once

#include <string>
#include <vector>

#include "checkpoint/transfer.h"
#include "kernels/operand.h"

namespace tokenmill {

// Neighbouring outputs of a layer that come from one stored module, which an adapter may change.
struct AdapterTarget {
  std::string module{};  // such as "model.layers.0.self_attn.q_proj"
  Slice inputs{};
  std::vector<Slice> outputs{};  // of the module, in the layer's order
  std::int64_t width = 0;        // of those together
  bool embedding = false;        // its inputs are token ids
  Operand weight{};              // the whole layer's, on the device
  std::int64_t first_row = 0;    // of that
};

}  // namespace tokenmill

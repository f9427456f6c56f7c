#pragma once

#include "checkpoint/linear_weights.h"
#include "kernels/q4/repack.h"

namespace tokenmill {

// A tensor of codes, scales or zero points; see `StoredQ4`.
struct StoredPlane {
  const StoredTensor* tensor = nullptr;
  bool transposed = false;
  Q4Packing packing = Q4Packing::kInputs;
};

// How a checkpoint holds a module in 4 bits. Dummy weights have no tensors.
struct PackedModule {
  Q4Format format{};  // as stored: the group has any size, and 0 is the whole row
  StoredPlane codes{};
  StoredPlane scales{};
  StoredPlane zeros{};
  int zero_offset = 0;     // as in `RepackQ4`
  float output_scale = 1;  // NVFP4's
  // The group of each input, or empty if each group is a run of inputs.
  std::vector<std::int32_t> groups{};

  bool present() const { return format.present(); }
};

// The module of this part, with its tensors checked. It is absent unless it has 4 bits.
PackedModule find_packed_module(const LinearSpec& spec, const LinearPart& part,
                                WeightLoader& loader);

inline std::int64_t stored_group_count(const Q4Format& format, std::int64_t inputs) {
  return format.group == 0 ? 1 : ceil_div(inputs, format.group);
}

}  // namespace tokenmill

#pragma once

#include <vector>

#include "kernels/q4/layout.h"

namespace tokenmill::q4 {

// Some rows of one expert of a weight, copied to the host as their device lays them out.
class HostRows {
 public:
  // `first` counts the outputs of all experts.
  HostRows(const Q4Weight& weight, std::int64_t first, std::int64_t count, Stream& stream);

  // The values of row `first + index`, in the order of the layer's inputs.
  void load(std::int64_t index, float* values) const;

 private:
  Q4Weight weight_;
  Layout layout_;
  DeviceKind device_;
  std::int64_t first_output_;  // of the expert
  int first_strip_ = 0;
  mutable std::vector<std::byte> strips_;  // from that one on, and after the last from strip 0
  std::vector<float> output_scales_;
  std::vector<std::int32_t> order_;
};

}  // namespace tokenmill::q4

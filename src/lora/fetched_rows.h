#pragma once

#include <optional>
#include <vector>

#include "device/stream.h"
#include "kernels/q4/host_rows.h"

namespace tokenmill {

// Some rows of a layer's weight, copied from the device to the host.
class FetchedRows {
 public:
  // Copies share one engine, so a step's results must never wait behind a long one.
  static std::int64_t most_rows(const Weight& weight) {
    constexpr std::int64_t kMostBytes = 2 << 20;
    return ceil_div(kMostBytes, weight.inputs * size_of(weight.format.element));
  }

  // The rows are one expert's.
  FetchedRows(const Weight& whole, std::int64_t first, std::int64_t count, Stream& stream);

  // Row `first + index`, dequantised and scaled.
  void load(std::int64_t index, float* values) const;

 private:
  Operand weight_;
  std::optional<q4::HostRows> packed_;  // in place of the rest
  std::int64_t first_;
  std::vector<std::byte> values_;
  std::vector<float> scales_;  // from the first row's first
};

}  // namespace tokenmill

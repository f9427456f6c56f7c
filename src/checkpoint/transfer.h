#pragma once

#include <vector>

#include "checkpoint/safetensors.h"
#include "checkpoint/upload.h"
#include "kernels/common/operand.h"

namespace tokenmill {

struct ScaleGrid;

// The part of one dimension of a tensor that this rank holds.
struct Slice {
  std::int64_t first = 0;
  std::int64_t count = 0;
  std::int64_t total = 0;

  static Slice whole(std::int64_t total) { return {0, total, total}; }
  bool is_whole() const { return count == total; }
};

// A rectangle of a stored matrix, and where it goes on the device.
struct Transfer {
  const StoredTensor* tensor = nullptr;
  Slice rows{};
  Slice cols{};
  // [rows.count, cols.count]. Values of the stored type are copied, and others converted.
  Operand out{};
  // The rectangle's scales on the device, for dequantising FP8.
  Scaling scaling = Scaling::kNone;
  float* scales = nullptr;
  bool round_to_fp8 = false;  // quantise each row and dequantise it again
  bool transposed = false;    // the tensor is [cols.total, rows.total]
  // A transposed tensor may be [stacked, cols.total, rows.total / stacked]. The rectangle then lies
  // within one of those matrices.
  int stacked = 1;
  int row_step = 1;  // it takes `rows.count` rows that lie so far apart
  // What shares a scale, if the checkpoint stores the tensor in FP8. An update may give it in a
  // wider type: `divisors`, in host memory, are then the whole tensor's new scales.
  Scaling stored_scaling = Scaling::kNone;
  const ScaleGrid* divisors = nullptr;
};

// Streams the rectangles to the device; see `run_uploads`.
void run_transfers(const std::vector<Transfer>& transfers, Device& device, Stream& stream,
                   std::int64_t upload_bytes = kUploadBytes);

}  // namespace tokenmill

#pragma once

#include <functional>
#include <vector>

#include "device/stream.h"
#include "device/thread_pool.h"
#include "kernels/common/weight.h"

namespace tokenmill {

// Rows of a layer's weight, and the update scale * up * down of them.
struct AdaptedRows {
  Weight weight{};  // on the device
  std::int64_t first = 0;
  Matrix down{};  // [rank, inputs] in FP32, on the host
  Matrix up{};    // [rows, rank], likewise
  float scale = 0;
  // May overwrite a stored row, counted from `first`, and must write those past the weight's last.
  std::function<void(std::int64_t row, float* values)> replace{};
};

// The Euclidean norm of each row with its update added, which DoRA divides by. It runs on the host,
// where it takes nothing from the steps of a GPU.
std::vector<double> adapted_norms(const AdaptedRows& rows, Stream& stream, ThreadPool& pool);
// The same for an embedding, whose weight is stored transposed: [inputs, rows], from row 0.
std::vector<double> adapted_embedding_norms(const AdaptedRows& rows, Stream& stream,
                                            ThreadPool& pool);

}  // namespace tokenmill

#pragma once

#include <cstring>

#include "base/matrix.h"
#include "kernels/common/batch.h"
#include "kernels/common/op.h"

// The ops that bring segments into a step.

namespace tokenmill {

// Gives each row of a segment its row of the table. Rows of both start at multiples of `kChunk`
// bytes, and have whole chunks.
struct CopySegmentRows {
  static constexpr const char* kName = "copy_segment_rows";
  static constexpr int kChunk = 16;
  const SegmentRow* rows = nullptr;  // [out.rows]
  Matrix table{};                    // of the type and width of `out`
  Matrix out{};
  bool clears = false;  // other rows become zeros, and otherwise stay

  Cost cost() const { return {2.0 * static_cast<double>(out.bytes()), 0}; }
  TM_PORTABLE int chunks() const {
    return static_cast<int>(out.cols * size_of(out.dtype) / kChunk);
  }
  TM_PORTABLE int items() const { return static_cast<int>(out.rows) * chunks(); }

  TM_PORTABLE void run_item(int item) const {
    const int row = item / chunks();
    const auto chunk_of = [&](const Matrix& matrix, int index) {
      return __builtin_assume_aligned(matrix.at<std::byte>(index) + item % chunks() * kChunk,
                                      kChunk);
    };
    if (rows[row].source >= 0) {
      memcpy(chunk_of(out, row), chunk_of(table, rows[row].source), kChunk);
    } else if (clears) {
      memset(chunk_of(out, row), 0, kChunk);
    }
  }
};

// The batch's token ids, with `token` on the rows of images.
struct ReplaceImageTokens {
  static constexpr const char* kName = "replace_image_tokens";
  Batch batch{};
  std::int32_t token = 0;
  std::int32_t* out = nullptr;  // [rows]

  TM_PORTABLE int items() const { return batch.rows; }
  TM_PORTABLE void run_item(int row) const {
    out[row] = batch.segment_rows[row].image_end > 0 ? token : batch.token_ids[row];
  }
};

void run_cpu(const CopySegmentRows& op, ThreadPool& pool);
void run_cuda(const CopySegmentRows& op, CudaStream& stream);
void run_cpu(const ReplaceImageTokens& op, ThreadPool& pool);
void run_cuda(const ReplaceImageTokens& op, CudaStream& stream);

}  // namespace tokenmill

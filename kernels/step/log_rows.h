#pragma once

#include <cstring>

#include "kernels/common/op.h"
#include "kernels/common/token_log.h"

namespace tokenmill {

// Copies each live row to its token's entry.
struct LogRows {
  static constexpr const char* kName = "log_rows";
  static constexpr int kPieceBytes = 16;
  Batch batch{};
  const std::byte* rows = nullptr;  // [batch.rows, row_bytes]
  int row_bytes = 0;                // a multiple of `kPieceBytes`
  TokenLog log{};

  TM_PORTABLE int items() const { return batch.rows * (row_bytes / kPieceBytes); }
  TM_PORTABLE void run_item(int item) const {
    const int pieces = row_bytes / kPieceBytes;
    const int row = item / pieces;
    if (batch.cache_index[row] < 0) return;
    std::byte* entry =
        log.entry<std::byte>(batch, batch.spans[batch.row_spans[row]], batch.cache_index[row]);
    memcpy(entry + item % pieces * kPieceBytes, rows + std::int64_t{item} * kPieceBytes,
           kPieceBytes);
  }
};

void run_cpu(const LogRows& op, ThreadPool& pool);
void run_cuda(const LogRows& op, CudaStream& stream);

}  // namespace tokenmill

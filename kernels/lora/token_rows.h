#pragma once

#include <limits>

#include "kernels/lora/lora.h"

// An adapter's own rows of an embedding or a head, which replace the model's or belong to tokens
// that it adds. As for low-rank updates, all that differs between adapters is in device memory.

namespace tokenmill {

// `AdapterEntry::rows` leads to `row_groups` of these, with their tokens in ascending order.
struct RowGroup {
  static constexpr std::int32_t kNoToken =
      std::numeric_limits<std::int32_t>::max();  // pads the last

  std::uint32_t values = 0;              // [8, width] in the pool
  std::int32_t tokens[kRankGroup] = {};  // counted from this rank's first
  float biases[kRankGroup] = {};         // of a head: what each has more than the model's
};

// Overwrites the embeddings of the tokens for which a row's adapter has its own.
struct ReplaceEmbeddings {
  static constexpr const char* kName = "lora_embedding_rows";
  AdapterTables tables{};
  int target = 0;
  Batch batch{};
  const std::int32_t* token_ids = nullptr;  // [rows], counted as in `RowGroup`; -1 is none
  Matrix out{};                             // [rows, width], of the adapters' type

  // Null if the model's stays.
  TM_PORTABLE const std::byte* source(int row) const {
    const AdapterEntry* entry = tables.entry_of_row(batch, row, target);
    if (entry == nullptr) return nullptr;
    const RowGroup* groups = tables.at<RowGroup>(entry->rows);
    for (int first = 0, end = entry->row_groups * kRankGroup; first < end;) {
      const int middle = first + (end - first) / 2;
      const RowGroup& group = groups[middle / kRankGroup];
      const int token = group.tokens[middle % kRankGroup];
      if (token == token_ids[row]) {
        return tables.at<std::byte>(group.values) +
               middle % kRankGroup * out.cols * size_of(out.dtype);
      }
      if (token < token_ids[row]) {
        first = middle + 1;
      } else {
        end = middle;
      }
    }
    return nullptr;
  }
};

// out[row, token] = x[row] . the adapter's own row + its bias, summed in FP32, for each token that
// has one.
struct ReplaceLogits {
  static constexpr const char* kName = "lora_head_rows";
  AdapterTables tables{};
  int target = 0;
  const AdapterTile* tiles = nullptr;
  int tile_count = 0;
  Matrix x{};    // [rows, width] of the adapters' type, laid out as for `Gemm`
  Matrix out{};  // [rows, this rank's tokens] in FP32
};

// Sets each row's logits to -infinity from the end of its vocabulary on.
struct BanAbsentTokens {
  static constexpr const char* kName = "lora_ban_tokens";
  AdapterTables tables{};
  int target = 0;  // the head
  Batch batch{};
  const std::int32_t* gather = nullptr;  // [rows], as in `PlanAdapters`
  int vocab = 0;                         // of the model
  Matrix logits{};                       // [rows, the largest vocabulary] in FP32

  TM_PORTABLE int vocab_of(int row) const {
    const AdapterEntry* entry = tables.entry_of_row(batch, gather[row], target);
    return entry != nullptr && entry->vocab > 0 ? entry->vocab : vocab;
  }
};

void validate(const ReplaceLogits& op);
void run_cpu(const ReplaceEmbeddings& op, ThreadPool& pool);
void run_cuda(const ReplaceEmbeddings& op, CudaStream& stream);
void run_cpu(const ReplaceLogits& op, ThreadPool& pool);
void run_cuda(const ReplaceLogits& op, CudaStream& stream);
void run_cpu(const BanAbsentTokens& op, ThreadPool& pool);
void run_cuda(const BanAbsentTokens& op, CudaStream& stream);

}  // namespace tokenmill

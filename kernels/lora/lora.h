#pragma once

#include <algorithm>

#include "base/matrix.h"
#include "kernels/common/batch.h"
#include "kernels/common/op.h"
#include "kernels/gemm/gemm.h"

// Low-rank updates, out += scale * up * down * x, with another adapter for each span. Which adapter
// a row has, its ranks and its addresses are all read from device memory, so one graph serves any
// mix. Rows without an adapter are never written.

namespace tokenmill {

constexpr int kRankGroup = 8;  // ranks are stored and multiplied this many at a time, zero-padded
constexpr int kMaxAdapterRank = 256;
constexpr int kAdapterUnit = 16;  // offsets in the pool count this many bytes

// One adapter's update of one target. In the directory a `RankGroup` for each group follows it.
struct AdapterEntry {
  static constexpr std::uint32_t kNoGains = ~0U;
  struct RankGroup {
    std::uint32_t down = 0;  // [8, inputs]; of an embedding, [tokens, 8]
    std::uint32_t up = 0;    // [outputs, 8]
  };

  std::int32_t groups = 0;  // 0 is no update
  float scale = 0;
  std::uint32_t gains = kNoGains;  // DoRA's factors, [outputs] in FP32
  // These are for an embedding or a head: see token_rows.h.
  std::int32_t row_groups = 0;
  std::uint32_t rows = 0;
  std::int32_t vocab = 0;  // if it is not the model's

  TM_PORTABLE static constexpr int bytes(int groups) {
    return static_cast<int>(sizeof(AdapterEntry) + groups * sizeof(RankGroup));
  }
  TM_PORTABLE const RankGroup& group(int index) const {
    return reinterpret_cast<const RankGroup*>(this + 1)[index];
  }
};

// The adapters on the device. Their weights have the activations' type.
struct AdapterTables {
  std::byte* pool = nullptr;
  std::byte* directory = nullptr;  // [slots, targets] entries, each with room for `max_groups`
  int targets = 0;
  int max_groups = 0;

  TM_PORTABLE const AdapterEntry& entry(int slot, int target) const {
    const std::int64_t index = std::int64_t{slot} * targets + target;
    return *reinterpret_cast<const AdapterEntry*>(directory +
                                                  index * AdapterEntry::bytes(max_groups));
  }
  // Null for a row without an adapter, and for -1.
  TM_PORTABLE const AdapterEntry* entry_of_row(const Batch& batch, int row, int target) const {
    const int span = row < 0 ? -1 : batch.row_spans[row];
    if (span < 0 || batch.spans[span].adapter < 0) return nullptr;
    return &entry(batch.spans[span].adapter, target);
  }
  template <class T = void>
  TM_PORTABLE T* at(std::uint32_t offset) const {
    return static_cast<T*>(static_cast<void*>(pool + std::int64_t{offset} * kAdapterUnit));
  }
};

// Consecutive rows with one adapter, which share each read of its weights.
struct AdapterTile {
  static constexpr int kRows = 16;
  std::int32_t first_row = 0;
  std::int32_t rows = 0;  // 0 for padding
  std::int32_t slot = 0;
};

// Lists, in any order, the tiles of the rows that have adapters, and then padding. None crosses a
// multiple of 16.
struct PlanAdapters {
  static constexpr const char* kName = "plan_adapters";
  Batch batch{};
  int rows = 0;
  // If set, row i is the batch's row `gather[i]`, or -1 for padding; a span's stay together.
  const std::int32_t* gather = nullptr;
  AdapterTile* tiles = nullptr;  // [tile_count()]

  TM_PORTABLE int tile_count() const {
    const int most = (rows + AdapterTile::kRows - 1) / AdapterTile::kRows + batch.span_count;
    return most < rows ? most : rows;
  }
  TM_PORTABLE int slot_of(int row) const {
    const int source = gather != nullptr ? gather[row] : row;
    const int span = source < 0 ? -1 : batch.row_spans[source];
    return span < 0 ? -1 : batch.spans[span].adapter;
  }
  // It has no rows unless a tile starts there.
  TM_PORTABLE AdapterTile tile_at(int row) const {
    const int slot = slot_of(row);
    if (slot < 0 || (row % AdapterTile::kRows != 0 && slot_of(row - 1) == slot)) return {};
    int end = row + 1;
    while (end < rows && end % AdapterTile::kRows != 0 && slot_of(end) == slot) ++end;
    return {row, end - row, slot};
  }
};

// Consecutive targets that read one input and write neighbouring columns, such as q, k and v.
struct TargetRange {
  static constexpr int kMost = 4;
  int first = 0;
  int count = 0;
  int columns[kMost + 1] = {};  // target i writes from `columns[i]` up to `columns[i + 1]`
};

// What the two halves of an update share.
struct LowRank {
  static constexpr int kMostSplits = 16;
  static constexpr int kMostSplitRows = 128;

  AdapterTables tables{};
  DType dtype = DType::kBF16;
  TargetRange targets{};
  const AdapterTile* tiles = nullptr;
  int tile_count = 0;
  int rows = 0;
  int groups = 0;  // no adapter of these tiles has more
  int splits = 1;  // partial sums over the inputs; 1 if deterministic, and for an embedding
  Matrix ranks{};  // [splits * rows, targets.count * groups * 8] in FP32: down * x

  // Few rows fill a GPU only if their inputs are cut up as well.
  static int splits_for(std::int64_t rows, std::int64_t inputs) {
    if (rows > kMostSplitRows) return 1;
    return static_cast<int>(std::clamp<std::int64_t>(inputs / 1024, 1, kMostSplits));
  }
  TM_PORTABLE float* ranks_of(int split, int row, int target) const {
    return ranks.at<float>(std::int64_t{split} * rows + row, target * groups * kRankGroup);
  }
};

// Writes `low.ranks`.
struct Shrink {
  static constexpr const char* kName = "lora_shrink";
  LowRank low{};
  Matrix x{};  // [rows, inputs] of `low.dtype`, laid out as for `Gemm`; absent for an embedding
  const std::int32_t* token_ids = nullptr;  // [rows], for an embedding; -1 gives zeros

  Cost cost() const { return {static_cast<double>(x.bytes()), 0}; }
};

// Two readers of the same rows, which a GPU may run side by side.
struct GemmAndShrink {
  static constexpr const char* kName = "gemm_and_shrink";
  Gemm gemm{};
  Shrink shrink{};

  Cost cost() const { return gemm.cost(); }
};

// out += scale * up * ranks, in FP32. With gains, out = gains * (that - bias) + bias.
struct Expand {
  static constexpr const char* kName = "lora_expand";
  LowRank low{};
  Matrix bias{};  // [1, outputs], which `out` includes; or absent
  Matrix out{};   // [rows, outputs], 16-bit or FP32

  Cost cost() const { return {2 * static_cast<double>(out.bytes()), 0}; }
};

void validate(const Shrink& op);
void validate(const Expand& op);
void run_cpu(const PlanAdapters& op, ThreadPool& pool);
void run_cuda(const PlanAdapters& op, CudaStream& stream);
void run_cpu(const Shrink& op, ThreadPool& pool);
void run_cuda(const Shrink& op, CudaStream& stream);
inline void run_cpu(const GemmAndShrink& op, ThreadPool& pool) {
  run_cpu(op.gemm, pool);
  run_cpu(op.shrink, pool);
}
void run_cuda(const GemmAndShrink& op, CudaStream& stream);
void run_cpu(const Expand& op, ThreadPool& pool);
void run_cuda(const Expand& op, CudaStream& stream);

}  // namespace tokenmill

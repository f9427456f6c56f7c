#pragma once

// The query heads that share a KV head are packed together: "row" r of a span is head r % group of
// its token r / group. Two kernels divide the spans between them:
//
// - The split-KV kernel runs anything. An item is up to 64 rows of a span, a unit is an item at one
//   KV head, and a tile is 64 positions of a unit. All tiles of the step form one line, each as
//   long as its arithmetic, and each block takes the tiles that start in an equal stretch of it. So
//   a long unit is split and a short one is not.
// - On Hopper, the prefill kernel takes wide spans, 128 rows at a time and unsplit.
//
// One is bound by memory and the other by arithmetic, so they run side by side, each on its share
// of the SMs, unless that would take longer than in turn.
//
// Heads of 512 fit neither as they are. In the split-KV kernel an item then has 16 rows, and each
// warp a quarter of the head. In the prefill kernel a task has half of the values.
//
// A step of few rows and short contexts goes to a third, in sm90/short_kv.cu, which needs no plan.
// A deterministic stream runs only the split-KV kernel, on unsplit items of 16 rows. Which warp
// adds a key, and when, then depends on nothing but the key's position.

#include <cstdint>

#include "device/cuda/cuda_stream.h"
#include "kernels/attention/attention.h"

namespace tokenmill::attention {

constexpr int kItemRows = 64;
constexpr int kTileShift = 6;
constexpr int kTileTokens = 1 << kTileShift;
// Merging through global memory takes about as long as this many tiles, so such units stay whole.
constexpr int kWholeTiles = 6;
constexpr int kPrefillRows = 128;

// Tasks of the prefill kernel that share the same queries and keys.
TM_PORTABLE constexpr int value_parts(int head_dim) { return head_dim > kMaxPlainHeadDim ? 2 : 1; }
// Of `sliding_map`: the largest power of two that divides the offset of every row of KV.
TM_PORTABLE int line_bytes(int row_bytes) {
  const int both = row_bytes | kStateAlignment;
  return both & -both;
}

// Divides by the group size without a division. Exact while row * size is below 2^31.
struct Group {
  int size = 1;
  std::uint32_t reciprocal = 0;  // 2^31 / size, rounded up

  TM_PORTABLE int token(int row) const {
    return static_cast<int>(std::uint64_t{2U * row} * reciprocal >> 32);
  }
};

// Rows `first` to `first + count - 1` of a span.
struct alignas(16) RowRange {
  int batch_row = 0;  // of the span's first token
  int start = 0;      // the cache index of that token
  int first = 0;
  int count = 0;

  TM_PORTABLE int cache_index(const Group& group, int row) const {
    return start + group.token(first + row);
  }
  // The first cache index that any of the rows attends to.
  TM_PORTABLE int begin(const Group& group, Visibility visibility) const {
    return visibility.begin(cache_index(group, 0));
  }
};

// The warps share out 1 << row_shift groups of 16 rows, and a tile has that length in the line.
TM_PORTABLE int row_shift_of(const RowRange& rows) {
  return rows.count > 32 ? 2 : (rows.count > 16 ? 1 : 0);
}

// In the line. A wide unit ends with an empty tile, for the cost of starting and ending it.
TM_PORTABLE int unit_length(const RowRange& rows, int tiles) {
  return (tiles + (rows.count > 16 ? 1 : 0)) << row_shift_of(rows);
}

struct WorkItem {
  RowRange rows{};
  std::int64_t first_tile = 0;  // its place in the line; the greatest value ends the list
  int table = 0;
  int sole = 0;  // no other item reads its span's KV
};

// A span has one of these, all alike, for each 128 of its rows.
struct PrefillWorkItem {
  RowRange rows{};  // the whole span
  int table = 0;
  int first_item = 0;
  int heads_together = 0;  // KV heads that fit L2 at once; divides `kv_heads`
};

struct PlanHeader {
  std::int64_t quota = 0;  // of the line, per block
  bool fits_l2 = false;    // all the split-KV kernel's KV
  int prefill_tasks = 0;   // prefill items times KV heads, times `value_parts`
  int prefill_sms = 0;     // the prefill kernel's other blocks end at once
  // The counters here and in `Plan::arrivals` wrap to 0 with their last use, for the next layer.
  unsigned next_prefill_task = 0;
};

// The workspace. A block splits at most two units: one that it continues and one that it begins.
struct Plan {
  PlanHeader* header = nullptr;
  int* first_items = nullptr;    // [blocks]; -1 for a block with nothing to do
  unsigned* arrivals = nullptr;  // [blocks]: finished parts of the unit that a block begins
  WorkItem* items = nullptr;
  PrefillWorkItem* prefill_items = nullptr;
  int* ends = nullptr;        // [batch rows]: `bidirectional_end`; null if all rows are causal
  float* partials = nullptr;  // [blocks, 2, partial_rows, head_dim + 4]: outputs, peak, total
  std::int64_t bytes = 0;
  int blocks = 0;
  int partial_rows = 0;
  int prefill_blocks = 0;  // 0 if the prefill kernel takes no span
  int item_rows = kItemRows;
  int whole_tiles = kWholeTiles;

  // The cache index after the last that a row attends to. `row` may lie past the range.
  TM_PORTABLE int end(const RowRange& rows, const Group& group, int row) const {
    if (ends == nullptr) return Visibility::end(rows.cache_index(group, row));
    return ends[rows.batch_row + group.token(rows.first + (row < rows.count ? row : 0))];
  }
  // The same for any of the rows.
  TM_PORTABLE int end(const RowRange& rows, const Group& group) const {
    return end(rows, group, rows.count - 1);
  }
};

Plan lay_out_plan(const PlanAttention& op, const CudaStream& stream);
Group group_of(const AttentionShape& shape);

// What all the kernels are given.
struct Problem {
  Plan plan{};
  AttentionShape shape{};
  Group group{};
  int page_shift = 0;
  const std::uint32_t* page_tables = nullptr;
  const std::byte* layer = nullptr;  // the pool, moved on to this layer's part of a page
  Matrix queries{};
  Operand out{};
  float score_scale = 0;  // to base-2 logits
  float value_scale = 0;  // of the cache
  ScoreRules rules{};
  float cap_scale = 0;    // under a soft cap, a score is first the tanh of itself times this
  float slope_scale = 0;  // from ALiBi's slopes to scores

  // The query head of a span's row.
  TM_PORTABLE int head(const RowRange& rows, int row, int kv_head) const {
    return (kv_head - group.token(rows.first + row)) * group.size + rows.first + row;
  }

  TM_PORTABLE float slope(const RowRange& rows, int row, int kv_head) const {
    return rules.slopes[head(rows, row, kv_head)] * slope_scale;
  }

  // The element of `matrix` at which a span's row begins.
  TM_PORTABLE std::int64_t element(const Matrix& matrix, const RowRange& rows, int row,
                                   int kv_head) const {
    return (rows.batch_row + group.token(rows.first + row)) * matrix.stride +
           std::int64_t{head(rows, row, kv_head)} * shape.head_dim;
  }

  // Whether `out` has a scale for each head, and where that row's is.
  template <int kDim>
  TM_PORTABLE bool scales_heads() const {
    return kDim == kScaleBlock && out.scaling == Scaling::kGroup;
  }
  TM_PORTABLE float* group_scale(const RowRange& rows, int row, int kv_head) const {
    return out.scales + head(rows, row, kv_head) * round_up(out.values.rows, 4) + rows.batch_row +
           group.token(rows.first + row);
  }

  // Bytes from `layer` to a position's keys, or its values if `part` is `kv_heads` more.
  TM_PORTABLE std::int64_t kv_offset(int table, int part, int cache_index, int row_bytes) const {
    const int line = (part << page_shift) + (cache_index & ((1 << page_shift) - 1));
    return std::int64_t{page_tables[table + (cache_index >> page_shift)]} * kStateAlignment +
           std::int64_t{line} * row_bytes;
  }
};

bool suits_short_kv(const Batch& batch, const AttentionShape& shape, const CudaStream& stream);
void launch_short_kv(const Problem& problem, const PagedAttention& op, CudaStream& stream);
void launch_split_kv(const Problem& problem, const PagedAttention& op, CudaStream& stream);
void launch_prompts(const Problem& problem, const PagedAttention& op, CudaStream& stream);

}  // namespace tokenmill::attention

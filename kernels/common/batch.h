#pragma once

#include <cstddef>
#include <cstdint>

#include "base/portable.h"
#include "plan/segment_row.h"
#include "plan/state_layout.h"
#include "plan/wide_spans.h"

namespace tokenmill {

// Consecutive tokens of one sequence, as the device resolved them for this step. A prompt chunk, a
// decode and a draft check differ only in these numbers.
struct BatchSpan {
  std::int32_t first_row = 0;  // ascending over the spans that have tokens
  std::int32_t tokens = 0;     // live rows; 0 for padding and for a sequence that has ended
  std::int32_t start = 0;      // the cache index of the first; earlier ones are in the cache
  std::int32_t certain = 0;    // leading tokens that are not drafts
  std::int32_t slot = 0;
  std::int32_t adapter = -1;
  // If positive: on reaching this position, copy fixed state to the second page of its table.
  std::int32_t snapshot_at = 0;
  // Per kind, the index in `Batch::page_tables` of the entry for block 0. Only entries for blocks
  // that the span's tokens may read or write exist: those behind a window do not.
  std::int32_t table[kMaxStateKinds] = {};
  std::int32_t long_rope = 0;  // its sequence has outgrown LongRoPE's short context
};

// One step as kernels see it. The counts are padded bounds that a graph freezes; the truth is in
// device memory. Rows outside every span are inert: they may hold anything, NaN included, and must
// reach no live row and no cache. Cache bytes past a sequence's end may hold anything too.
struct Batch {
  int rows = 0;
  int span_count = 0;
  int max_span_tokens = 0;                  // no span is wider
  int page_shift = 0;                       // a page holds 1 << page_shift tokens
  const BatchSpan* spans = nullptr;         // [span_count]
  const std::int32_t* token_ids = nullptr;  // [rows]; 0 on inert rows
  // A row is placed in three ways, each [rows] and -1 on inert rows. For plain text they are one
  // array. What a row attends to is a fourth matter: see `Visibility`.
  const std::int32_t* positions = nullptr;       // in its sequence
  const std::int32_t* cache_index = nullptr;     // where its state goes; consecutive within a span
  const std::int32_t* rope_positions = nullptr;  // what RoPE rotates it by
  const std::int32_t* row_spans = nullptr;       // [rows]; -1 on inert rows
  const std::uint32_t* page_tables = nullptr;    // page addresses in `kStateAlignment` bytes
  std::byte* pool = nullptr;
  std::int64_t pool_bytes = 0;
  WideSpans wide{};
  bool short_contexts = false;  // see `StepShape`; it changes only the speed
  // For profiles alone: positions read, and (query, key) pairs, summed over the spans.
  double context_tokens = 0;
  double attended_pairs = 0;
  const SegmentRow* segment_rows = nullptr;  // [rows]; null in a step without segments

  void set_positions(const std::int32_t* all) { positions = cache_index = rope_positions = all; }
  // On one of M-RoPE's axes, which agree for text. It is negative only on inert rows.
  TM_PORTABLE int rope_position(std::int64_t row, int axis) const {
    const bool own = segment_rows != nullptr && segment_rows[row].rope[0] >= 0;
    return own ? segment_rows[row].rope[axis] : rope_positions[row];
  }
  TM_PORTABLE int page_tokens() const { return 1 << page_shift; }

  // Bytes from `pool` to a layer's part of a block. Fixed state is block 0.
  TM_PORTABLE std::int64_t page_offset(const BatchSpan& span, StateRef state, int block) const {
    return std::int64_t{page_tables[span.table[state.kind] + block]} * kStateAlignment +
           state.offset;
  }
  template <class T>
  TM_PORTABLE T* page(const BatchSpan& span, StateRef state, int block) const {
    return reinterpret_cast<T*>(pool + page_offset(span, state, block));
  }
  // The token at a position, up to the end of the span, drafts included.
  TM_PORTABLE std::int32_t& history(const BatchSpan& span, int position) const {
    return page<std::int32_t>(span, StateRef{},
                              position >> page_shift)[position & (page_tokens() - 1)];
  }
};

}  // namespace tokenmill

#pragma once

#include <array>
#include <vector>

#include "plan/beams.h"
#include "plan/sampling_settings.h"
#include "plan/segment_row.h"
#include "plan/slab_layout.h"
#include "tokenmill/encoder.h"
#include "tokenmill/segments.h"

namespace tokenmill {

// The one unit of work: consecutive tokens of one slot. Its last `scored + sampled` tokens need
// logits. Its record in the step's results is a `SpanRecord`, then a record per such row.
struct Span {
  static constexpr std::int32_t kOnDevice = -1;

  std::int32_t slot = 0;
  std::int32_t tokens = 0;  // from the device, at most this many: the newest token and its drafts
  std::int32_t start = kOnDevice;  // the first position, if the host supplies the tokens
  // Then, where they are in `StepPlan::tokens`. Unless the span samples, the next one follows them.
  std::int32_t input = 0;
  std::int32_t scored = 0;   // rows whose next token is known, and only scored
  std::int32_t sampled = 0;  // rows after those, whose next token is chosen
  RowFormat scored_format{};
  RowFormat sampled_format{};
  std::int32_t adapter = -1;
  std::int32_t setup = -1;  // its `SlotSetup`, in the sequence's first span
  std::int32_t snapshot_at = 0;
  std::int32_t first_row = 0;
  std::int32_t first_logit = 0;
  std::int32_t first_mask = -1;  // one mask per sampled row, if it is constrained
  std::int32_t record = 0;
  // Unless negative, its record ends with the `OutputLayout` entries of this many positions before
  // its own, and of its own.
  std::int32_t output_backlog = -1;
  std::int32_t draft_end = 0;  // a drafter may write its own state at positions below this
  // Per kind, the index in `StepPlan::pages` that block 0 would have.
  std::int32_t table[kMaxStateKinds] = {};
  std::int32_t long_rope = 0;    // see `BatchSpan`
  std::int32_t rope_offset = 0;  // with M-RoPE, from a position to its RoPE position, at its end
  std::int32_t beam = -1;        // in `StepPlan::beams`, if it is one of a `BeamGroup`'s spans

  constexpr int row_record(int row, int vocab) const;
  constexpr int output_record(int vocab) const { return row_record(scored + sampled, vocab); }
};

struct SpanRecord {
  static constexpr int kWords = 2 + kMaxDrafts;
  std::int32_t accepted;  // sampled rows whose tokens count; 0 if the sequence had ended
  std::int32_t draft_count;
  std::int32_t drafts[kMaxDrafts];  // what the slot's next span will check
};

constexpr int Span::row_record(int row, int vocab) const {
  const int before = row < scored ? row : scored;
  return record + SpanRecord::kWords + before * scored_format.words(vocab) +
         (row - before) * sampled_format.words(vocab);
}

// Starts a slot afresh, and copies its lists from `StepPlan::lists` to the list heap.
struct SlotSetup {
  SamplingSettings settings{};
  ListRef uploaded{};
  ListRef heap{};  // empty if another choice has put them there
};

// Within the device's pool, before the step's forward pass.
struct PageCopy {
  std::int32_t slot = 0;  // whose page `to` is
  std::int32_t kind = 0;
  PageId from = kNoPage;
  PageId to = kNoPage;
};

// Between the device's pool and the host's, beside the step. No step in flight writes either page.
struct PageTransfer {
  std::int32_t kind = 0;
  PageId device = kNoPage;
  PageId host = kNoPage;
};

// The draft pool is a ring on the device that holds the tokens of recently ended sequences.
struct PoolEntry {
  static constexpr int kCapacity = 1 << 16;
  std::int32_t token = -1;
  std::int32_t scope = -1;  // as in `SamplingSettings`; -1 parts one sequence from the next
};

struct PoolUpdate {
  ListRef added{};  // entries, in `StepPlan::lists`
  // All entries so far, those included. Once the ring is full, whole turns of it may be left out.
  std::int32_t written = 0;
};

struct StepTotals {
  std::int32_t rows = 0;
  std::int32_t logit_rows = 0;
  std::int32_t mask_rows = 0;
  std::int32_t max_span_tokens = 0;
  std::int32_t result_words = 0;
  std::int32_t host_work = 0;         // spans that the host must see to before they are sampled
  std::int32_t drafts = 0;            // the most that each sequence proposes for its next step
  std::int32_t lora_rank_groups = 0;  // the most of any span's adapter; 0 if none has one
  PoolUpdate pool{};
  std::int64_t context_tokens = 0;  // see `Batch`
  std::int64_t attended_pairs = 0;
};

struct TowerAdapter {
  int slot = -1;
  int rank_groups = 0;  // 0 if there is none
};

struct TowerRun {
  std::shared_ptr<const SegmentContent> image{};
  int first_row = 0;  // where its features go in the segment table
  TowerAdapter adapter{};
};

// The segment table is on the device, with `StepLimits::segment_width` columns. Its first
// `StepLimits::rows` rows are for what a step brings from the host, and the rest keep features.
struct StepSegments {
  std::vector<SegmentRow> rows{};      // one for each of the step's, or none if no segment is in it
  std::vector<float> given{};          // the table's first rows
  std::vector<TowerRun> tower_runs{};  // before the forward pass
};

// All that a rank needs to run one step: plain data that round-trips through bytes.
struct StepPlan {
  StepTotals totals{};
  std::vector<Span> spans{};
  // An encoder has more after each span's: its first pooled position, then each token's type.
  std::vector<std::int32_t> tokens{};
  std::array<std::vector<PageId>, kMaxStateKinds> pages{};
  std::vector<SlotSetup> setups{};
  std::vector<std::int32_t> lists{};
  std::vector<PageCopy> copies{};
  std::vector<PageTransfer> offloads{};
  std::vector<PageTransfer> onboards{};
  StepSegments segments{};
  std::vector<BeamGroup> beam_groups{};
  std::vector<PlannedBeam> beams{};

  bool empty() const {
    return spans.empty() && copies.empty() && offloads.empty() && onboards.empty();
  }
};

// What a plan may hold: the scheduler keeps to it, and the runner's buffers are this large.
struct StepLimits {
  int vocab = 0;  // with room for the tokens that adapters add; of an encoder, its output's width
  int slots = 0;
  int rows = 0;
  int logit_rows = 0;
  int returned_rows = 0;  // of those, rows whose logits go to the host
  int table_entries = 0;
  int upload_list_words = 0;
  int heap_words = 0;
  int output_words = 0;    // per position
  int output_backlog = 0;  // of all spans together
  bool encodes = false;
  bool whole_inputs = false;  // no span is a part of one
  int segment_width = 0;
  int feature_rows = 0;  // of the segment table, for the tower's features
  int beam_width = 1;

  // `longest` is the most tokens in a sequence.
  static StepLimits derive(int vocab, int slots, int rows, int longest, const SlabLayout& layout);
  void allow_outputs(int words, int longest);
  void allow_encodings(const EncoderInfo& encoder, int longest);
  void allow_beams(int width, int longest, const SlabLayout& layout);
  // A beam may have one of allowed tokens and one of endings.
  int mask_rows() const { return beam_width > 1 ? 2 * logit_rows : logit_rows; }
  int result_words() const;
};

// The most words that a request's stop tokens and bad sequences may take together.
constexpr int kMaxListWords = 1 << 17;
// The list heap begins with this many words for each slot, so short lists never wait for room.
constexpr int kSlotListWords = 256;

}  // namespace tokenmill

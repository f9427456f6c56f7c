#pragma once

#include <span>
#include <vector>

#include "cache/block_key.h"
#include "plan/segment_row.h"

namespace tokenmill {

// A segment that has been checked, with what follows from the model.
struct PromptSegment {
  int begin = 0;
  int end = 0;
  std::shared_ptr<const SegmentContent> content{};
  Sha256 digest{};
  bool whole = false;  // a chunk that reaches into it must reach its end
  // An image under M-RoPE has its extent in tokens here. Any other segment is placed like text.
  std::optional<PatchGrid> rope_grid{};
};

// The segments of one prompt, in order. With M-RoPE, an image takes fewer RoPE positions than it
// has tokens, so later ones are offset.
class PromptSegments {
 public:
  PromptSegments() = default;
  explicit PromptSegments(std::vector<PromptSegment> segments);

  std::span<const SegmentKey> keys() const { return keys_; }
  // Those with a position in [begin, end).
  std::span<const PromptSegment> within(int begin, int end) const;
  // The segment that a chunk must not cut by ending here, or null.
  const PromptSegment* cut_at(int end) const;

  // From a position of text to its RoPE position; inside an image, from that of its first token.
  int rope_offset(int position) const;
  // Gives each position from `begin` on its RoPE positions, if the prompt has any that are offset.
  void place(int begin, std::span<SegmentRow> rows) const;

 private:
  std::vector<PromptSegment> segments_;
  std::vector<SegmentKey> keys_;
  std::vector<int> rope_offsets_;  // after each segment; empty unless one has a `rope_grid`
};

}  // namespace tokenmill

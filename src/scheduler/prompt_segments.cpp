#include "scheduler/prompt_segments.h"

namespace tokenmill {
namespace {

// In FP32, as transformers has it.
int time_of_frame(const PromptSegment& segment, int frame) {
  return static_cast<int>(static_cast<float>(frame) * segment.content->frame_step);
}

}  // namespace

PromptSegments::PromptSegments(std::vector<PromptSegment> segments)
    : segments_(std::move(segments)) {
  bool moves = false;
  int offset = 0;
  for (const PromptSegment& segment : segments_) {
    keys_.push_back({segment.begin, segment.digest});
    if (const std::optional<PatchGrid>& grid = segment.rope_grid) {
      const int taken =
          std::max({time_of_frame(segment, grid->frames - 1) + 1, grid->rows, grid->columns});
      offset += taken - (segment.end - segment.begin);
      moves = true;
    }
    rope_offsets_.push_back(offset);
  }
  if (!moves) rope_offsets_.clear();
}

std::span<const PromptSegment> PromptSegments::within(int begin, int end) const {
  const auto first = std::ranges::upper_bound(segments_, begin, {}, &PromptSegment::end);
  return {first, std::ranges::lower_bound(first, segments_.end(), end, {}, &PromptSegment::begin)};
}

const PromptSegment* PromptSegments::cut_at(int end) const {
  const std::span<const PromptSegment> around = within(end, end);
  return !around.empty() && around.front().whole ? around.data() : nullptr;
}

int PromptSegments::rope_offset(int position) const {
  if (rope_offsets_.empty()) return 0;
  const auto passed =
      std::ranges::upper_bound(segments_, position, {}, &PromptSegment::end) - segments_.begin();
  return passed > 0 ? rope_offsets_[passed - 1] : 0;
}

void PromptSegments::place(int begin, std::span<SegmentRow> rows) const {
  if (rope_offsets_.empty()) return;
  const int end = begin + static_cast<int>(rows.size());
  for (int position = begin; position < end; ++position) {
    std::ranges::fill(rows[position - begin].rope, position + rope_offset(position));
  }
  for (const PromptSegment& segment : within(begin, end)) {
    if (!segment.rope_grid) continue;
    const PatchGrid& grid = *segment.rope_grid;
    const int first = segment.begin + rope_offset(segment.begin);
    for (int at = std::max(begin, segment.begin); at < std::min(end, segment.end); ++at) {
      const int line = (at - segment.begin) / grid.columns;
      std::int32_t* rope = rows[at - begin].rope;
      rope[0] = first + time_of_frame(segment, line / grid.rows);
      rope[1] = first + line % grid.rows;
      rope[2] = first + (at - segment.begin) % grid.columns;
    }
  }
}

}  // namespace tokenmill

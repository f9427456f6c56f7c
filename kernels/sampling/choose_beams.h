#pragma once

#include "kernels/sampling/sample_rules.h"
#include "kernels/step/fork_beams.h"

namespace tokenmill {

// A token with its score. A list of them is best first, then by id, and ends early at a token of
// -1.
struct BeamCandidate {
  std::int32_t token = -1;
  float score = 0;
};

// After `Sample`: one step of each group's search, which is that of transformers.
//
// A token's score is its log-probability after bias, penalties, bans and the mask, and is not
// normalised again. Continuations are ordered by their sums of scores, plus the diversity rate
// times the parent's rank; ties go to the better parent. The best `width` that do not end go on,
// each in its parent's slot if it is the first to continue that. Stop tokens and those of a beam's
// `endings` end it.
struct ChooseBeams {
  static constexpr const char* kName = "choose_beams";
  Sample sample{};  // its workspace, and the beams' rows of its logits, are overwritten
  BeamMemory memory{};
  int max_width = 0;
  // [spans, 2, max_width]: those that go on, then those that end.
  BeamCandidate* candidates = nullptr;
  float* shifts = nullptr;  // [spans]: what is left of a row of logits, less this, is log-softmax
  std::uint32_t* bitmaps = nullptr;  // `bitmap_words`, for a GPU

  static std::int64_t bitmap_words(int vocab) {
    return std::int64_t{2} * sampling::kMaxCudaLanes * ceil_div(vocab, 32);
  }

  // The beam that a row of logits is for, or null.
  TM_PORTABLE const PlannedBeam* beam_of(const LogitRow& row) const {
    if (row.span < 0 || row.given >= 0 || memory.step.planned(row.span).beam < 0) return nullptr;
    return &memory.planned(memory.step.planned(row.span).beam);
  }
  TM_PORTABLE BeamCandidate* list(int span, int ends) const {
    return candidates + (std::int64_t{2} * span + ends) * max_width;
  }
  TM_PORTABLE const std::uint32_t* mask(int row) const {
    return row < 0 ? nullptr : sample.masks + row * ceil_div(sample.logits.cols, 32);
  }
  // Whether a group's choices need `logprob` and `token_rank`, which come from this row.
  TM_PORTABLE bool reports(const BeamGroup& group) const {
    return group.width > 0 && memory.step.planned(group.first_span).sampled_format.top >= 0;
  }
  TM_PORTABLE const float* row_of(const BeamGroup& group, int number) const {
    const Span& span = memory.step.planned(group.first_span + number);
    return sample.logits.at<float>(span.first_logit + span.scored);
  }
};

void run_cpu(const ChooseBeams& op, ThreadPool& pool);
void run_cuda(const ChooseBeams& op, CudaStream& stream);

}  // namespace tokenmill

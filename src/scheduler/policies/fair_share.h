#pragma once

#include <algorithm>
#include <map>
#include <vector>

#include "scheduler/request_state.h"

namespace tokenmill {

// On a CPU a step takes as long as it has rows, so a request with a hundred choices would slow
// every other a hundredfold. While others run, such wide requests together get as many spans as
// those. Alone, each gets few enough that a new request soon finds the step ended.
class FairShare {
 public:
  explicit FairShare(bool enabled) : enabled_(enabled), applies_(enabled) {}

  bool limits(const Job& job) const { return applies_ && job.open >= kWide; }

  // The next plan may read this job's prompt.
  void note_prompt(const Job& job) { narrow_prompts_ |= job.open < kWide; }
  // Once the other jobs' generating sequences have their spans. Wide jobs' prompts get as many
  // more.
  void divide(int narrow_spans) {
    shared_ = narrow_spans > 0 || narrow_prompts_;
    share_ = shared_ ? std::max(narrow_spans, 1) : kSpansAlone;
  }

  // `add(sequence)` returns whether it got a span. Those that have waited longest go first.
  template <class Add>
  void take_turns(std::vector<Sequence*>& wide, const Add& add) {
    std::ranges::stable_sort(wide, {}, &Sequence::last_turn);
    for (Sequence* sequence : wide) {
      int& taken = taken_[account(*sequence->job)];
      if (taken >= share_ || !add(*sequence)) continue;
      ++taken;
      sequence->last_turn = ++turns_;
    }
    taken_.clear();
  }

  bool allows_chunk(const Job& job) { return !limits(job) || taken_[account(job)] < share_; }
  void count_chunk(const Job& job) {
    if (limits(job)) ++taken_[account(job)];
  }

  // Whoever waits for room gains most if the wide requests end soon, so then they are not limited.
  void end_plan(bool short_of_room) {
    applies_ = enabled_ && !short_of_room;
    narrow_prompts_ = false;
    taken_.clear();
  }

 private:
  static constexpr int kWide = 16;  // open choices
  static constexpr int kSpansAlone = 16;

  const Job* account(const Job& job) const { return shared_ ? nullptr : &job; }

  bool enabled_;
  bool applies_;
  bool narrow_prompts_ = false;
  bool shared_ = false;
  int share_ = 0;
  std::map<const Job*, int> taken_;
  std::int64_t turns_ = 0;
};

}  // namespace tokenmill

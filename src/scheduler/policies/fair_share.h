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

  bool limits(const RequestState& state) const { return applies_ && state.open >= kWide; }

  // The next plan may read this request's prompt.
  void note_prompt(const RequestState& state) { narrow_prompts_ |= state.open < kWide; }
  // Once the other requests' generating sequences have their spans. Wide requests' prompts get as
  // many more.
  void divide(int narrow_spans) {
    shared_ = narrow_spans > 0 || narrow_prompts_;
    share_ = shared_ ? std::max(narrow_spans, 1) : kSpansAlone;
  }

  // `add(sequence)` returns whether it got a span. Those that have waited longest go first.
  template <class Add>
  void take_turns(std::vector<Sequence*>& wide, const Add& add) {
    std::ranges::stable_sort(wide, {}, &Sequence::last_turn);
    for (Sequence* sequence : wide) {
      int& taken = taken_[account(*sequence->state)];
      if (taken >= share_ || !add(*sequence)) continue;
      ++taken;
      sequence->last_turn = ++turns_;
    }
    taken_.clear();
  }

  bool allows_chunk(const RequestState& state) {
    return !limits(state) || taken_[account(state)] < share_;
  }
  void count_chunk(const RequestState& state) {
    if (limits(state)) ++taken_[account(state)];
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

  const RequestState* account(const RequestState& state) const {
    return shared_ ? nullptr : &state;
  }

  bool enabled_;
  bool applies_;
  bool narrow_prompts_ = false;
  bool shared_ = false;
  int share_ = 0;
  std::map<const RequestState*, int> taken_;
  std::int64_t turns_ = 0;
};

}  // namespace tokenmill

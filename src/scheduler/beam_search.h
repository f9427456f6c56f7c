#pragma once

#include <span>
#include <vector>

#include "plan/beams.h"
#include "scheduler/request_state.h"

namespace tokenmill {

// The most beams that a request has at a time.
inline int beam_width(const Request& request) {
  if (!request.beam_search) return 1;
  const std::vector<int>& widths = request.beam_search->widths;
  return widths.empty() ? request.best_of.value_or(request.n) : widths.back();
}

// The host's side of one request's search. The device chooses the live beams; this follows them,
// keeps the best of those that have ended, and says when to stop.
//
// The leader is the request's one sequence, and stands for all its beams wherever sequences are
// admitted, preempted or ended.
class BeamSearch {
 public:
  explicit BeamSearch(RequestState& state);

  int beams() const { return static_cast<int>(states_.size()); }
  Sequence& beam(int number) { return number == 0 ? leader_ : followers_[number - 1]; }
  std::span<Sequence> followers() { return followers_; }
  bool is_live(int number) const { return states_[number].choice.parent >= 0; }
  int live_beams() const;
  bool has_begun() const { return has_begun_; }
  float diversity_rate() const { return params_.diversity_rate; }
  // Of the step that chooses the token at this position.
  int width_at(int position) const;
  // Whether the host says which tokens would end a beam, beyond the stop tokens.
  bool has_endings() const;
  void mark_endings(const Sequence& beam, std::span<std::uint32_t> mask) const;

  // The positions that the leader computes alone when it takes a slot: the prompt, or after a
  // preemption those on which the beams agree.
  int trunk() const { return agreed_; }
  // The leader has taken a slot, and the others are yet to fork from it.
  void restart();
  // For a plan that is made while no step in flight chooses beams. It carries out the forks.
  Beam give(int number);

  // After a step has computed the beams' last tokens: on how many all agree.
  int agree();
  // Takes the step's choices. `rows` has each live beam's record, in `format`. Returns whether the
  // search is over.
  bool follow(const BeamRecord* records, std::span<const std::int32_t* const> rows,
              RowFormat format);
  bool found_any() const { return !ended_.empty(); }
  // The best first. If it was cut short, live beams come after those that ended.
  std::vector<ChoiceOutput> take_best(bool cut_short);

  int choosing = 0;  // steps in flight that choose beams

 private:
  struct Ended {
    double score = 0;
    ChoiceOutput output;
  };

  double score_of(float sum, int length) const;
  void offer_ended(const BeamChoice& choice, FinishReason otherwise, const std::int32_t* row,
                   RowFormat format);
  void fork(Sequence& to, Sequence& from, int parted) const;
  bool is_over(int length) const;

  RequestState& state_;
  const BeamSearchParams& params_;
  Sequence& leader_;
  std::vector<Sequence> followers_;
  std::vector<Beam> states_;
  std::vector<Ended> ended_;  // the best first
  int agreed_;
  bool has_begun_ = false;
};

}  // namespace tokenmill

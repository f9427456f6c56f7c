#pragma once

#include <cstdint>

// Beam search, as the scheduler and the device tell each other of it. A request's beams have a slot
// each and run in the same steps. They are numbered from 0, the leader, which reads the prompt and
// is live for as long as any is.

namespace tokenmill {

constexpr int kMaxBeamWidth = 256;

// A beam's continuation by one token.
struct BeamChoice {
  std::int32_t parent = -1;  // the beam that it continues; -1 if there is no such choice
  std::int32_t token = 0;
  float sum = 0;           // of the scores of all its tokens
  std::int32_t place = 0;  // among the step's continuations, from 0
  // The token's raw log-probability and rank, if the request reports those.
  float logprob = 0;
  std::int32_t token_rank = 0;
};

// What a slot goes on with. Unless the slot is its choice's parent, its next step begins with a
// fork, which copies the parent's state to it. No fork writes to a slot that another reads.
struct Beam {
  BeamChoice choice{};      // without one the slot is idle, until a fork gives it a beam
  std::int32_t rank = 0;    // among the live beams, from 0
  std::int32_t parted = 0;  // below this position the slot has its parent's state already
};

// A step's results have one for each beam of a group.
struct BeamRecord {
  Beam beam;
  BeamChoice ended;  // the next best of those that end, if its place is below the step's width
};

struct PlannedBeam {
  std::int32_t slot = 0;
  std::int32_t group = 0;
  // Unless negative, its row of the masks. A set bit is a token that would end the beam.
  std::int32_t endings = -1;
  Beam given{};  // see `BeamGroup::given`
};

// One request's beams in one step.
struct BeamGroup {
  std::int32_t first_beam = 0;  // in `StepPlan::beams`
  std::int32_t beams = 0;
  std::int32_t first_span = 0;
  std::int32_t spans = 0;  // one for each beam, or only the leader's, which ends the prompt
  // The host supplies the beams, because no step in flight chooses any.
  std::int32_t given = 0;
  std::int32_t position = 0;  // of the spans' first tokens
  std::int32_t shared = 0;    // below this position all beams read the same pages
  std::int32_t width = 0;     // how many go on; 0 while the beams are only recomputed
  float diversity_rate = 0;
  std::int32_t record = 0;  // where its `BeamRecord`s start, if it has a width
};

}  // namespace tokenmill

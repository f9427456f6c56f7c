#pragma once

#include "kernels/sampling/choose_beams.h"

// From the rows' candidates to a group's next beams, on either device. A `Team` of threads shares
// a group: it has their `lane`, `sync()`, and `max(value)` over all of them.

namespace tokenmill::sampling {

// What a team shares. Words, because shared memory takes no type with a constructor.
struct BeamScratch {
  float sums[kMaxBeamWidth];  // by beam, as the step found them
  int ranks[kMaxBeamWidth];
  int taken[2 * kMaxBeamWidth];  // by list
  int parents[kMaxBeamWidth];    // by new rank
  int tokens[kMaxBeamWidth];
  int places[kMaxBeamWidth];
  float new_sums[kMaxBeamWidth];
  int new_ranks[kMaxBeamWidth];  // by beam, or -1
};

TM_PORTABLE float beam_sum(float sum, float score) { return fmaxf(clean(sum + score), -FLT_MAX); }

// Merges the lists. It writes the choices that end, and returns how many go on.
template <class Team>
TM_PORTABLE int merge_candidates(const ChooseBeams& op, const BeamGroup& group,
                                 BeamScratch& scratch, const Team& team) {
  const auto head = [&](int list) {
    return op.list(group.first_span + list / 2, list % 2)[scratch.taken[list]];
  };
  int going = 0;
  for (int place = 0, ended = 0; going < group.width; ++place) {
    unsigned long long best = 0;
    for (int list = team.lane.index; list < 2 * group.spans; list += team.lane.count) {
      if (scratch.taken[list] == group.width || (list % 2 == 1 && place >= group.width)) continue;
      const BeamCandidate next = head(list);
      if (next.token < 0) continue;
      const int rank = scratch.ranks[list / 2];
      const auto bits =
          same_bits<std::uint32_t>(fmaf(group.diversity_rate, static_cast<float>(rank),
                                        beam_sum(scratch.sums[list / 2], next.score)) +
                                   0.0F);
      const unsigned long long order = bits >> 31 != 0 ? ~bits : bits | 0x80000000U;
      const auto key = order << 32 | (0xffffU - 2 * rank - list % 2) << 16 | list;
      if (key > best) best = key;
    }
    best = team.max(best);
    if (best == 0) break;
    const auto list = static_cast<int>(best & 0xffff);
    if (team.lane.index == 0) {
      const BeamCandidate next = head(list);
      const float sum = beam_sum(scratch.sums[list / 2], next.score);
      ++scratch.taken[list];
      if (list % 2 == 1) {
        op.memory.records(group)[ended].ended = {list / 2, next.token, sum, place};
      } else {
        scratch.parents[going] = list / 2;
        scratch.tokens[going] = next.token;
        scratch.places[going] = place;
        scratch.new_sums[going] = sum;
      }
    }
    ++(list % 2 == 1 ? ended : going);
    team.sync();
  }
  return going;
}

TM_PORTABLE void assign_slots(int beams, int going, BeamScratch& scratch) {
  int* ranks = scratch.new_ranks;
  for (int rank = going - 1; rank >= 0; --rank) ranks[scratch.parents[rank]] = rank;
  for (int rank = 0, vacant = 0; rank < going; ++rank) {
    if (ranks[scratch.parents[rank]] == rank) continue;
    while (ranks[vacant] >= 0) ++vacant;
    ranks[vacant] = rank;
  }
  // The leader stays live, because the pages that all share are its own.
  for (int other = beams - 1; other > 0 && ranks[0] < 0; --other) {
    ranks[0] = ranks[other];
    ranks[other] = -1;
  }
}

// The first position at which a slot's history is not its parent's.
template <class Team>
TM_PORTABLE int parting_position(const ChooseBeams& op, const BeamGroup& group, int number,
                                 int parent, const Team& team) {
  const Batch& batch = op.sample.batch;
  if (number >= group.spans || batch.spans[group.first_span + number].tokens == 0) return 0;
  const BatchSpan& own = batch.spans[group.first_span + number];
  const BatchSpan& other = batch.spans[group.first_span + parent];
  int at = group.shared + team.lane.index;
  while (at < group.position && batch.history(own, at) == batch.history(other, at)) {
    at += team.lane.count;
  }
  return group.position - static_cast<int>(team.max(at < group.position ? group.position - at : 0));
}

template <class Team>
TM_PORTABLE void choose_group(const ChooseBeams& op, const BeamGroup& group, BeamScratch& scratch,
                              const Team& team) {
  if (group.width == 0) return;
  const BeamMemory& memory = op.memory;
  BeamRecord* records = memory.records(group);
  for (int i = team.lane.index; i < group.beams; i += team.lane.count) {
    const bool live = i < group.spans && op.sample.batch.spans[group.first_span + i].tokens > 0;
    scratch.sums[i] = memory.beam(group, i).choice.sum;
    scratch.ranks[i] = memory.beam(group, i).rank;
    scratch.taken[2 * i] = scratch.taken[2 * i + 1] = live ? 0 : group.width;
    scratch.new_ranks[i] = -1;
    records[i].ended = {};
  }
  team.sync();
  const int going = merge_candidates(op, group, scratch, team);
  if (team.lane.index == 0) assign_slots(group.beams, going, scratch);
  team.sync();
  for (int i = 0; i < group.beams; ++i) {
    Beam beam;
    if (const int rank = scratch.new_ranks[i]; rank >= 0) {
      const int parent = scratch.parents[rank];
      beam = {{parent, scratch.tokens[rank], scratch.new_sums[rank], scratch.places[rank]}, rank};
      if (parent != i) beam.parted = parting_position(op, group, i, parent, team);
    }
    if (team.lane.index > 0) continue;
    records[i].beam = memory.beams[memory.planned(group.first_beam + i).slot] = beam;
  }
  team.sync();
}

}  // namespace tokenmill::sampling

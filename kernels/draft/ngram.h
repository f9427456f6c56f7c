#pragma once

#include "kernels/step/step.h"

// Drafting by looking the last few tokens up.

namespace tokenmill {

// Copies the step's new entries into the draft pool.
struct FillPool {
  static constexpr const char* kName = "fill_pool";
  StepMemory memory{};
  PoolEntry* pool = nullptr;  // [PoolEntry::kCapacity]

  TM_PORTABLE void copy_share(Lane lane) const {
    const PoolUpdate& update = memory.header().pool;
    const std::int32_t* words = memory.uploaded + memory.header().lists + update.added.first;
    const int count = update.added.words / 2;
    for (int i = lane.index; i < count; i += lane.count) {
      pool[(update.written - count + i) % PoolEntry::kCapacity] = {words[2 * i], words[2 * i + 1]};
    }
  }
};

// For each sequence that goes on, finds the longest earlier occurrence of its last tokens, and
// drafts what followed that. Its own tokens win a tie with the pool's, of which it sees only those
// of its scope.
struct MatchNGram {
  static constexpr const char* kName = "match_ngram";
  StepMemory memory{};
  Batch batch{};
  const PoolEntry* pool = nullptr;  // or none
  int max_size = 0;
  bool oldest = false;
  int drafts = 0;

  TM_PORTABLE int span_count() const { return batch.span_count; }
  TM_PORTABLE bool takes(int index) const { return memory.goes_on(index); }

  // The best match among the lane's share of places, as a number that is larger for a better one:
  // its length, whether it is the sequence's own, and where it ends. 0 is none.
  TM_PORTABLE std::uint64_t search(int index, Lane lane) const {
    const BatchSpan& span = batch.spans[index];
    const Slot& slot = memory.slots[span.slot];
    const int position = slot.position;
    const int newest = slot.newest;
    std::uint64_t best = 0;
    const auto offer = [&](int end, std::uint64_t own, const auto& token_at) {
      int size = 1;
      while (size < max_size && size <= end && size <= position &&
             token_at(end - size) == batch.history(span, position - size)) {
        ++size;
      }
      const std::uint64_t match = static_cast<std::uint64_t>(size) << 33 | own << 32 | rank_of(end);
      if (match > best) best = match;
    };
    const auto own_token = [&](int at) { return batch.history(span, at); };
    for (int end = lane.index; end < position; end += lane.count) {
      if (own_token(end) == newest) offer(end, 1, own_token);
    }
    const Pooled pooled = pool_for(slot);
    for (int end = lane.index; end + 1 < pooled.size; end += lane.count) {
      if (pooled(end) == newest && pooled(end + 1) >= 0) offer(end, 0, pooled);
    }
    return best;
  }

  // Takes the best of all lanes.
  TM_PORTABLE void finish(int index, std::uint64_t best) const {
    if (best == 0) return;
    const BatchSpan& span = batch.spans[index];
    Slot& slot = memory.slots[span.slot];
    const Pooled pooled = pool_for(slot);
    const auto end = static_cast<int>(rank_of(static_cast<std::uint32_t>(best)));
    for (int at = end + 1; slot.draft_count < drafts; ++at) {
      int token = slot.newest;
      if ((best >> 32 & 1) == 0) {
        token = at < pooled.size ? pooled(at) : -1;
      } else if (at < slot.position) {
        token = batch.history(span, at);
      } else if (at > slot.position) {  // a short cycle runs on into its own drafts
        token = slot.drafts[at - slot.position - 1];
      }
      if (token < 0) return;
      slot.drafts[slot.draft_count++] = token;
    }
  }

  // The pool as one scope sees it, oldest first: -1 wherever a token is another's.
  struct Pooled {
    const PoolEntry* ring;
    int first;
    int size;
    int scope;

    TM_PORTABLE int operator()(int at) const {
      const PoolEntry entry = ring[static_cast<unsigned>(first + at) % PoolEntry::kCapacity];
      return entry.scope == scope ? entry.token : -1;
    }
  };

  TM_PORTABLE Pooled pool_for(const Slot& slot) const {
    const int scope = slot.settings.pool_scope;
    const int written = pool != nullptr && scope >= 0 ? memory.header().pool.written : 0;
    const int first = written > PoolEntry::kCapacity ? written - PoolEntry::kCapacity : 0;
    return {pool, first, written - first, scope};
  }

  // Its own inverse.
  TM_PORTABLE std::uint32_t rank_of(std::uint32_t end) const { return oldest ? ~end : end; }
};

void run_cpu(const FillPool& op, ThreadPool& pool);
void run_cuda(const FillPool& op, CudaStream& stream);
void run_cpu(const MatchNGram& op, ThreadPool& pool);
void run_cuda(const MatchNGram& op, CudaStream& stream);

}  // namespace tokenmill

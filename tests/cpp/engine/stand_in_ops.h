#pragma once

#include "kernels/step/step.h"

// Two ops that exist to prove the hooks: recurrent state, and drafting.

namespace tokenmill {

// A recurrent layer whose state is a hash of all tokens so far, which it stirs into each token id.
// Like a real one it keeps a checkpoint over certain tokens, and a ring of the drafts after them,
// which it replays once the next span's start shows how many were accepted.
struct StirTokens {
  static constexpr const char* kName = "stir_tokens";
  struct State {
    std::uint64_t hash;
    std::int32_t position;
    std::int32_t ring[kMaxDrafts];
  };
  Batch batch{};
  StateRef state{};
  int vocab = 0;

  TM_PORTABLE void run_span(int index) const {
    const BatchSpan& span = batch.spans[index];
    if (span.tokens == 0) return;
    State& kept = *batch.page<State>(span, state, 0);
    std::uint64_t hash = span.start == 0 ? 0 : kept.hash;
    for (int i = 0; span.start > 0 && i < span.start - kept.position; ++i) {
      hash = mix_bits(hash + kept.ring[i] + 1);
    }
    for (int i = 0; i < span.tokens; ++i) {
      auto& token = const_cast<std::int32_t&>(batch.token_ids[span.first_row + i]);
      hash = mix_bits(hash + token + 1);
      if (i < span.certain) {
        kept.hash = hash;
        kept.position = span.start + i + 1;
        if (kept.position == span.snapshot_at) *batch.page<State>(span, state, 1) = kept;
      } else {
        kept.ring[i - span.certain] = token;
      }
      token = static_cast<std::int32_t>((token + hash % 3) % vocab);
    }
  }
};

// Drafts from a table of what follows a token at a position; -1 ends the chain.
struct FollowScript {
  static constexpr const char* kName = "follow_script";
  static constexpr int kEntries = 1 << 14;
  Batch batch{};
  StepMemory memory{};
  const std::int32_t* script = nullptr;
  int drafts = 0;

  static TM_PORTABLE int entry(int position, int token) {
    return static_cast<int>(mix_bits(position * 1000 + token) % kEntries);
  }

  TM_PORTABLE void run_span(int index) const {
    if (!memory.goes_on(index)) return;
    Slot& slot = memory.slots[batch.spans[index].slot];
    for (int token = slot.newest; slot.draft_count < drafts;) {
      token = script[entry(slot.position + slot.draft_count, token)];
      if (token < 0) break;
      slot.drafts[slot.draft_count++] = token;
    }
  }
};

inline void run_cpu(const StirTokens& op, ThreadPool& /*pool*/) {
  for (int index = 0; index < op.batch.span_count; ++index) op.run_span(index);
}
inline void run_cpu(const FollowScript& op, ThreadPool& /*pool*/) {
  for (int index = 0; index < op.batch.span_count; ++index) op.run_span(index);
}
void run_cuda(const StirTokens& op, CudaStream& stream);
void run_cuda(const FollowScript& op, CudaStream& stream);

}  // namespace tokenmill

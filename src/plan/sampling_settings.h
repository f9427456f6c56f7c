#pragma once

#include <cstdint>

namespace tokenmill {

constexpr int kMaxDrafts = 15;
constexpr int kMaxNGram = 32;
constexpr int kMaxTopLogprobs = 100;

// A run of 32-bit words in the list heap, where slots keep their settings of variable length.
struct ListRef {
  std::int32_t first = 0;
  std::int32_t words = 0;
};

// How one sequence samples. It never changes: whatever varies is derived from the history, so
// drafts and preemption need no undo. Positions count from the start of the prompt.
struct SamplingSettings {
  std::uint64_t seed = 0;
  std::int32_t choice = 0;
  float temperature = 0;   // 0 is greedy
  std::int32_t top_k = 0;  // 0 keeps all
  float top_p = 1;
  float min_p = 0;
  // top-p is max(top_p * decay^n, min(top_p_min, top_p)), n being the tokens generated since the
  // prompt or since the last generated `top_p_reset_token`.
  float top_p_decay = 1;
  float top_p_min = 0;
  std::int32_t top_p_reset_token = -1;
  float repetition_penalty = 1;  // sees every position
  float presence_penalty = 0;
  float frequency_penalty = 0;
  std::int32_t penalty_start = 0;  // presence and frequency see positions from here on
  std::int32_t no_repeat_ngram = 0;
  std::int32_t prompt_length = 0;
  std::int32_t min_length = 0;  // stop tokens are banned at positions below this
  std::int32_t max_length = 0;  // the sequence ends when it has this many tokens
  std::int32_t processed_logprobs = 0;
  ListRef stop_tokens{};
  ListRef bad_sequences{};  // each is its length, then its tokens; prefixes may lie in the prompt
  ListRef bias{};           // (token, float bits) pairs, each token once
  // Its part of the draft pool. It also leaves no padding, so equal plans are equal bytes.
  std::int32_t pool_scope = 0;
};

// What a row of logits reports. Its record in the step's results is these words:
//   token, logprob, rank, `top` x (token, logprob), the raw logits [vocab] if `logits`.
// Unused top entries have token -1.
struct RowFormat {
  static constexpr int kHeaderWords = 3;
  // In place of a token; the other words then mean nothing. Either ends the sequence.
  static constexpr std::int32_t kBadLogits = -2;  // one is NaN, or all are -infinity
  static constexpr std::int32_t kAllBanned = -3;  // bans and the mask leave no token
  std::int16_t top = -1;  // -1: no log-probabilities, and logprob and rank are not written
  std::int16_t logits = 0;

  constexpr int logits_offset() const { return kHeaderWords + 2 * (top > 0 ? top : 0); }
  constexpr int words(int vocab) const { return logits_offset() + (logits != 0 ? vocab : 0); }
};

}  // namespace tokenmill

#pragma once

#include <cfloat>
#include <cmath>
#include <cstring>

#include "kernels/sampling/sample.h"

// The scalar rules of sampling, which the CPU twin and the CUDA kernel share.
namespace tokenmill::sampling {

constexpr float kBanned = -INFINITY;

// A lane is a CPU thread or a CUDA block that takes one row after another, with its own scratch.
constexpr int kMaxCpuLanes = 64;
constexpr int kMaxCudaLanes = 144;
// The most blocks that share one greedy row on a GPU.
constexpr int kMaxRowParts = 32;

// The words of one scratch row.
TM_PORTABLE std::int64_t scratch_words(std::int64_t vocab) { return round_up(vocab, 64); }

template <class To, class From>
TM_PORTABLE To same_bits(From value) {
  static_assert(sizeof(To) == sizeof(From));
  To result;
  memcpy(&result, &value, sizeof(To));
  return result;
}

// NaN becomes `kBanned`, and +infinity the largest float.
TM_PORTABLE float clean(float logit) {
#ifdef __CUDA_ARCH__
  return fminf(fmaxf(logit, kBanned), FLT_MAX);
#else
  const float number = logit > kBanned ? logit : kBanned;
  return number < FLT_MAX ? number : FLT_MAX;
#endif
}

TM_PORTABLE bool is_greedy(const SamplingSettings& settings) { return !(settings.temperature > 0); }

TM_PORTABLE bool has_penalties(const SamplingSettings& settings) {
  return settings.repetition_penalty != 1 || settings.presence_penalty != 0 ||
         settings.frequency_penalty != 0;
}

// Whether bias, penalties or bans may change a logit at this position.
TM_PORTABLE bool has_edits(const SamplingSettings& settings, int position) {
  return has_penalties(settings) || settings.bias.words > 0 || settings.bad_sequences.words > 0 ||
         settings.no_repeat_ngram > 0 ||
         (position < settings.min_length && settings.stop_tokens.words > 0);
}

// For a token in the history, which occurs `count` times from `penalty_start` on.
TM_PORTABLE float penalised(float logit, int count, const SamplingSettings& settings) {
  const float penalty = settings.repetition_penalty;
  logit = clean(logit > 0 ? logit / penalty : logit * penalty);
  if (count == 0) return logit;
  return clean(logit - fmaf(settings.frequency_penalty, static_cast<float>(count),
                            settings.presence_penalty));
}

// One row's view of its sequence. The `each_` functions visit items `first`, `first + stride` and
// so on, which lets the threads of a block share them, and skip ids outside the vocabulary.
struct RowContext {
  TM_PORTABLE RowContext(const Sample& sample, const LogitRow& row)
      : op(sample),
        span(sample.batch.spans[row.span]),
        settings(sample.slots[span.slot].settings),
        position(row.position) {}

  TM_PORTABLE int token_at(int at) const { return op.batch.history(span, at); }
  TM_PORTABLE bool in_vocabulary(int token) const { return token >= 0 && token < op.logits.cols; }

  // `visit(token, counted)`, where `counted` says that presence and frequency see this occurrence.
  template <class Visit>
  TM_PORTABLE void each_penalised(int first, int stride, const Visit& visit) const {
    if (!has_penalties(settings)) return;
    const int start = settings.repetition_penalty != 1 ? 0 : settings.penalty_start;
    for (int at = start + first; at < position; at += stride) {
      const int token = token_at(at);
      if (in_vocabulary(token)) visit(token, at >= settings.penalty_start);
    }
  }

  // `visit(token, bias)`
  template <class Visit>
  TM_PORTABLE void each_bias(int first, int stride, const Visit& visit) const {
    for (int word = 2 * first; word < settings.bias.words; word += 2 * stride) {
      const std::int32_t* pair = op.lists + settings.bias.first + word;
      if (in_vocabulary(pair[0])) visit(pair[0], same_bits<float>(pair[1]));
    }
  }

  // `visit(token)`, perhaps more than once for a token.
  template <class Visit>
  TM_PORTABLE void each_ban(int first, int stride, const Visit& visit) const {
    const auto ban = [&](int token) {
      if (in_vocabulary(token)) visit(token);
    };
    if (position < settings.min_length) {
      for (int i = first; i < settings.stop_tokens.words; i += stride) {
        ban(op.lists[settings.stop_tokens.first + i]);
      }
    }
    for (int word = 0, index = 0; word < settings.bad_sequences.words; ++index) {
      const std::int32_t* tokens = op.lists + settings.bad_sequences.first + word + 1;
      const int length = tokens[-1];
      word += 1 + length;
      if (index % stride != first || length < 1) continue;
      if (ends_with(length - 1, [&](int i) { return tokens[i]; })) ban(tokens[length - 1]);
    }
    const int prefix = settings.no_repeat_ngram - 1;
    if (prefix < 0) return;
    for (int start = first; start < position - prefix; start += stride) {
      if (ends_with(prefix, [&](int i) { return token_at(start + i); })) {
        ban(token_at(start + prefix));
      }
    }
  }

  // The position from which top-p decays, as far as these items show: the largest answer holds.
  TM_PORTABLE int decay_start(int first, int stride) const {
    if (settings.top_p_reset_token >= 0) {
      for (int at = position - 1 - first; at >= settings.prompt_length; at -= stride) {
        if (token_at(at) == settings.top_p_reset_token) return at + 1;
      }
    }
    return settings.prompt_length;
  }

  TM_PORTABLE float decayed_top_p(int start) const {
    const auto steps = static_cast<float>(position > start ? position - start : 0);
    return fmaxf(settings.top_p * powf(settings.top_p_decay, steps),
                 fminf(settings.top_p_min, settings.top_p));
  }

  // Whether a sampled row checks a draft, which is then `token_at(position)`.
  TM_PORTABLE bool checks_draft() const {
    return position >= span.start + span.certain && position < span.start + span.tokens;
  }

  // The position of the last mark of thinking, or -1, as far as these items show: the largest
  // holds.
  TM_PORTABLE int last_thinking_mark(int first, int stride) const {
    for (int at = position - 1 - first; at >= 0; at -= stride) {
      const int token = token_at(at);
      if (token == op.relaxed.open || token == op.relaxed.close) return at;
    }
    return -1;
  }
  TM_PORTABLE bool opens_thinking(int mark) const {
    return mark >= 0 && token_at(mark) == op.relaxed.open;
  }

  const Sample& op;
  const BatchSpan& span;
  const SamplingSettings& settings;
  int position;

 private:
  template <class TokenOf>
  TM_PORTABLE bool ends_with(int length, const TokenOf& token_of) const {
    if (length > position) return false;
    for (int i = length - 1; i >= 0; --i) {
      if (token_at(position - length + i) != token_of(i)) return false;
    }
    return true;
  }
};

// The distribution over the clean logits that reach `floor`. Subtracting the largest before
// dividing by the temperature keeps every step free of NaN.
struct Distribution {
  float largest = 0;
  float inverse_temperature = 1;
  float floor = -FLT_MAX;

  TM_PORTABLE void set_temperature(float temperature) {
    inverse_temperature = fminf(fmaxf(1 / temperature, FLT_MIN), FLT_MAX);
  }
  TM_PORTABLE void apply_min_p(float min_p, float temperature) {
    if (min_p > 0 && min_p < 1) floor = fmaxf(floor, fmaf(logf(min_p), temperature, largest));
    if (min_p >= 1) floor = largest;
  }
  // The logarithm of a probability over the likeliest token's.
  TM_PORTABLE float scaled(float logit) const { return (logit - largest) * inverse_temperature; }

  // That ratio in fixed point, whose sums are the same in any order.
  TM_PORTABLE std::uint32_t mass(float logit) const {
    return static_cast<std::uint32_t>(fmaf(expf(scaled(logit)), 0x1p31F, 0.5F));
  }
  // Logits below this have no mass.
  TM_PORTABLE float least_with_mass() const {
    return fmaxf(floor, largest - 24 / inverse_temperature);
  }

  // Finite for every token that can be drawn.
  TM_PORTABLE float logprob(float logit, float log_total) const {
    return logit >= floor ? fmaxf(scaled(logit) - log_total, -FLT_MAX) : kBanned;
  }
};

// `total` is the mass of all tokens that can be drawn, and `likelier` counts those above the draft.
TM_PORTABLE bool passes_relaxed(const RelaxedRule& rule, const Distribution& distribution,
                                float draft_logit, std::uint64_t total, int likelier) {
  if (draft_logit < distribution.floor || likelier >= rule.top_k) return false;
  const std::uint32_t gap =
      distribution.mass(distribution.largest) - distribution.mass(draft_logit);
  return gap <= static_cast<double>(total) * rule.delta;
}

// Top-p keeps the fewest likeliest tokens that hold this much of `total`.
TM_PORTABLE std::uint64_t nucleus_mass(std::uint64_t total, float top_p) {
  const double mass = ceil(static_cast<double>(total) * top_p);
  return mass > 1 ? static_cast<std::uint64_t>(mass) : 1;
}

// Gumbel noise for one position of one choice. The large values, which let an unlikely token win,
// come from the small uniform numbers, where a float resolves all 64 random bits.
class Noise {
 public:
  TM_PORTABLE Noise(const SamplingSettings& settings, int position)
      : key_(mix_bits(mix_bits(settings.seed + kStep) +
                      kStep * (std::uint64_t{static_cast<std::uint32_t>(settings.choice)} << 32 |
                               static_cast<std::uint32_t>(position)))) {}

  TM_PORTABLE std::uint64_t bits(int token) const {
    return mix_bits(key_ + kStep * static_cast<std::uint32_t>(token));
  }
  TM_PORTABLE static float gumbel(std::uint64_t bits) {
    const float uniform = fminf(static_cast<float>(bits | 1) * 0x1p-64F, 1 - 0x1p-24F);
    return -logf(-log1pf(-uniform));
  }
  // No less than `gumbel(bits)`, and much cheaper: most tokens lose without a logarithm.
  TM_PORTABLE static float bound(std::uint64_t bits) {
    const auto high = static_cast<std::uint32_t>(bits >> 32);
#ifdef __CUDA_ARCH__
    const int zeros = __clz(static_cast<int>(high));
#else
    const int zeros = high == 0 ? 32 : __builtin_clz(high);
#endif
    return high == 0 ? 45 : 0.7F * static_cast<float>(zeros + 1);
  }

 private:
  static constexpr std::uint64_t kStep = 0x9e3779b97f4a7c15ULL;
  std::uint64_t key_;
};

// Writes the words that `RowFormat` describes.
struct Record {
  std::int32_t* words;

  TM_PORTABLE void set_token(int token) const { words[0] = token; }
  TM_PORTABLE void set_score(float logprob, int rank) const {
    words[1] = same_bits<std::int32_t>(logprob);
    words[2] = rank;
  }
  TM_PORTABLE void set_top(int index, int token, float logprob) const {
    words[RowFormat::kHeaderWords + 2 * index] = token;
    words[RowFormat::kHeaderWords + 2 * index + 1] = same_bits<std::int32_t>(logprob);
  }
};

}  // namespace tokenmill::sampling

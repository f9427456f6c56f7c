#include "kernels/sampling/sample.h"

#include <algorithm>
#include <functional>
#include <span>

#include "kernels/sampling/cpu/row.h"

namespace tokenmill {
namespace sampling {
namespace {

using Quad = float __attribute__((vector_size(16)));

// Whether no logit is NaN, and some are above -infinity.
bool is_usable(Logits logits) {
  using Flags = std::int32_t __attribute__((vector_size(16)));
  Flags numbers = {-1, -1, -1, -1};
  Flags drawable = {};
  for (std::size_t at = 0; at < logits.size(); at += 4) {
    Quad four = {kBanned, kBanned, kBanned, kBanned};
    if (at + 4 <= logits.size()) {
      std::memcpy(&four, &logits[at], sizeof(Quad));
    } else {
      std::memcpy(&four, &logits[at], logits.subspan(at).size_bytes());
    }
    numbers &= four >= kBanned;
    drawable |= four > kBanned;
  }
  return (numbers[0] & numbers[1] & numbers[2] & numbers[3]) != 0 &&
         (drawable[0] | drawable[1] | drawable[2] | drawable[3]) != 0;
}

// The lowest id with the largest logit. Only the winning block is searched one by one.
int likeliest(Logits logits) {
  constexpr int kBlock = 128;
  const int vocab = static_cast<int>(logits.size());
  float best = kBanned;
  int token = 0;
  int at = 0;
  for (; at + kBlock <= vocab; at += kBlock) {
    Quad even = {best, best, best, best};
    Quad odd = even;
    for (int i = at; i < at + kBlock; i += 8) {
      Quad first;
      Quad second;
      std::memcpy(&first, &logits[i], sizeof(Quad));
      std::memcpy(&second, &logits[i + 4], sizeof(Quad));
      even = first > even ? first : even;
      odd = second > odd ? second : odd;
    }
    even = odd > even ? odd : even;
    const float largest = clean(std::max({even[0], even[1], even[2], even[3]}));
    if (largest > best) {
      best = largest;
      token = at;
    }
  }
  while (clean(logits[token]) != best && best != kBanned) ++token;
  for (; at < vocab; ++at) {
    if (clean(logits[at]) > best) {
      best = clean(logits[at]);
      token = at;
    }
  }
  return token;
}

std::uint64_t mass_of(const float* first, const float* last, const Distribution& distribution) {
  std::uint64_t mass = 0;
  for (; first != last; ++first) mass += distribution.mass(*first);
  return mass;
}

// Raises the floor by top-k and then top-p.
void filter(Logits logits, const RowContext& context, float* ordered, Distribution& distribution) {
  const SamplingSettings& settings = context.settings;
  const float top_p = context.decayed_top_p(context.decay_start(0, 1));
  const auto gather = [&](float least) {
    float* end = ordered;
    for (const float logit : logits) {
      if (logit >= least) *end++ = clean(logit);
    }
    return end;
  };
  if (settings.top_k > 0) {
    float* last = gather(distribution.floor);
    if (last - ordered > settings.top_k) {
      float* kth = ordered + settings.top_k - 1;
      std::nth_element(ordered, kth, last, std::greater<>());
      distribution.floor = *kth;
    }
  }
  if (top_p >= 1) return;
  float* first = ordered;
  float* last = gather(distribution.least_with_mass());
  std::uint64_t needed = nucleus_mass(mass_of(first, last, distribution), top_p);
  while (last - first > 1) {  // the token that completes the nucleus is in [first, last)
    float* middle = first + (last - first) / 2;
    std::nth_element(first, middle, last, std::greater<>());
    const std::uint64_t upper = mass_of(first, middle, distribution);
    if (upper >= needed) {
      last = middle;
    } else {
      needed -= upper;
      first = middle;
    }
  }
  distribution.floor = *first;
}

int draw(Logits logits, const Distribution& distribution, const Noise& noise) {
  float best = kBanned;
  int winner = 0;
  for (int token = 0; token < std::ssize(logits); ++token) {
    if (!(logits[token] >= distribution.floor)) continue;
    const float scaled = distribution.scaled(clean(logits[token]));
    const std::uint64_t bits = noise.bits(token);
    if (scaled + Noise::bound(bits) <= best) continue;
    const float score = scaled + Noise::gumbel(bits);
    if (score > best) {
      best = score;
      winner = token;
    }
  }
  return winner;
}

bool keeps_draft(Logits logits, const RowContext& context, const Distribution& distribution) {
  if (!context.checks_draft() || !context.opens_thinking(context.last_thinking_mark(0, 1))) {
    return false;
  }
  const float draft_logit = clean(logits[context.token_at(context.position)]);
  const float least = distribution.least_with_mass();
  std::uint64_t total = 0;
  int likelier = 0;
  for (const float raw : logits) {
    const float logit = clean(raw);
    total += logit >= least ? distribution.mass(logit) : 0;
    likelier += logit > draft_logit ? 1 : 0;
  }
  return passes_relaxed(context.op.relaxed, distribution, draft_logit, total, likelier);
}

void report(Logits logits, const Distribution& distribution, int chosen, int top, Record record) {
  const float chosen_logit = clean(logits[chosen]);
  double total = 0;
  int rank = 1;
  int leaders[kMaxTopLogprobs + 1] = {};  // likeliest first
  int found = 0;
  for (int token = 0; token < std::ssize(logits); ++token) {
    const float logit = clean(logits[token]);
    if (logit < distribution.floor) continue;
    total += std::exp(distribution.scaled(logit));
    rank += logit > chosen_logit ? 1 : 0;
    int place = found;
    for (; place > 0 && logit > clean(logits[leaders[place - 1]]); --place) {
      leaders[place] = leaders[place - 1];
    }
    leaders[place] = token;
    found = std::min({found + 1, top, kMaxTopLogprobs});
  }
  const auto log_total = static_cast<float>(std::log(total));
  record.set_score(distribution.logprob(chosen_logit, log_total), rank);
  for (int i = 0; i < found; ++i) {
    record.set_top(i, leaders[i], distribution.logprob(clean(logits[leaders[i]]), log_total));
  }
  for (int i = found; i < top; ++i) record.set_top(i, -1, kBanned);
}

void sample_cpu_row(const Sample& op, std::int64_t index, const CpuScratch& scratch) {
  const LogitRow& row = op.rows[index];
  if (row.span < 0) return;
  const Logits raw(op.logits.at<float>(index), op.logits.cols);
  const Record record{op.results + row.record};
  if (!is_usable(raw)) return record.set_token(RowFormat::kBadLogits);
  if (row.format.logits != 0) {
    std::memcpy(record.words + row.format.logits_offset(), raw.data(), raw.size_bytes());
  }

  int token = row.given;
  bool reported = row.format.top < 0;
  if (token < 0) {
    const RowContext context(op, row);
    const SamplingSettings& settings = context.settings;
    const bool edited = row.mask >= 0 || has_edits(settings, row.position);
    const Logits logits = edited ? edit(raw, context, row.mask, scratch) : raw;
    token = likeliest(logits);
    Distribution distribution{.largest = clean(logits[token])};
    if (distribution.largest == kBanned) return record.set_token(RowFormat::kAllBanned);
    if (!is_greedy(settings)) {
      distribution.set_temperature(settings.temperature);
      distribution.apply_min_p(settings.min_p, settings.temperature);
      filter(logits, context, scratch.ordered, distribution);
      token = draw(logits, distribution, Noise(settings, row.position));
    }
    if (op.relaxed.top_k > 0 && keeps_draft(logits, context, distribution)) {
      token = context.token_at(row.position);
    }
    if (!reported && settings.processed_logprobs != 0) {
      report(logits, distribution, token, row.format.top, record);
      reported = true;
    }
  }
  record.set_token(token);
  if (!reported) {
    report(raw, {.largest = clean(raw[likeliest(raw)])}, token, row.format.top, record);
  }
}

}  // namespace
}  // namespace sampling

void run_cpu(const Sample& op, ThreadPool& pool) {
  sampling::for_each_row(op, pool, [&](std::int64_t row, const sampling::CpuScratch& scratch) {
    sampling::sample_cpu_row(op, row, scratch);
  });
}

}  // namespace tokenmill

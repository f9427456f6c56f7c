#include <algorithm>

#include "kernels/sampling/beam_rules.h"
#include "kernels/sampling/cpu/row.h"

namespace tokenmill {
namespace sampling {
namespace {

struct LoneThread {
  Lane lane{};
  static void sync() {}
  static unsigned long long max(unsigned long long value) { return value; }
};

void log_softmax(std::span<float> row) {
  float largest = -FLT_MAX;
  for (float& logit : row) {
    logit = clean(logit);
    largest = std::max(largest, logit);
  }
  double total = 0;
  for (const float logit : row) total += std::exp(logit - largest);
  const auto log_total = static_cast<float>(std::log(std::max(total, 1.0)));
  for (float& logit : row) logit = logit - largest - log_total;
}

void list_candidates(const ChooseBeams& op, std::int64_t index, const CpuScratch& scratch) {
  const LogitRow& row = op.sample.rows[index];
  const PlannedBeam* beam = op.beam_of(row);
  if (beam == nullptr) return;
  const std::span logprobs(op.sample.logits.at<float>(index), op.sample.logits.cols);
  log_softmax(logprobs);
  const RowContext context(op.sample, row);
  const Logits scores = edit(logprobs, context, row.mask, scratch);

  std::int32_t* stops = scratch.counts;
  std::fill_n(stops, scores.size(), 0);
  const ListRef& stop_tokens = context.settings.stop_tokens;
  for (int i = 0; i < stop_tokens.words; ++i) stops[op.sample.lists[stop_tokens.first + i]] = 1;
  const std::uint32_t* endings = op.mask(beam->endings);
  const int width = op.memory.group(beam->group).width;
  for (const int ends : {0, 1})
    std::fill_n(op.list(row.span, ends), width, BeamCandidate{-1, kBanned});
  for (int token = 0; token < std::ssize(scores); ++token) {
    const bool ends =
        stops[token] != 0 || (endings != nullptr && (endings[token / 32] >> token % 32 & 1) != 0);
    BeamCandidate* list = op.list(row.span, ends ? 1 : 0);
    const float score = clean(scores[token]);
    if (score <= list[width - 1].score) continue;
    int place = width - 1;
    for (; place > 0 && score > list[place - 1].score; --place) list[place] = list[place - 1];
    list[place] = {token, score};
  }
}

void score_choice(const ChooseBeams& op, const BeamGroup& group, BeamChoice& choice) {
  if (choice.parent < 0) return;
  const Logits logprobs(op.row_of(group, choice.parent), op.sample.logits.cols);
  choice.logprob = logprobs[choice.token];
  const auto likelier = [&](float logprob) { return logprob > choice.logprob; };
  choice.token_rank = 1 + static_cast<int>(std::ranges::count_if(logprobs, likelier));
}

}  // namespace
}  // namespace sampling

void run_cpu(const ChooseBeams& op, ThreadPool& pool) {
  using namespace sampling;
  for_each_row(op.sample, pool, [&](std::int64_t row, const CpuScratch& scratch) {
    list_candidates(op, row, scratch);
  });
  pool.for_each(op.memory.group_count(), [&](std::int64_t index, int /*thread*/) {
    const BeamGroup& group = op.memory.group(static_cast<int>(index));
    BeamScratch scratch{};
    choose_group(op, group, scratch, LoneThread{});
    for (int i = 0; i < group.beams && op.reports(group); ++i) {
      score_choice(op, group, op.memory.records(group)[i].beam.choice);
      score_choice(op, group, op.memory.records(group)[i].ended);
    }
  });
}

}  // namespace tokenmill

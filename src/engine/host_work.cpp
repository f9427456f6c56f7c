#include "engine/host_work.h"

#include <cxxabi.h>

#include <algorithm>

#include "base/error.h"
#include "device/trace.h"

namespace tokenmill {
namespace {

bool has_ended(const Sequence& sequence) { return sequence.stage == Sequence::Stage::kEnded; }

bool checks_drafts(const Span& span) { return span.start == Span::kOnDevice && span.tokens > 1; }

}  // namespace

template <class Callback>
void HostWork::guard(std::span<const RequestId> requests, const char* what,
                     const Callback& callback) {
  std::string cause;
  try {
    return callback();
  } catch (const abi::__forced_unwind&) {
    throw;  // the thread is being ended, as an exiting interpreter does
  } catch (const std::exception& error) {
    cause = error.what();
  } catch (...) {
    cause = "it threw something that is not a std::exception";
  }
  for (const RequestId id : requests) scheduler_.fail(id, text("{} failed: {}", what, cause));
}

void HostWork::run(const StepPlan& plan) {
  const TraceRange range("host work");
  if (plan.totals.mask_rows > 0) make_masks(plan);  // first: this needs nothing from the device
  process_logits(plan);
}

bool HostWork::drafts_for(const StepPlan& plan) const {
  return drafter_ != nullptr && std::ranges::any_of(plan.spans, checks_drafts);
}

void HostWork::draft(const StepPlan& plan) {
  const TraceRange range("draft");
  std::vector<DraftView> views;
  std::vector<RequestId> requests;
  std::vector<const Span*> spans;
  for (const Span& span : plan.spans) {
    const Sequence& sequence = scheduler_.sequence_in(span.slot);
    if (!checks_drafts(span) || has_ended(sequence)) continue;
    views.push_back({sequence.job->id, sequence.news.index, sequence.tokens, span.tokens - 1});
    requests.push_back(sequence.job->id);
    spans.push_back(&span);
  }
  if (!views.empty()) guard(requests, "the drafter", [&] { drafter_(views); });
  for (std::size_t i = 0; i < views.size(); ++i) {
    Sequence& sequence = scheduler_.sequence_in(spans[i]->slot);
    std::vector<Token>& drafts = views[i].drafts;
    drafts.resize(std::min<std::size_t>(drafts.size(), spans[i]->tokens - 1));
    guard({&requests[i], 1}, "the drafter", [&] {
      for (const Token token : drafts) {
        require(token >= 0 && token < vocab_,
                "it gave token id {}; the model's vocabulary has ids from 0 to {}", token,
                vocab_ - 1);
      }
    });
    if (has_ended(sequence) || drafts.empty()) continue;
    runner_.write_drafts(sequence.slot, drafts);
    sequence.drafts = std::move(drafts);
  }
}

void HostWork::make_masks(const StepPlan& plan) {
  const std::size_t words = ceil_div(vocab_, 32);
  masks_.assign(plan.totals.mask_rows * words, ~0U);
  for (const Span& span : plan.spans) {
    Sequence& sequence = scheduler_.sequence_in(span.slot);
    if (span.first_mask < 0 || has_ended(sequence)) continue;
    const std::span masks =
        std::span(masks_).subspan(span.first_mask * words, span.sampled * words);
    const RequestId id = sequence.job->id;
    guard({&id, 1}, "the constraint", [&] { make_span_masks(sequence, span, masks); });
  }
  runner_.write_masks(masks_);
}

// Row j's mask is for the state after j drafts. Rows past a draft that cannot be accepted keep all
// tokens: what they sample is never used.
void HostWork::make_span_masks(Sequence& sequence, const Span& span,
                               std::span<std::uint32_t> masks) const {
  const Job& job = *sequence.job;
  if (sequence.constraint == nullptr) sequence.constraint = job.request.make_constraint();
  require(sequence.constraint != nullptr, "make_constraint returned null");
  Constraint& constraint = *sequence.constraint;
  while (job.prompt_length() + sequence.constrained < std::ssize(sequence.tokens)) {
    constraint.advance(sequence.tokens[job.prompt_length() + sequence.constrained++]);
  }
  const std::size_t words = masks.size() / span.sampled;
  sequence.dead_end = -1;
  int row = 0;
  for (;; ++row) {
    const std::span mask = masks.subspan(row * words, words);
    std::ranges::fill(mask, 0);
    constraint.allow(mask);
    if (vocab_ % 32 != 0) mask.back() &= (1U << vocab_ % 32) - 1;
    if (std::ranges::all_of(mask, [](std::uint32_t word) { return word == 0; })) {
      sequence.dead_end = row;
      break;
    }
    if (row + 1 == span.sampled || row == std::ssize(sequence.drafts)) break;
    const Token draft = sequence.drafts[row];
    if ((mask[draft / 32] >> draft % 32 & 1) == 0 || job.ends_on(draft)) break;
    constraint.advance(draft);
  }
  if (row > 0) constraint.roll_back(row);
}

void HostWork::process_logits(const StepPlan& plan) {
  std::vector<int> rows;
  std::vector<const Sequence*> sequences;
  for (const Span& span : plan.spans) {
    const Sequence& sequence = scheduler_.sequence_in(span.slot);
    if (span.sampled == 0 || !sequence.processed || has_ended(sequence)) continue;
    rows.push_back(span.first_logit + span.scored);
    sequences.push_back(&sequence);
  }
  if (rows.empty()) return;
  logits_.resize(rows.size() * vocab_);
  runner_.read_logits(rows, logits_.data());

  const auto view_of = [&](std::size_t i) {
    return LogitsView{sequences[i]->job->id, sequences[i]->news.index, sequences[i]->tokens,
                      std::span(logits_).subspan(i * vocab_, vocab_)};
  };
  for (std::size_t i = 0; i < rows.size(); ++i) {
    const Job& job = *sequences[i]->job;
    if (job.request.logits_processor == nullptr || has_ended(*sequences[i])) continue;
    guard({&job.id, 1}, "the logits processor", [&] { job.request.logits_processor(view_of(i)); });
  }
  std::vector<LogitsView> views;
  std::vector<RequestId> requests;
  for (std::size_t i = 0; i < rows.size(); ++i) {
    const Job& job = *sequences[i]->job;
    if (!job.request.use_batched_logits_processor || has_ended(*sequences[i])) continue;
    views.push_back(view_of(i));
    requests.push_back(job.id);
  }
  if (!views.empty()) guard(requests, "the batched logits processor", [&] { batched_(views); });
  runner_.write_logits(rows, logits_.data());
}

}  // namespace tokenmill

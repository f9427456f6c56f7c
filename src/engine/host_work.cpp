#include "engine/host_work.h"

#include <cxxabi.h>

#include <algorithm>
#include <bit>
#include <cmath>

#include "base/error.h"
#include "device/trace.h"
#include "scheduler/beam_search.h"

namespace tokenmill {
namespace {

constexpr int kLeastMaskRows = 64;

bool has_ended(const Sequence& sequence) { return sequence.status == Sequence::Status::kEnded; }

// A slot without a beam has an inert span.
bool is_sampled(const Sequence& sequence) {
  return !has_ended(sequence) &&
         (!sequence.is_beam || sequence.state->search->is_live(sequence.news.index));
}

bool checks_drafts(const Span& span) { return span.start == Span::kOnDevice && span.tokens > 1; }

bool mask_allows(std::span<const std::uint32_t> mask, Token token) {
  return (mask[token / 32] >> token % 32 & 1) != 0;
}

bool can_be_sampled(std::span<const float> logits) {
  return std::ranges::none_of(logits, [](float logit) { return std::isnan(logit); }) &&
         std::ranges::any_of(logits, [](float logit) { return logit > -INFINITY; });
}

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

void HostWork::run(const StepPlan& plan, int ticket) {
  const TraceRange range("host work");
  // First, because it needs nothing from the device.
  if (plan.totals.mask_rows > 0) make_masks(plan, ticket);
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
    views.push_back({sequence.state->id, sequence.news.index, sequence.tokens, span.tokens - 1});
    requests.push_back(sequence.state->id);
    spans.push_back(&span);
  }
  if (!views.empty()) guard(requests, "the drafter", [&] { drafter_(views); });
  for (std::size_t i = 0; i < views.size(); ++i) {
    Sequence& sequence = scheduler_.sequence_in(spans[i]->slot);
    std::vector<Token>& drafts = views[i].drafts;
    drafts.resize(std::min<std::size_t>(drafts.size(), spans[i]->tokens - 1));
    guard({&requests[i], 1}, "the drafter", [&] {
      const int vocab = sequence.state->vocab;
      for (const Token token : drafts) {
        require(token >= 0 && token < vocab,
                "it gave token id {}; the model's vocabulary has ids from 0 to {}", token,
                vocab - 1);
      }
    });
    if (has_ended(sequence) || drafts.empty()) continue;
    runner_.write_drafts(sequence.slot, drafts);
    sequence.drafts = std::move(drafts);
  }
}

// The upload from it does not wait for the forward pass, so the next step is launched in time. The
// ticket's last one has ended, because its step has committed.
std::span<std::uint32_t> HostWork::mask_memory(int rows, int ticket) {
  Buffer& masks = masks_[ticket];
  const std::int64_t row_bytes = ceil_div(vocab_, 32) * std::int64_t{sizeof(std::uint32_t)};
  if (masks.bytes() < rows * row_bytes) {
    const unsigned room = std::bit_ceil(static_cast<unsigned>(std::max(rows, kLeastMaskRows)));
    masks = device_.allocate_host(room * row_bytes, "the masks of constraints");
  }
  return {masks.data<std::uint32_t>(), rows * row_bytes / sizeof(std::uint32_t)};
}

void HostWork::make_masks(const StepPlan& plan, int ticket) {
  struct Task {
    Sequence* sequence = nullptr;
    const Span* span = nullptr;
    std::exception_ptr error{};
    std::chrono::nanoseconds time{};
  };
  const std::size_t words = ceil_div(vocab_, 32);
  const std::span<std::uint32_t> masks = mask_memory(plan.totals.mask_rows, ticket);
  std::ranges::fill(masks, ~0U);
  const auto rows_of = [&](const Span& span) {
    return masks.subspan(span.first_mask * words, span.sampled * words);
  };
  prepare_beams(plan, masks);
  std::vector<Task> independent;
  for (const Span& span : plan.spans) {
    Sequence& sequence = scheduler_.sequence_in(span.slot);
    if (span.first_mask < 0 || !is_sampled(sequence)) continue;
    guard({&sequence.state->id, 1}, "the constraint", [&] {
      if (sequence.slow_masks) return slow_masks_.take(sequence, rows_of(span), ticket);
      std::unique_ptr<Constraint>& constraint = sequence.constraint;
      if (constraint == nullptr) constraint = sequence.state->request.make_constraint();
      require(constraint != nullptr, "make_constraint returned null");
      if (!constraint->is_independent()) return make_span_masks(sequence, span, rows_of(span));
      independent.push_back({&sequence, &span});
    });
  }
  if (!independent.empty()) {
    if (!mask_threads_) mask_threads_.emplace(slow_masks_.threads());
    mask_threads_->for_each(std::ssize(independent), [&](std::int64_t i, int /*thread*/) {
      Task& task = independent[i];
      const TimePoint start = std::chrono::steady_clock::now();
      try {
        make_span_masks(*task.sequence, *task.span, rows_of(*task.span));
      } catch (...) {
        task.error = std::current_exception();
      }
      task.time = std::chrono::steady_clock::now() - start;
    });
  }
  for (const Task& task : independent) {
    // Beams cannot sit out a step one by one.
    if (!task.sequence->is_beam) slow_masks_.charge(*task.sequence, task.time, ticket);
    if (task.error == nullptr) continue;
    guard({&task.sequence->state->id, 1}, "the constraint",
          [&] { std::rethrow_exception(task.error); });
  }
  runner_.write_masks(masks);
}

// Constraints fork before any of them moves on.
void HostWork::prepare_beams(const StepPlan& plan, std::span<std::uint32_t> masks) {
  const std::size_t words = ceil_div(vocab_, 32);
  for (const PlannedBeam& planned : plan.beams) {
    Sequence& beam = scheduler_.sequence_in(planned.slot);
    if (!is_sampled(beam)) continue;
    const Sequence* parent = std::exchange(beam.forked_from, nullptr);
    if (parent != nullptr && parent->constraint != nullptr) {
      guard({&beam.state->id, 1}, "the constraint", [&] {
        beam.constraint = parent->constraint->clone();
        if (beam.constraint != nullptr) beam.constrained = parent->constrained;
      });
    }
    if (planned.endings < 0) continue;
    guard({&beam.state->id, 1}, "the search for a beam's endings", [&] {
      beam.state->search->mark_endings(beam, masks.subspan(planned.endings * words, words));
    });
  }
}

// Row j's mask is for the state after j drafts. Rows past a draft that cannot be accepted keep all
// tokens: what they sample is never used.
void HostWork::make_span_masks(Sequence& sequence, const Span& span,
                               std::span<std::uint32_t> masks) const {
  const RequestState& state = *sequence.state;
  Constraint& constraint = *sequence.constraint;
  while (state.prompt_length() + sequence.constrained < std::ssize(sequence.tokens)) {
    constraint.advance(sequence.tokens[state.prompt_length() + sequence.constrained++]);
  }
  const std::size_t words = masks.size() / span.sampled;
  int row = 0;
  for (;; ++row) {
    const std::span mask = masks.subspan(row * words, words);
    fill_mask(constraint, mask, state.vocab);
    if (row + 1 == span.sampled || row == std::ssize(sequence.drafts)) break;
    const Token draft = sequence.drafts[row];
    if (!mask_allows(mask, draft) || state.ends_on(draft)) break;
    constraint.advance(draft);
  }
  if (row > 0) constraint.roll_back(row);
}

void HostWork::process_logits(const StepPlan& plan) {
  std::vector<int> rows;
  std::vector<const Sequence*> sequences;
  for (const Span& span : plan.spans) {
    const Sequence& sequence = scheduler_.sequence_in(span.slot);
    if (span.sampled == 0 || !sequence.processed || !is_sampled(sequence)) continue;
    rows.push_back(span.first_logit + span.scored);
    sequences.push_back(&sequence);
  }
  if (rows.empty()) return;
  logits_.resize(rows.size() * vocab_);
  runner_.read_logits(rows, logits_.data());

  const auto view_of = [&](std::size_t i) {
    return LogitsView{sequences[i]->state->id, sequences[i]->news.index, sequences[i]->tokens,
                      std::span(logits_).subspan(i * vocab_, sequences[i]->state->vocab)};
  };
  // What the model itself got wrong is for the sampler to report.
  std::vector<bool> came_sound(rows.size());
  for (std::size_t i = 0; i < rows.size(); ++i) {
    came_sound[i] = can_be_sampled(view_of(i).logits);
    const RequestState& state = *sequences[i]->state;
    if (state.request.logits_processor == nullptr || has_ended(*sequences[i])) continue;
    guard({&state.id, 1}, "the logits processor",
          [&] { state.request.logits_processor(view_of(i)); });
  }
  std::vector<LogitsView> views;
  std::vector<RequestId> requests;
  for (std::size_t i = 0; i < rows.size(); ++i) {
    const RequestState& state = *sequences[i]->state;
    if (!state.request.use_batched_logits_processor || has_ended(*sequences[i])) continue;
    views.push_back(view_of(i));
    requests.push_back(state.id);
  }
  if (!views.empty()) guard(requests, "the batched logits processor", [&] { batched_(views); });
  for (std::size_t i = 0; i < rows.size(); ++i) {
    if (came_sound[i] && !can_be_sampled(view_of(i).logits)) {
      scheduler_.fail(sequences[i]->state->id, "the logits processors left NaN, or only -inf");
    }
  }
  runner_.write_logits(rows, logits_.data());
}

}  // namespace tokenmill

// The lifecycle of requests: submission, commit, ending and responses.
#include "scheduler/scheduler.h"

#include <algorithm>
#include <numeric>

#include "base/error.h"
#include "lora/adapter_cache.h"
#include "scheduler/beam_search.h"

namespace tokenmill {
namespace {

const char* no_token_error(const Sequence& sequence) {
  return sequence.masked ? "the constraint allows no token, or only banned ones"
                         : "the request's bans leave no token";
}

}  // namespace

Scheduler::Scheduler(const SlabLayout& layout, const SchedulerSetup& setup)
    : setup_(setup),
      page_tokens_(layout.page_tokens()),
      cache_(layout, setup.cache, setup.pools, setup.limits.slots),
      features_(setup.limits),
      heap_(setup.limits.slots * kSlotListWords, setup.limits.heap_words),
      by_slot_(setup.limits.slots),
      free_slots_(setup.limits.slots),
      draft_policy_(setup.drafts, setup.draft_rule),
      pacing_(setup.pace_unit, cache_.store().capacity() / cache_.block_cost() * page_tokens_,
              setup.limits.slots),
      trimming_(setup.tile_rows),
      fair_share_(setup.fair_rows && setup.policies.capacity != CapacityPolicy::kStaticBatch) {
  std::iota(free_slots_.rbegin(), free_slots_.rend(), 0);
}

void Scheduler::submit(std::unique_ptr<RequestState> state) {
  if (setup_.draft_pool)
    state->settings.pool_scope = draft_pool_.cache_namespace(state->request.cache.salt);
  state->cache_epoch = cache_epoch_;
  if (!state->segments.keys().empty()) {
    state->feature_scope = setup_.cache.block_reuse
                               ? text("epoch {} salt {}", cache_epoch_, state->request.cache.salt)
                               : text("request {}", state->id);
  }
  queue_.push(*state);
  fair_share_.note_prompt(*state);
  pacing_.add_request(state->prompt_length(),
                      state->sequences.front().max_length - state->prompt_length());
  ++totals_.queued_requests;
  const RequestId id = state->id;
  requests_.emplace(id, std::move(state));
}

void Scheduler::cancel(RequestId request, std::optional<int> choice) {
  const auto found = requests_.find(request);
  if (found == requests_.end()) return;
  RequestState& state = *found->second;
  if (!choice || state.search) {
    end_request(state, std::nullopt);
  } else if (*choice >= 0 && *choice < std::ssize(state.sequences)) {
    end(state.sequences[*choice], FinishReason::kCancelled);
  }
  settle();
}

void Scheduler::fail(RequestId request, const std::string& error) {
  const auto found = requests_.find(request);
  if (found == requests_.end()) return;
  end_request(*found->second, error);
  settle();
}

void Scheduler::end_all(const std::optional<std::string>& error) {
  for (const auto& [id, state] : requests_) end_request(*state, error);
  settle();
}

void Scheduler::reset_prefix_cache() {
  if (!idle()) ++cache_epoch_;
  features_.clear();
  cache_.store().drop_unheld();
}

void Scheduler::end_request(RequestState& state, const std::optional<std::string>& error) {
  if (state.open == 0) return;
  state.error = error;
  for (Sequence& sequence : state.sequences) end(sequence, FinishReason::kCancelled);
}

void Scheduler::end(Sequence& sequence, FinishReason reason) {
  const Sequence::Status status = std::exchange(sequence.status, Sequence::Status::kEnded);
  if (status == Sequence::Status::kEnded) return;
  if (status == Sequence::Status::kRunning) ++leaving_;
  if (status != Sequence::Status::kWaiting) {
    cache_.publish_tail(sequence.slot, sequence.key(), sequence.computed);
    if (setup_.draft_pool) draft_pool_.add(sequence.state->settings.pool_scope, sequence.tokens);
    const int prompt = sequence.state->prompt_length();
    pacing_.add_reply(static_cast<int>(sequence.tokens.size()) - prompt,
                      sequence.max_length - prompt);
  } else if (!sequence.tokens.empty()) {
    next_.remove(&sequence);
  }
  sequence.news.finish_reason = reason;
  RequestState& state = *sequence.state;
  if (state.search) {
    for (Sequence& follower : state.search->followers()) follower.status = sequence.status;
  }
  if (--state.open == 0) {
    if (!state.metrics.first_scheduled) queue_.erase(state);
    --(state.metrics.first_scheduled ? totals_.active_requests : totals_.queued_requests);
    ++totals_.finished_requests;
  }
  if (state.open == 0 || state.streaming) report(state);
}

void Scheduler::report(RequestState& state) {
  if (state.awaits_scores()) return;
  if (!std::exchange(state.report_due, true)) due_.push_back(&state);
}

void Scheduler::commit(const StepPlan& plan, const std::int32_t* results, TimePoint now) {
  pacing_.committed(plan, now);
  --in_flight_;
  cache_.store().finish_transfers(plan);
  for (const PageCopy& copy : plan.copies) {
    cache_.finish_copy(copy);
    --by_slot_[copy.slot]->in_flight;
  }
  const auto sequence_of = [&](std::size_t i) {
    return by_slot_[plan.spans[std::min(i, plan.spans.size() - 1)].slot];
  };
  for (std::size_t i = 0; i < plan.spans.size(); ++i) {
    prefetch_start(sequence_of(i + 2 * kPrefetchDistance));
    const Sequence& soon = *sequence_of(i + kPrefetchDistance);
    prefetch_start(soon.state);
    __builtin_prefetch(soon.tokens.data() + soon.tokens.size());
    cache_.prefetch(soon.slot);
    commit_span(plan.spans[i], results, now);
  }
  for (const BeamGroup& group : plan.beam_groups) commit_beams(plan, group, results, now);
  if (!plan.spans.empty()) ++totals_.steps;
  totals_.tower_runs += std::ssize(plan.segments.tower_runs);
  settle();
}

void Scheduler::commit_span(const Span& span, const std::int32_t* results, TimePoint now) {
  Sequence& sequence = *by_slot_[span.slot];
  --sequence.in_flight;
  if (sequence.status == Sequence::Status::kEnded || sequence.spoiled) return;
  RequestState& state = *sequence.state;
  const int vocab = setup_.limits.vocab;
  const auto& record = *reinterpret_cast<const SpanRecord*>(results + span.record);
  for (int row = 0; row < span.scored; ++row) {
    const std::int32_t* scores = results + span.row_record(row, vocab);
    if (scores[0] == RowFormat::kBadLogits) return fail_for_nan(state);
    state.add_score(scores);
  }
  if (span.beam >= 0) return;  // its group follows
  // Token by token, so that a stop inside accepted drafts ends the sequence exactly there.
  FinishReason reason = FinishReason::kNone;
  int added = 0;
  const bool encodes = setup_.limits.encodes;
  if (encodes && span.sampled > 0 &&
      !state.finish_encoding(results + span.row_record(span.scored, vocab), span.sampled_format)) {
    return meet_nan(sequence, span);
  }
  while (!encodes && span.sampled > 0 && added < record.accepted && reason == FinishReason::kNone) {
    const std::int32_t* row = results + span.row_record(span.scored + added, vocab);
    if (row[0] == RowFormat::kBadLogits) return meet_nan(sequence, span);
    if (row[0] == RowFormat::kAllBanned) return end_request(state, no_token_error(sequence));
    reason = state.add_token(sequence, row, span.sampled_format);
    ++added;
    ++totals_.generated_tokens;
    ++state.metrics.generated_tokens;
  }
  const int start = sequence.computed;
  if (span.start == Span::kOnDevice) {
    sequence.computed += added;
    sequence.planned_least += added - 1;
    sequence.planned_most -= span.tokens - added;
    if (span.tokens > 1)
      count_drafts(sequence, span.tokens - 1, added - 1, reason != FinishReason::kNone);
  } else {
    sequence.computed += span.tokens;
    totals_.prompt_tokens += span.tokens;
  }
  if (span.output_backlog >= 0) {
    sequence.add_outputs(results + span.output_record(vocab), start - span.output_backlog,
                         setup_.limits);
  }
  cache_.advance(span.slot, sequence.key(), sequence.computed);
  if (span.sampled == 0) return;
  if (encodes) {
    state.metrics.first_token = state.metrics.last_token = now;
    return end(sequence, FinishReason::kLength);
  }

  if (setup_.drafts > 0) sequence.drafts.assign(record.drafts, record.drafts + record.draft_count);
  ++state.metrics.generation_steps;
  state.metrics.last_token = now;
  const bool first = !state.metrics.first_token;
  if (first) state.metrics.first_token = now;
  if (state.streaming &&
      (first || ++state.unreported_steps >= std::int64_t{setup_.stream_interval} * state.open ||
       setup_.stream_interval == 1)) {
    report(state);
  }
  if (reason == FinishReason::kNone) {
    if (std::ssize(sequence.tokens) >= sequence.slot_length) recompute(sequence);
    return;
  }
  // The device knows these two ends, so later steps leave its state alone. It runs past the others.
  if (reason == FinishReason::kLength || state.ends_on(sequence.tokens.back())) {
    cache_.publish_final_state(span.slot, sequence.key(), sequence.computed, added > 1);
  }
  end(sequence, reason);
}

void Scheduler::commit_beams(const StepPlan& plan, const BeamGroup& group,
                             const std::int32_t* results, TimePoint now) {
  const std::span spans = std::span(plan.spans).subspan(group.first_span, group.spans);
  const Span& first = spans.front();
  Sequence& leader = *by_slot_[first.slot];
  if (leader.status == Sequence::Status::kEnded || leader.spoiled) return;
  RequestState& state = *leader.state;
  BeamSearch& search = *state.search;
  const int vocab = setup_.limits.vocab;
  std::vector<const std::int32_t*> rows(group.spans);
  for (int number = 0; number < group.spans && group.width > 0; ++number) {
    if (!search.is_live(number)) continue;
    rows[number] = results + spans[number].row_record(spans[number].scored, vocab);
    if (rows[number][0] == RowFormat::kBadLogits) return meet_nan(leader, first);
  }
  const int computed = group.position + first.tokens;
  for (int number = 0; number < group.spans; ++number) {
    const Span& span = spans[number];
    Sequence& beam = search.beam(number);
    beam.computed = computed;
    if (span.start != Span::kOnDevice) totals_.prompt_tokens += span.tokens;
    if (span.output_backlog < 0 || !search.is_live(number)) continue;
    beam.add_outputs(results + span.output_record(vocab), group.position - span.output_backlog,
                     setup_.limits);
  }
  // Before the choices, whose forks only a later step carries out.
  BeamPages& pages = cache_.beam_pages(leader.slot);
  if (group.width > 0) {
    pages.share(search.agree(), leader.planned_least);
    // A drafter's state that looks ahead is not that of a beam's own tokens.
    if (cache_.lookahead() == 0) leader.key_length = search.trunk();
  }
  pages.advance(computed);
  cache_.advance(leader.slot, leader.key(), computed);
  if (group.width == 0) return;

  --search.choosing;
  if (!search.has_begun()) {
    state.add_last_context_logits(rows.front(), first.sampled_format);
    state.metrics.first_token = now;
  }
  state.metrics.last_token = now;
  const bool over = search.follow(reinterpret_cast<const BeamRecord*>(results + group.record), rows,
                                  first.sampled_format);
  const int live = search.live_beams();
  totals_.generated_tokens += live;
  state.metrics.generated_tokens += live;
  state.metrics.generation_steps += live;
  if (over && !search.found_any()) return end_request(state, no_token_error(leader));
  if (over) return end(leader, FinishReason::kLength);
  if (std::ssize(leader.tokens) >= leader.slot_length) recompute(leader);
}

// Tensor cores multiply masked values by zero, so NaN at one token also reaches earlier tokens of
// its tile. It may thus have come from a rejected draft, or from another request through the
// prefix cache. The sequence is then recomputed once, with neither.
void Scheduler::meet_nan(Sequence& sequence, const Span& span) {
  const bool checked_drafts = span.start == Span::kOnDevice && span.tokens > 1;
  if (sequence.retried || !(checked_drafts || cache_.has_hit(span.slot))) {
    return fail_for_nan(*sequence.state);
  }
  sequence.spoiled = sequence.retried = sequence.minimal_pages = true;
  recompute(sequence);
}

void Scheduler::recompute(Sequence& sequence) {
  if (std::exchange(sequence.status, Sequence::Status::kPreempted) == Sequence::Status::kRunning) {
    ++leaving_;
  }
}

void Scheduler::fail_for_nan(RequestState& state) {
  for (Sequence& sequence : state.sequences) sequence.spoiled = true;
  end_request(
      state,
      text("{}; check its weights and the adapter's, and if the dtype is float16 try bfloat16",
           setup_.limits.encodes ? "the model's output holds NaN or an infinity"
                                 : "the model's logits hold NaN, or only -inf"));
}

// For a span that had rows for `room` drafts.
void Scheduler::count_drafts(Sequence& sequence, int room, int accepted, bool ended) {
  const int drafted = std::min(room, static_cast<int>(sequence.drafts.size()));
  sequence.state->metrics.drafted_tokens += drafted;
  sequence.state->metrics.accepted_drafts += accepted;
  totals_.drafted_tokens += drafted;
  totals_.accepted_drafts += accepted;
  if (drafted > 0) ++totals_.draft_checks;
  draft_policy_.observe(ended ? accepted : room, accepted);
}

void Scheduler::free_slot(Sequence& sequence) {
  by_slot_[sequence.slot] = nullptr;
  free_slots_.push_back(std::exchange(sequence.slot, -1));
}

// Writes the responses that are due, and frees whatever no step in flight can touch any more.
void Scheduler::settle() {
  std::vector<RequestState*> spent;
  for (RequestState* state : std::exchange(due_, {})) {
    responses_.push_back(state->take_response());
    if (state->open == 0 && state->slots == 0) spent.push_back(state);
  }
  const auto leaves = [&](Sequence* sequence) {
    if (sequence->status == Sequence::Status::kRunning || sequence->in_flight > 0) return false;
    cache_.close(sequence->slot);
    sequence->features.reset();
    if (std::exchange(sequence->spoiled, false)) {
      cache_.forget(cache_namespace(*sequence->state, sequence->long_rope), sequence->key());
    }
    free_slot(*sequence);
    --leaving_;
    RequestState& state = *sequence->state;
    if (state.search) {
      for (Sequence& follower : state.search->followers()) free_slot(follower);
      followers_ -= state.search->beams() - 1;
    }
    if (--state.slots == 0 && state.open == 0) spent.push_back(&state);
    if (state.slots == 0 && state.has_long_lists()) {
      heap_.free(std::exchange(state.long_lists, {}));
      state.long_lists_uploaded = false;
    }
    if (sequence->status == Sequence::Status::kPreempted) {
      sequence->status = Sequence::Status::kWaiting;
      const auto younger = [&](const Sequence* other) { return other->state->id > state.id; };
      next_.insert(std::ranges::find_if(next_, younger), sequence);
      ++state.metrics.preemptions;
      ++totals_.preemptions;
    } else {
      crowded_ = false;
    }
    return true;
  };
  if (leaving_ > 0) std::erase_if(holders_, leaves);
  for (RequestState* state : spent) {
    if (!setup_.cache.block_reuse && state->sequences.size() > 1) {
      for (const bool long_rope : {false, true}) {
        PrefixNode* root = cache_.store().tree().find_root(cache_namespace(*state, long_rope));
        if (root != nullptr) cache_.store().drop_unheld(root);
      }
    }
    if (state->adapter) setup_.adapters->release(std::move(state->adapter), state->holds_adapter);
    requests_.erase(RequestId{state->id});
  }
}

Sequence* Scheduler::open_sequence(RequestId request, int choice) const {
  const auto found = requests_.find(request);
  if (found == requests_.end()) return nullptr;
  Sequence& sequence = found->second->sequences[choice];
  return sequence.status == Sequence::Status::kEnded ? nullptr : &sequence;
}

std::vector<Response> Scheduler::take_responses() { return std::exchange(responses_, {}); }

Statistics Scheduler::statistics() const {
  Statistics statistics = totals_;
  statistics.kv_cache = cache_.stats();
  return statistics;
}

void Scheduler::audit() const {
  cache_.audit();
  for (const Sequence* sequence : holders_) {
    require<Error>(by_slot_[sequence->slot] == sequence, "audit: a slot has two sequences");
  }
  int heap_words = setup_.limits.slots * kSlotListWords + heap_.free_words();
  for (const auto& [id, state] : requests_) heap_words += state->long_lists.words;
  require<Error>(heap_words == setup_.limits.heap_words, "audit: lists leaked");
  require<Error>(std::ssize(holders_) + followers_ + std::ssize(free_slots_) == setup_.limits.slots,
                 "audit: slots leaked");
  if (!idle()) return;
  require<Error>(holders_.empty() && next_.empty() && queue_.empty() &&
                     totals_.queued_requests == 0 && totals_.active_requests == 0,
                 "audit: sequences outlived their requests");
  require<Error>(cache_.store().available() == cache_.store().capacity(), "audit: pages leaked");
  require<Error>(!features_.any_held(), "audit: features are still held");
  require<Error>(setup_.adapters == nullptr || setup_.adapters->holds() == 0,
                 "audit: adapters are still held");
}

}  // namespace tokenmill

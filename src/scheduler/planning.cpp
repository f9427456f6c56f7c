// The scheduler's choices: who is admitted, who gets how many tokens, and who is preempted.
#include <algorithm>

#include "base/error.h"
#include "base/portable.h"
#include "lora/adapter_cache.h"
#include "scheduler/beam_search.h"
#include "scheduler/scheduler.h"

namespace tokenmill {
namespace {

// Sequences that wait for their adapters, or for room for their lists. Each plan looks at all of
// them again.
constexpr std::size_t kMostPassed = 1024;

bool is_running(const Sequence* sequence) { return sequence->status == Sequence::Status::kRunning; }

}  // namespace

StepPlan Scheduler::plan(TimePoint now) {
  for (;;) {
    StepPlan plan;
    adapter_waits_ = {};
    const bool freed = fill(plan, now);
    for (const auto& [request, error] : adapter_waits_.failures) fail(request, error);
    if (!plan.empty()) {
      ++in_flight_;
      pacing_.planned(now);
    }
    if (in_flight_ > 0 || requests_.empty()) return plan;
    if (freed || !adapter_waits_.failures.empty()) continue;
    if (awaits_masks_ || (adapter_waits_.any && holders_.empty())) return plan;
    unblock();
  }
}

// Returns whether it freed pages too late for this plan to use them.
bool Scheduler::fill(StepPlan& plan, TimePoint now) {
  const StepLimits& limits = setup_.limits;
  const bool guarantee = setup_.policies.capacity != CapacityPolicy::kMaxUtilization;
  cache_.store().begin_plan(now);
  features_.begin_plan();
  Capacity capacity(cache_, holders_, guarantee);
  StepBuilder builder(limits, {cache_, features_, capacity}, plan, setup_.draft_reach);
  plan.spans.reserve(std::min<std::size_t>(limits.slots, holders_.size() + 64));

  const int demand = add_generations(builder, plan);
  limit_prompt_rows(builder, plan);
  const std::size_t before = holders_.size();
  if (guarantee || builder.starved().empty()) admit(capacity, builder.rows_left() - demand, now);
  read_prompts_ = demand > 0 || holders_.size() > before;
  if (read_prompts_) add_chunks(builder);
  if (!plan.segments.rows.empty()) plan.segments.rows.resize(plan.totals.rows);
  const bool full = free_slots_.empty() || crowded_ || making_way_;
  fair_share_.end_plan(found_no_room_ || awaits_lists_ || adapter_waits_.for_room ||
                       !builder.starved().empty() || (full && !(queue_.empty() && next_.empty())));
  awaits_masks_ = builder.awaits_masks();
  if (!plan.spans.empty()) making_way_ = false;
  if (setup_.drafts > 0 && !plan.spans.empty()) plan_drafting(plan);

  const std::int64_t preemptions = totals_.preemptions;
  if (!guarantee && !builder.starved().empty()) preempt_for(builder.starved());
  // With a host tier, keep two steps' worth of pages free, so that no step waits for an eviction.
  const std::int64_t headroom = std::min(
      cache_.store().capacity() / 8, cache_.block_cost() * 2 * ceil_div(limits.rows, page_tokens_));
  return cache_.store().make_room(headroom, plan) || totals_.preemptions > preemptions;
}

// Returns the rows that the running prompts should be able to count on.
int Scheduler::add_generations(StepBuilder& builder, const StepPlan& plan) {
  const int drafts = std::min(proposed_, draft_room());
  const bool pipelined = setup_.microbatches > 0;
  const int room = pipelined ? generation_room() : 0;
  // Otherwise the number of sequences is not that of the rows.
  const bool row_each = drafts <= 0 && !pipelined && !read_prompts_ && followers_ == 0;
  trimming_.turn(row_each ? static_cast<int>(holders_.size()) - leaving_ : 0, holders_.size());
  std::vector<Sequence*> skipping;
  std::vector<Sequence*> wide;
  std::vector<Sequence*> leaders;
  int demand = 0;
  const auto ahead = [&](std::size_t i) { return holders_[std::min(i, holders_.size() - 1)]; };
  for (std::size_t i = 0; i < holders_.size(); ++i) {
    __builtin_prefetch(ahead(i + 3 * kPrefetchDistance));
    cache_.prefetch(ahead(i + 2 * kPrefetchDistance)->slot);
    cache_.prefetch_tables(ahead(i + kPrefetchDistance)->slot);
    Sequence* sequence = holders_[i];
    if (!is_running(sequence)) continue;
    if (sequence->feeding()) {
      demand += demand_of(*sequence);
      fair_share_.note_prompt(*sequence->state);
    } else if (sequence->is_beam) {
      if (!pipelined || sequence->in_flight == 0) leaders.push_back(sequence);
    } else if (fair_share_.limits(*sequence->state)) {
      wide.push_back(sequence);
    } else if (trimming_.skips(i)) {
      skipping.push_back(sequence);
    } else if (!pipelined || (sequence->in_flight == 0 && std::ssize(plan.spans) < room)) {
      builder.add_generation(*sequence, drafts);
    }
  }
  for (Sequence* sequence : skipping) {
    if (!trimming_.fills_tiles(plan.totals.rows)) builder.add_generation(*sequence, drafts);
  }
  if (!skipping.empty() && trimming_.fills_tiles(plan.totals.rows)) ++policy_counts_.trimmed;
  fair_share_.divide(static_cast<int>(plan.spans.size()));
  fair_share_.take_turns(wide, [&](Sequence& sequence) {
    const int rows = plan.totals.rows;
    builder.add_generation(sequence, drafts);
    return plan.totals.rows > rows;
  });
  builder.group_by_adapter();
  for (Sequence* leader : leaders) builder.add_beams(*leader);
  return demand;
}

void Scheduler::limit_prompt_rows(StepBuilder& builder, const StepPlan& plan) {
  const auto limit = [&](int rows, std::int64_t& count) {
    if (rows < builder.rows_left()) ++count;
    builder.leave_rows(rows);
  };
  const int generating = plan.totals.rows;
  if (const auto rows = pacing_.rows_under_load(std::ssize(requests_), generating)) {
    limit(*rows, policy_counts_.paced_under_load);
  }
  if (queue_.empty() && next_.empty() && !read_prompts_) return;  // as a rule, no prompt is left
  const auto streams = [&](const Span& span) { return by_slot_[span.slot]->state->streaming; };
  if (const auto rows = pacing_.rows_beside_streams(generating)) {
    if (std::ranges::any_of(plan.spans, streams)) limit(*rows, policy_counts_.paced_beside_streams);
  }
}

int Scheduler::generation_room() const {
  const auto generates = [](const Sequence* one) { return is_running(one) && !one->feeding(); };
  return ceil_div(static_cast<int>(std::ranges::count_if(holders_, generates)),
                  setup_.microbatches);
}

// Drafts take only the rows that are left when every sequence has had one.
int Scheduler::draft_room() const {
  return setup_.limits.logit_rows / std::max(static_cast<int>(holders_.size()) + followers_, 1) - 1;
}

void Scheduler::plan_drafting(StepPlan& plan) {
  const auto is_beam = [&](const Span& span) { return by_slot_[span.slot]->is_beam; };
  proposed_ = std::ranges::all_of(plan.spans, is_beam)
                  ? 0
                  : draft_policy_.next_length(
                        static_cast<int>(holders_.size()) - leaving_ + followers_, draft_room());
  plan.totals.drafts = proposed_;
  if (setup_.draft_pool) draft_pool_.send(plan, setup_.limits.upload_list_words);
}

// The rows of a step that a prompt should be able to count on.
int Scheduler::demand_of(const Sequence& sequence) const {
  const bool whole = setup_.policies.chunking == ChunkingPolicy::kFirstComeFirstServed;
  return std::min(sequence.fed - sequence.planned_least, whole ? setup_.limits.rows : page_tokens_);
}

// Admits in order, until `rows` are spoken for or one does not fit. Only a sequence that waits for
// its adapter, for room for its long lists, or for another to compute its prefix, is passed over.
void Scheduler::admit(Capacity& capacity, int rows, TimePoint now) {
  const bool batched = setup_.policies.capacity == CapacityPolicy::kStaticBatch;
  const bool takes_new = !batched || holders_.empty();
  std::size_t passed_over = 0;  // for adapters or lists, and which no static batch keeps a slot for
  awaits_lists_ = false;
  found_no_room_ = false;
  for (auto next = next_.begin(); !free_slots_.empty() && (rows > 0 || batched);) {
    if ((crowded_ || making_way_) && !holders_.empty()) return;
    const bool overtakes = takes_new && next == next_.begin() && may_overtake_next();
    if (overtakes) {
      const RequestState* last = nullptr;  // a request's sequences are together
      for (Sequence* passed : next_) {
        if (std::exchange(last, passed->state) != passed->state) ++passed->state->overtaken;
      }
    } else if (next == next_.end() &&
               (!takes_new || queue_.empty() ||
                next_.size() >= free_slots_.size() + std::min(passed_over, kMostPassed))) {
      return;
    }
    if (overtakes || next == next_.end()) {
      std::list<Sequence*> choices;
      RequestState& state = queue_.pop();
      for (Sequence& sequence : state.sequences) {
        if (sequence.status == Sequence::Status::kEnded) continue;
        sequence.tokens.reserve(std::min(sequence.max_length, state.prompt_length() + 256));
        sequence.tokens = state.request.prompt;
        choices.push_back(&sequence);
      }
      next_.splice(std::exchange(next, choices.begin()), choices);
    }
    Sequence& sequence = **next;
    if (!takes_new && !sequence.batched) {
      ++next;
      continue;
    }
    if (sequence.state->adapter && !adapter_is_ready(*sequence.state)) {
      sequence.batched = sequence.state->holds_adapter;
      if (!batched || !sequence.batched) ++passed_over;
      ++next;
      continue;
    }
    const Admission admission = try_admit(sequence, capacity, now);
    found_no_room_ = admission == Admission::kNoRoom;
    if (found_no_room_) return;
    if (admission == Admission::kAwaitsLists) {
      ++passed_over;
      ++next;
    } else if (admission == Admission::kAwaitsPrefix) {
      sequence.batched = true;
      ++next;
    } else {
      rows -= demand_of(sequence);
      next = next_.erase(next);
    }
  }
}

// A request that left the queue and found no room still gives way to a higher priority.
bool Scheduler::may_overtake_next() const {
  if (next_.empty() || queue_.empty()) return false;
  const float priority = queue_.front().request.priority;
  return std::ranges::all_of(next_, [&](const Sequence* sequence) {
    const RequestState& state = *sequence->state;
    return state.request.priority < priority && !state.metrics.first_scheduled &&
           state.overtaken < WaitingQueue::kMostOvertakes;
  });
}

// Once a request finds no room for its adapter, none behind it takes hold of any, so room will
// come.
bool Scheduler::adapter_is_ready(RequestState& state) {
  if (!state.adapter_digest.empty()) return true;
  if (!state.holds_adapter && !adapter_waits_.for_room) {
    state.holds_adapter = setup_.adapters->hold(state.adapter);
    adapter_waits_.for_room = !state.holds_adapter;
  }
  AdapterCache::Residence found;
  if (state.holds_adapter) found = setup_.adapters->residence(*state.adapter);
  if (found.error) adapter_waits_.failures.emplace_back(state.id, *found.error);
  if (found.slot < 0) {
    adapter_waits_.any = true;
    return false;
  }
  state.adapter_digest = std::move(found.digest);
  if (state.adapts_tower) state.feature_scope.insert(0, state.adapter_digest);
  for (Sequence& sequence : state.sequences) {
    sequence.adapter = static_cast<std::int16_t>(found.slot);
    sequence.lora_rank_groups = static_cast<std::int16_t>(found.lora_rank_groups);
  }
  return true;
}

// The choices of a request share its prompt through the prefix cache, under a scope of their own if
// reuse is off.
std::string Scheduler::cache_namespace(const RequestState& state, bool long_rope) const {
  std::string keys = long_rope ? "long " : "";
  if (state.cache_epoch > 0) keys += text("epoch {} ", state.cache_epoch);
  if (setup_.cache.block_reuse)
    return keys + state.adapter_digest + "salt " + state.request.cache.salt;
  return state.sequences.size() > 1 ? text("{}request {}", keys, state.id) : "";
}

Scheduler::Admission Scheduler::try_admit(Sequence& sequence, Capacity& capacity, TimePoint now) {
  RequestState& state = *sequence.state;
  // Once a request finds no room for its lists, none behind it takes any, so room will come.
  const bool needs_heap = state.has_long_lists() && state.slots == 0;
  if (needs_heap && awaits_lists_) return Admission::kAwaitsLists;
  const int beams = state.search ? state.search->beams() : 1;
  if (std::ssize(free_slots_) < beams) return Admission::kNoRoom;
  if (state.search) sequence.key_length = state.search->trunk();
  const int known = sequence.key().size();
  const int short_context = setup_.short_context;
  sequence.long_rope = short_context > 0 && std::ssize(sequence.tokens) > short_context;
  const bool may_outgrow = short_context > 0 && !sequence.long_rope;
  sequence.slot_length =
      may_outgrow ? std::min(sequence.max_length, short_context + 1) : sequence.max_length;
  const CacheClient client{
      .scope = sequence.minimal_pages ? "" : cache_namespace(state, sequence.long_rope),
      .params = &state.request.cache,
      .prompt_length = state.prompt_length(),
      .max_positions = sequence.max_length - 1,
      .minimal_pages = sequence.minimal_pages,
      .beams = beams};
  int reusable = state.scores(sequence) ? state.scored : known - 1;
  const bool reports_outputs = sequence.output_backlog >= 0;
  if (reports_outputs)
    reusable = std::min(reusable, sequence.outputs_taken + setup_.limits.output_backlog);
  PrefixMatch match = cache_.find(client.scope, sequence.key(), reusable);
  if (match.promised) return Admission::kAwaitsPrefix;
  if (needs_heap) {
    const std::optional<ListRef> lists = heap_.allocate(static_cast<int>(state.lists.size()));
    awaits_lists_ = !lists;
    if (!lists) return Admission::kAwaitsLists;
    state.long_lists = *lists;
  }

  const int slot = free_slots_.back();
  for (;;) {
    cache_.open(slot, client, sequence.key(), match);
    if (capacity.admit(slot) || (holders_.empty() && match.tokens == 0)) break;
    cache_.close(slot);
    if (!holders_.empty()) {
      if (needs_heap) heap_.free(std::exchange(state.long_lists, {}));
      return Admission::kNoRoom;
    }
    // Alone it fits, but not beside the page that it would copy from: take less of the match.
    const int whole_blocks = match.tokens / page_tokens_ * page_tokens_;
    match =
        cache_.find(client.scope, sequence.key(), whole_blocks < match.tokens ? whole_blocks : 0);
  }
  cache_.confirm(slot, sequence.key());
  take_slot(sequence);
  holders_.push_back(&sequence);
  if (state.search) {
    for (Sequence& follower : state.search->followers()) take_slot(follower);
    followers_ += beams - 1;
    state.search->restart();
  }
  ++state.slots;
  sequence.status = Sequence::Status::kRunning;
  sequence.needs_setup = true;
  sequence.fed = known;
  sequence.computed = sequence.planned_least = sequence.planned_most = match.tokens;
  if (reports_outputs) sequence.output_backlog = std::max(match.tokens - sequence.outputs_taken, 0);
  if (!state.metrics.first_scheduled) {
    state.metrics.first_scheduled = now;
    state.metrics.cached_tokens = match.tokens;
    totals_.cached_tokens += match.tokens;
    --totals_.queued_requests;
    ++totals_.active_requests;
  }
  return Admission::kAdmitted;
}

void Scheduler::take_slot(Sequence& sequence) {
  sequence.slot = free_slots_.back();
  free_slots_.pop_back();
  by_slot_[sequence.slot] = &sequence;
}

void Scheduler::add_chunks(StepBuilder& builder) {
  std::vector<Sequence*> prompts;
  for (Sequence* sequence : holders_) {
    if (is_running(sequence) && sequence->feeding()) prompts.push_back(sequence);
  }
  const auto left = [](const Sequence* sequence) {
    return sequence->fed - sequence->planned_least;
  };
  const ChunkingPolicy policy = setup_.policies.chunking;
  // Shortest first, so that what they leave of their shares goes to the others.
  if (policy == ChunkingPolicy::kEqualProgress) std::ranges::stable_sort(prompts, {}, left);
  auto sharers = static_cast<int>(prompts.size());
  for (Sequence* sequence : prompts) {
    int tokens = builder.rows_left();
    if (policy == ChunkingPolicy::kEqualProgress) tokens = ceil_div(tokens, sharers--);
    if (policy == ChunkingPolicy::kForceChunk) tokens = page_tokens_;
    // Unchunked, it waits for a step with room. Only a recomputed sequence can outgrow every step.
    if (!setup_.chunked_prefill && left(sequence) > tokens &&
        left(sequence) <= setup_.limits.rows) {
      return;
    }
    if (!fair_share_.allows_chunk(*sequence->state)) continue;
    const int rows = builder.rows_left();
    builder.add_chunk(*sequence, tokens);
    if (builder.rows_left() < rows) fair_share_.count_chunk(*sequence->state);
  }
}

// The youngest make room for those before them. What is already on its way out counts first. No one
// is admitted until those have run: if the room is of no use to them, `unblock` must get its turn.
void Scheduler::preempt_for(const std::vector<Sequence*>& starved) {
  const std::set<const Sequence*> needy(starved.begin(), starved.end());
  auto waiting = static_cast<std::int64_t>(needy.size());
  std::int64_t room = cache_.store().available();
  for (const Sequence* sequence : holders_) {
    if (!is_running(sequence)) room += cache_.claim(sequence->slot).own;
  }
  for (auto victim = holders_.rbegin(); victim != holders_.rend(); ++victim) {
    if (needy.contains(*victim)) --waiting;
    if (room >= waiting * cache_.block_cost()) break;
    if (!is_running(*victim)) continue;
    room += cache_.claim((*victim)->slot).own;
    (*victim)->status = Sequence::Status::kPreempted;
    ++leaving_;
    making_way_ = true;
  }
  settle();
}

// Nothing runs and nothing can. Page costs do not see slabs that several kinds of state have left
// half empty, so under any policy the last resort is to preempt. After that no one joins the
// others until one of them has ended. A sequence that is stuck alone starts again in an empty pool,
// with no more pages than it must have, which is known to fit.
void Scheduler::unblock() {
  require<Error>(!holders_.empty(), "the scheduler can admit nothing into an empty pool");
  Sequence& victim = *holders_.back();
  victim.status = Sequence::Status::kPreempted;
  ++leaving_;
  settle();
  crowded_ = true;
  if (!holders_.empty()) return;
  victim.minimal_pages = true;
  next_.remove(&victim);
  next_.push_front(&victim);
  cache_.store().drop_unheld();
}

}  // namespace tokenmill

#include "simulation.h"

#include <gtest/gtest.h>

#include <cstring>

#include "base/error.h"
#include "base/portable.h"
#include "engine/outputs.h"

namespace tokenmill {
namespace {

constexpr int kSimulatedLength = 1 << 12;

std::uint64_t extend_hash(std::uint64_t hash, Token token) { return mix_bits(hash + token + 1); }
Token token_after(std::uint64_t hash) { return static_cast<Token>(hash % Simulation::kVocab); }

}  // namespace

std::vector<Token> token_range(int first, int count) {
  std::vector<Token> tokens(count);
  for (Token& token : tokens) token = first++ % Simulation::kVocab;
  return tokens;
}

Simulation::Simulation(const SimulationSetup& setup) : setup_(setup), slots_(setup.slots) {
  StateLayout state(setup.page_tokens);
  for (const int window : setup.windows) {
    layers_.push_back(state.declare_paged(window == 0 ? 256 : setup.window_bytes, window));
  }
  if (setup.recurrent) recurrent_ = state.declare_fixed(std::int64_t{600} * setup.page_tokens);
  state.declare_lookahead(setup.lookahead);
  layout_ = std::make_unique<SlabLayout>(state);
  const PoolSizes pools{
      setup.longest > 0
          ? layout_->least_slabs(setup.longest)
          : layout_->slabs_for(std::int64_t{setup.pages} * setup.page_tokens, setup.slots),
      setup.host_pages == 0
          ? 0
          : layout_->slabs_for(std::int64_t{setup.host_pages} * setup.page_tokens, 2)};
  device_.resize(pools.device_slabs * layout_->slab_bytes() / 8);
  host_.resize(pools.host_slabs * layout_->slab_bytes() / 8);
  auto limits = StepLimits::derive(kVocab, setup.slots, setup.rows, kSimulatedLength, *layout_);
  limits.allow_outputs(1, setup.output_backlog);
  const SchedulerSetup wanted{.limits = limits,
                              .pools = pools,
                              .policies = setup.policies,
                              .cache = setup.cache,
                              .chunked_prefill = setup.chunked_prefill,
                              .drafts = setup.drafts,
                              .pace_unit = setup.pace_unit,
                              .tile_rows = setup.tile_rows,
                              .fair_rows = setup.fair_rows};
  scheduler_ = std::make_unique<Scheduler>(*layout_, wanted);
}

RequestId Simulation::submit(Request request) {
  OutputLayout declared;
  declared.declare("routed_experts", sizeof(std::int16_t));
  auto outputs = wanted_outputs(request.output, declared);
  auto state =
      std::make_unique<RequestState>(std::move(request), kSimulatedLength, std::move(outputs));
  state->id = ++last_id_;
  state->vocab = kVocab;
  scheduler_->submit(std::move(state));
  return last_id_;
}

RequestId Simulation::submit(std::vector<Token> prompt, int max_tokens) {
  return submit({.prompt = std::move(prompt), .stop = {.max_tokens = max_tokens}});
}

std::vector<Token> Simulation::expected(const std::vector<Token>& prompt, int max_tokens) {
  std::uint64_t hash = 0;
  for (const Token token : prompt) hash = extend_hash(hash, token);
  std::vector<Token> output;
  while (std::ssize(output) < max_tokens) {
    hash = extend_hash(hash, output.emplace_back(token_after(hash)));
  }
  return output;
}

std::uint64_t& Simulation::cell(const StepPlan& plan, const Span& span, StateRef state,
                                int position) {
  const PageId page =
      plan.pages[state.kind].at(span.table[state.kind] + position / setup_.page_tokens);
  std::uint64_t& part = device_.at((layout_->offset(state.kind, page) + state.offset) / 8);
  return (&part)[position % setup_.page_tokens];
}

void Simulation::run_span(const StepPlan& plan, const Span& span,
                          std::vector<std::int32_t>& results) {
  SlotState& slot = slots_.at(span.slot);
  if (span.setup >= 0) slot = {.max_length = plan.setups[span.setup].settings.max_length};
  const bool generating = span.start == Span::kOnDevice;
  const int start = generating ? slot.position : span.start;
  int tokens = span.tokens;
  if (generating) {  // some of its drafts are right
    tokens = std::min(1 + static_cast<int>(random_() % tokens), slot.max_length - 1 - start);
    if (tokens == 0) return;
  }
  std::uint64_t hash = 0;
  for (int position = 0; position < start; ++position) {
    hash = extend_hash(hash, static_cast<Token>(cell(plan, span, StateLayout::kHistory, position)));
    for (std::size_t layer = 0; layer < layers_.size(); ++layer) {
      const int window = setup_.windows[layer];
      if (window != 0 && position <= start - window) continue;
      require<Error>(cell(plan, span, layers_[layer], position) == hash + layer,
                     "layer {} reads wrong state at {} from {}", layer, position, start);
    }
  }
  require<Error>(!setup_.recurrent || start == 0 || cell(plan, span, recurrent_, 0) == hash,
                 "the recurrent state is not that of position {}", start);
  for (int i = 0; i < tokens; ++i) {
    const Token token = generating ? slot.newest : plan.tokens.at(span.input + i);
    hash = extend_hash(hash, token);
    cell(plan, span, StateLayout::kHistory, start + i) = token;
    for (std::size_t layer = 0; layer < layers_.size(); ++layer) {
      cell(plan, span, layers_[layer], start + i) = hash + layer;
    }
    if (setup_.recurrent) cell(plan, span, recurrent_, 0) = hash;
    if (start + i + 1 == span.snapshot_at) {
      cell(plan, span, recurrent_, setup_.page_tokens) = hash;
    }
    const int row = i - (span.tokens - span.sampled);
    if (row < 0) continue;
    slot.newest = results.at(span.row_record(span.scored + row, kVocab)) = token_after(hash);
    slot.position = start + i + 1;
    results[span.record] = row + 1;
  }
  for (int i = 0; span.output_backlog >= 0 && i < span.output_backlog + tokens; ++i) {
    results.at(span.output_record(kVocab) + i) = static_cast<Token>(
        cell(plan, span, StateLayout::kHistory, start - span.output_backlog + i));
  }
}

StepPlan Simulation::launch() {
  StepPlan plan = scheduler_->plan(now);
  if (plan.empty()) return plan;
  require<Error>(plan.totals.rows <= setup_.rows, "a step has {} rows", plan.totals.rows);
  int backlog = 0;
  for (const Span& span : plan.spans) backlog += std::max(span.output_backlog, 0);
  require<Error>(backlog <= setup_.output_backlog, "a step fetches {} cached routes", backlog);
  return flights_.emplace_back(std::move(plan));
}

// A step runs as late as it may, and its transfers before or after it, as they might on a GPU.
void Simulation::commit() {
  const StepPlan& plan = flights_.front();
  const auto copy = [&](int kind, auto& to_pool, PageId to, const auto& from_pool, PageId from) {
    std::memcpy(&to_pool.at(layout_->offset(kind, to) / 8),
                &from_pool.at(layout_->offset(kind, from) / 8), layout_->kind(kind).page_bytes);
  };
  const auto transfer = [&] {
    for (const auto& [kind, device, host] : plan.offloads) copy(kind, host_, host, device_, device);
    for (const auto& [kind, device, host] : plan.onboards) copy(kind, device_, device, host_, host);
  };
  const bool transfers_first = random_() % 2 == 0;
  if (transfers_first) transfer();
  for (const auto& [slot, kind, from, to] : plan.copies) copy(kind, device_, to, device_, from);
  std::vector<std::int32_t> results(plan.totals.result_words);
  for (const Span& span : plan.spans) run_span(plan, span, results);
  if (!transfers_first) transfer();
  scheduler_->commit(plan, results.data(), now);
  flights_.pop_front();
  ++steps_;
  outcome(0);
}

StepPlan Simulation::step() {
  StepPlan plan = launch();
  if (std::ssize(flights_) >= (plan.empty() ? 1 : setup_.depth)) commit();
  return plan;
}

void Simulation::finish() {
  for (int steps = 0; !scheduler_->idle(); ++steps) {
    require<Error>(steps < 100000, "the scheduler makes no progress");
    step();
  }
  scheduler_->audit();
}

int Simulation::cached_tokens(Request request) {
  const std::vector<Token> output = expected(request.prompt, request.stop.max_tokens);
  const RequestId id = submit(std::move(request));
  finish();
  EXPECT_EQ(outcome(id).tokens.at(0), output);
  return outcome(id).metrics.cached_tokens;
}

const Simulation::Outcome& Simulation::outcome(RequestId id) {
  for (const Response& response : scheduler_->take_responses()) {
    Outcome& outcome = outcomes_[response.request];
    require<Error>(outcome.finished_at < 0, "request {} ended twice", response.request);
    if (response.is_final) outcome.finished_at = steps_;
    outcome.metrics = response.metrics;
    for (const ChoiceOutput& choice : response.choices) {
      std::vector<Token>& tokens = outcome.tokens[choice.index];
      tokens.insert(tokens.end(), choice.tokens.begin(), choice.tokens.end());
      outcome.reasons[choice.index] = choice.finish_reason;
      if (choice.index > 0) continue;
      outcome.routes.insert(outcome.routes.end(), choice.routed_experts.begin(),
                            choice.routed_experts.end());
    }
  }
  return outcomes_[id];
}

}  // namespace tokenmill

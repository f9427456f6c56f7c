#include "engine/step_loop.h"

#include <limits>

#include "base/log.h"
#include "device/trace.h"

namespace tokenmill {
namespace {

constexpr RequestId kAllRequests = std::numeric_limits<RequestId>::max();

}  // namespace

StepLoop::StepLoop(const EngineConfig& config, const TestHooks& hooks, Mailbox& mailbox)
    : hooks_(hooks),
      mailbox_(mailbox),
      iteration_stats_(config.iteration_stats_size > 0),
      request_stats_(config.request_stats),
      parts_(config, hooks, [&mailbox] { mailbox.wake(); }),
      scheduler_(*parts_.scheduler),
      runner_(parts_.ranks->runner()),
      host_work_(parts_.ranks->host_device(), scheduler_, runner_,
                 parts_.info.vocab_size + config.lora.extra_vocab_size, config,
                 [&mailbox] { mailbox.wake(); }),
      gate_(scheduler_),
      weights_(parts_) {
  deliver();
}

void StepLoop::run() {
  std::optional<std::string> failure;
  try {
    parts_.ranks->host_device().bind_thread();
    bool stalled = false;  // only mail, an adapter or a mask can give it work
    while (take_mail(/*wait=*/(stalled || scheduler_.idle()) && !is_drained_for_command())) {
      parts_.ranks->require_alive();
      StepPlan plan = [&] {
        const TraceRange range("plan");
        return scheduler_.plan(std::chrono::steady_clock::now());
      }();
      const bool planned = !plan.empty();
      stalled = !planned && flights_.empty();
      deliver();
      if (planned) launch(std::move(plan));
      if (std::ssize(flights_) >= (planned ? parts_.info.steps_in_flight : 1)) commit_oldest();
    }
  } catch (const std::exception& error) {
    failure = error.what();
    log_line(Severity::kError, "the engine has died: {}", *failure);
  }
  mailbox_.close(failure);
  undrained_.clear();
  try {
    take_mail(/*wait=*/false);
    gate_.end_all(kAllRequests, failure);
    deliver();
  } catch (const std::exception& error) {  // the mailbox ends the rest
    log_line(Severity::kError, "while ending the open requests: {}", error.what());
  }
}

// Returns whether to go on.
bool StepLoop::take_mail(bool wait) {
  Mailbox::Inbox inbox = mailbox_.collect(wait);
  for (std::unique_ptr<RequestState>& state : inbox.requests) gate_.add(std::move(state));
  for (const auto& [request, choice] : inbox.cancellations) gate_.cancel(request, choice);
  if (inbox.stop) return false;
  const auto pass_requests = [&](RequestId last) {
    gate_.pass(undrained_.empty() ? last : undrained_.front().last, weights_.readiness());
  };
  for (Mailbox::Command& command : inbox.commands) {
    pass_requests(command.last);
    if (command.when == Mailbox::Command::When::kDrained) {
      undrained_.push_back(std::move(command));
    } else {
      obey(command);
    }
  }
  for (pass_requests(kAllRequests); is_drained_for_command(); pass_requests(kAllRequests)) {
    obey(undrained_.front());
    undrained_.pop_front();
  }
  return true;
}

// Its caller finds all that it has brought about when it returns.
void StepLoop::obey(Mailbox::Command& command) {
  while (command.when == Mailbox::Command::When::kCommitted && !flights_.empty()) commit_oldest();
  std::optional<WireError> error;
  try {
    command.run(*this, command.last);
  } catch (const DeviceError&) {
    throw;
  } catch (const Error& refusal) {
    parts_.ranks->require_alive();
    error = WireError::of(refusal);
  }
  Readiness readiness = weights_.readiness();
  readiness.paused = gate_.paused();
  mailbox_.publish(readiness, gate_.holds());
  deliver();
  command.outcome.set_value(std::move(error));
}

void StepLoop::launch(StepPlan plan) {
  const TraceRange range("launch");
  const TimePoint now = std::chrono::steady_clock::now();
  const int ticket = std::exchange(next_ticket_, (next_ticket_ + 1) % parts_.info.steps_in_flight);
  std::optional<StepPlan> delivered;
  if (hooks_.deliver_plan) delivered = hooks_.deliver_plan(plan);
  const StepPlan& to_run = delivered ? *delivered : plan;
  if (host_work_.drafts_for(plan)) {
    catch_up();
    host_work_.draft(plan);
  }
  if (parts_.info.pipeline_parallel > 1) advance_slots(plan, ticket);
  runner_.begin(to_run, ticket);
  if (plan.totals.host_work == 0) {
    runner_.launch(StepRunner::kAllPhases);
  } else {
    // The forward pass needs nothing from the host; the host needs the steps before it.
    runner_.launch(StepRunner::kForward);
    catch_up();
    host_work_.run(plan, ticket);
    runner_.launch(StepRunner::kSample | StepRunner::kDraft);
  }
  runner_.end(to_run, ticket);
  flights_.push_back({std::move(plan), ticket, now, runner_.in_graph()});
}

// Makes the host's tokens those of the device, for the sequences that the next plan samples. In a
// pipeline they are already, because a sequence generates in one step at a time.
void StepLoop::catch_up() {
  if (parts_.info.pipeline_parallel > 1) return;
  while (!flights_.empty()) commit_oldest();
}

void StepLoop::advance_slots(const StepPlan& plan, int ticket) {
  std::vector<SlotProgress> progress;
  for (const Span& span : plan.spans) {
    if (span.start != Span::kOnDevice || span.beam >= 0) continue;  // the plan gives beams
    const Sequence& sequence = scheduler_.sequence_in(span.slot);
    progress.push_back({span.slot, sequence.computed, sequence.tokens.back(),
                        static_cast<int>(sequence.drafts.size())});
    std::ranges::copy(sequence.drafts, progress.back().drafts);
  }
  runner_.advance_slots(progress, ticket);
}

void StepLoop::commit_oldest() {
  const Flight& flight = flights_.front();
  const std::int32_t* results = [&] {
    const TraceRange range("wait");
    return runner_.wait(flight.ticket);
  }();
  const TraceRange range("commit");
  const TimePoint now = std::chrono::steady_clock::now();
  std::optional<IterationStats> iteration;
  if (iteration_stats_ && !flight.plan.spans.empty()) iteration = describe(flight, now);
  scheduler_.commit(flight.plan, results, now);
  host_work_.start_slow_masks(flight.ticket);
  if (flight.in_graph) ++graph_steps_;
  last_commit_ = now;
  flights_.pop_front();
  if (hooks_.after_commit) hooks_.after_commit(scheduler_);
  deliver(std::move(iteration));
}

// Before the commit, while the plan's slots still have their sequences. `deliver` completes it.
IterationStats StepLoop::describe(const Flight& flight, TimePoint now) const {
  const Statistics before = scheduler_.statistics();
  IterationStats stats{
      .iteration = before.steps,
      .finished = now,
      .seconds =
          std::chrono::duration<double>(now - std::max(flight.launched, last_commit_)).count(),
      .totals = before};
  for (const Span& span : flight.plan.spans) {
    const Sequence& sequence = scheduler_.sequence_in(span.slot);
    if (sequence.status == Sequence::Status::kEnded) continue;
    const bool generating = span.start == Span::kOnDevice;
    ++(generating ? stats.generating_sequences : stats.prompt_sequences);
    if (!generating) stats.prompt_tokens += span.tokens;
    if (!request_stats_) continue;
    const int generated =
        std::max(static_cast<int>(sequence.tokens.size()) - sequence.state->prompt_length(), 0);
    stats.requests.push_back({sequence.state->id, sequence.news.index, generating, span.tokens,
                              sequence.computed, generated});
    const int drafts = generating ? std::min<int>(span.tokens - 1, sequence.drafts.size()) : 0;
    stats.requests.back().drafts.assign(sequence.drafts.begin(), sequence.drafts.begin() + drafts);
  }
  return stats;
}

void StepLoop::deliver(std::optional<IterationStats> iteration) {
  Mailbox::Outbox outbox{.responses = scheduler_.take_responses(),
                         .statistics = scheduler_.statistics(),
                         .iteration = std::move(iteration),
                         .events = scheduler_.take_events()};
  outbox.statistics.graph_steps = graph_steps_;
  if (outbox.iteration) {
    const Statistics before = std::exchange(outbox.iteration->totals, outbox.statistics);
    const auto growth = [&](std::int64_t Statistics::*count) {
      return static_cast<int>(outbox.statistics.*count - before.*count);
    };
    outbox.iteration->generated_tokens = growth(&Statistics::generated_tokens);
    outbox.iteration->drafted_tokens = growth(&Statistics::drafted_tokens);
    outbox.iteration->accepted_drafts = growth(&Statistics::accepted_drafts);
    outbox.iteration->draft_checks = growth(&Statistics::draft_checks);
  }
  runner_.collect_kernel_times(outbox.kernel_times);
  mailbox_.deliver(std::move(outbox));
}

}  // namespace tokenmill

#pragma once

#include <deque>

#include "engine/assembly.h"
#include "engine/host_work.h"
#include "engine/mailbox.h"
#include "engine/request_gate.h"
#include "engine/weight_keeper.h"

namespace tokenmill {

// The engine's thread: plan, launch, and commit the oldest step once enough are in flight. Overlap
// is only this loop with a depth above one.
class StepLoop {
 public:
  StepLoop(const EngineConfig& config, const TestHooks& hooks, Mailbox& mailbox);

  const Assembly& parts() const { return parts_; }

  // Returns when it is told to stop or has died, with every request ended.
  void run();

  // For commands.
  Scheduler& scheduler() { return scheduler_; }
  RequestGate& gate() { return gate_; }
  WeightKeeper& weights() { return weights_; }

 private:
  struct Flight {
    StepPlan plan;
    int ticket = 0;
    TimePoint launched{};
    bool in_graph = false;
  };

  bool take_mail(bool wait);
  void obey(Mailbox::Command& command);
  bool is_drained_for_command() const { return !undrained_.empty() && scheduler_.idle(); }
  void launch(StepPlan plan);
  void catch_up();
  void advance_slots(const StepPlan& plan, int ticket);
  void commit_oldest();
  IterationStats describe(const Flight& flight, TimePoint now) const;
  void deliver(std::optional<IterationStats> iteration = std::nullopt);

  TestHooks hooks_;
  Mailbox& mailbox_;
  bool iteration_stats_;
  bool request_stats_;
  Assembly parts_;
  Scheduler& scheduler_;
  StepRunner& runner_;
  HostWork host_work_;
  RequestGate gate_;
  WeightKeeper weights_;
  std::deque<Mailbox::Command> undrained_;  // that wait for requests to end
  std::deque<Flight> flights_;
  int next_ticket_ = 0;
  std::int64_t graph_steps_ = 0;
  TimePoint last_commit_{};
};

}  // namespace tokenmill

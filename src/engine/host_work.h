#pragma once

#include "runner/runner.h"
#include "scheduler/scheduler.h"

namespace tokenmill {

// Users' code between a step's forward pass and its sampling: constraints and logits processors.
// Code that throws fails its own request; the step goes on, and that request's row is ignored.
class HostWork {
 public:
  using BatchedProcessor = std::function<void(std::span<const LogitsView>)>;

  HostWork(Scheduler& scheduler, Runner& runner, int vocab, BatchedProcessor batched)
      : scheduler_(scheduler), runner_(runner), vocab_(vocab), batched_(std::move(batched)) {}

  // Every earlier plan has committed, so the sequences' tokens and drafts are the device's.
  void run(const StepPlan& plan);

 private:
  template <class Callback>
  void guard(std::span<const RequestId> requests, const char* what, const Callback& callback);
  void make_masks(const StepPlan& plan);
  void make_span_masks(Sequence& sequence, const Span& span, std::span<std::uint32_t> masks) const;
  void process_logits(const StepPlan& plan);

  Scheduler& scheduler_;
  Runner& runner_;
  int vocab_;
  BatchedProcessor batched_;
  std::vector<std::uint32_t> masks_;
  std::vector<float> logits_;
};

}  // namespace tokenmill

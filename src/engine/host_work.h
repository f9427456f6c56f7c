#pragma once

#include <map>

#include "device/device.h"
#include "device/thread_pool.h"
#include "engine/slow_masks.h"
#include "runner/step_runner.h"
#include "scheduler/scheduler.h"

namespace tokenmill {

// Users' code in a step: a drafter before the forward pass; constraints and logits processors
// between that and the sampling.
// Code that throws fails its own request; the step goes on, and that request's row is ignored.
class HostWork {
 public:
  HostWork(Device& device, Scheduler& scheduler, StepRunner& runner, int vocab,
           const EngineConfig& config, std::function<void()> wake)
      : device_(device),
        scheduler_(scheduler),
        runner_(runner),
        vocab_(vocab),
        batched_(config.batched_logits_processor),
        drafter_(config.speculation.drafter),
        slow_masks_(scheduler, vocab, std::move(wake)) {}

  // Every earlier plan has committed, so the sequences' tokens and drafts are the device's.
  void run(const StepPlan& plan, int ticket);
  // After that plan has committed.
  void start_slow_masks(int ticket) { slow_masks_.start(ticket); }

  // Whether the user's drafter must fill rows of the plan. `draft` does that, before the step
  // begins and once every earlier plan has committed.
  bool drafts_for(const StepPlan& plan) const;
  void draft(const StepPlan& plan);

 private:
  template <class Callback>
  void guard(std::span<const RequestId> requests, const char* what, const Callback& callback);
  void make_masks(const StepPlan& plan, int ticket);
  void prepare_beams(const StepPlan& plan, std::span<std::uint32_t> masks);
  std::span<std::uint32_t> mask_memory(int rows, int ticket);
  void make_span_masks(Sequence& sequence, const Span& span, std::span<std::uint32_t> masks) const;
  void process_logits(const StepPlan& plan);

  Device& device_;
  Scheduler& scheduler_;
  StepRunner& runner_;
  int vocab_;  // as in `StepLimits`; a request's may be smaller
  std::function<void(std::span<const LogitsView>)> batched_;
  std::function<void(std::span<DraftView>)> drafter_;
  // Both wait for the first constraint, which most engines never see.
  std::map<int, Buffer> masks_;  // by ticket
  std::optional<ThreadPool> mask_threads_;
  std::vector<float> logits_;
  SlowMasks slow_masks_;
};

}  // namespace tokenmill

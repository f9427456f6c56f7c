#pragma once

#include <span>
#include <vector>

#include "kernels/step/parallel.h"
#include "plan/plan.h"
#include "tokenmill/statistics.h"

namespace tokenmill {

// Runs plans, in order: on this process's device, or on ranks elsewhere. Each step in flight has a
// ticket below the depth.
class StepRunner {
 public:
  // The parts of a step, which can be launched together or one after another.
  enum Phases : unsigned { kForward = 1, kSample = 2, kDraft = 4, kAllPhases = 7 };

  virtual ~StepRunner() = default;

  // A step is `begin`, `launch` of each phase, `end`, and at any time after that `wait`, oldest
  // first. Only `wait` waits for the device. Its records stay valid until the ticket is used again.
  virtual void begin(const StepPlan& plan, int ticket) = 0;
  virtual void launch(unsigned phases) = 0;
  virtual void end(const StepPlan& plan, int ticket) = 0;
  virtual const std::int32_t* wait(int ticket) = 0;

  // Host work, between `kForward` and `kSample`. The buffers are free to reuse on return.
  virtual void read_logits(std::span<const int> rows, float* logits) = 0;
  virtual void write_logits(std::span<const int> rows, const float* logits) = 0;
  virtual void write_masks(std::span<const std::uint32_t> masks) = 0;

  // These come before `begin`, for slots that are in no step in flight. The first gives the drafts
  // that the slot's next span will check. The second is for a pipeline's earlier stages.
  virtual void write_drafts(int slot, std::span<const Token> drafts) = 0;
  virtual void advance_slots(std::span<const SlotProgress> progress, int ticket) = 0;

  virtual bool in_graph() const = 0;  // the step that was begun last
  virtual void collect_kernel_times(std::vector<KernelTime>& times) = 0;
};

}  // namespace tokenmill

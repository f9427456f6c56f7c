#pragma once

#include <map>
#include <span>

#include "kernels/step.h"
#include "models/model.h"
#include "runner/page_mover.h"
#include "runner/step_shape.h"
#include "sampling/readback.h"
#include "speculation/drafter.h"

namespace tokenmill {

struct RunnerSetup {
  StepLimits limits{};
  GraphConfig graphs{};
  int depth = 1;  // steps in flight
  bool readback_worker = false;
  bool profile = false;
  bool poison = false;  // fill activations and the pool with NaN, to show who reads them unwritten
};

// What a runner runs. All of it outlives the runner.
struct RunnerParts {
  Device& device;
  Stream& stream;
  Communicator& ranks;
  const SlabLayout& layout;
  const Model& model;
  const Drafter* drafter = nullptr;
  // Its addresses are read only for a plan with adapters, and are constant from the first on.
  const AdapterTables* adapters = nullptr;
};

// Runs plans on the device, in order. Each step in flight has a ticket below `depth`, which owns
// its staging and result buffers. Inside a step nothing is allocated and nothing is read by the
// host.
class Runner {
 public:
  // The parts of a step, which can be launched together or one after another.
  enum Stages : unsigned { kForward = 1, kSample = 2, kDraft = 4, kAllStages = 7 };

  // Takes all its memory but the pools, so that those can be sized by what is left.
  Runner(const RunnerParts& parts, const RunnerSetup& setup);
  Runner(const Runner&) = delete;
  ~Runner();

  void allocate_pools(std::int64_t device_slabs, std::int64_t host_slabs);
  // Runs steps of nothing but padding, so that the first request finds kernels loaded.
  void warm_up();

  // A step is `begin`, `launch` of each stage, `end`, and at any time after that `wait`. Only
  // `wait` waits for the device. Its records stay valid until the ticket is used again.
  void begin(const StepPlan& plan, int ticket);
  void launch(unsigned stages);
  void end(const StepPlan& plan, int ticket);
  const std::int32_t* wait(int ticket);

  // Host work, between `kForward` and `kSample`. The buffers are free to reuse on return.
  void read_logits(std::span<const int> rows, float* logits);
  void write_logits(std::span<const int> rows, const float* logits);
  void write_masks(std::span<const std::uint32_t> masks);

  // Before `begin`, with no step in flight: the drafts that the slot's next span will check.
  void write_drafts(int slot, std::span<const Token> drafts);

  bool in_graph() const { return in_graph_; }
  void collect_kernel_times(std::vector<KernelTime>& times);

 private:
  template <class T>
  T* allocate(std::int64_t count, const char* purpose);
  Batch batch_of(const StepShape& shape) const;
  int most_drafts() const;
  std::int64_t record(const StepShape& shape, unsigned stages, Arena arena);
  void choose_shape(const StepShape& exact);

  RunnerParts parts_;
  RunnerSetup setup_;
  ShapeBuckets buckets_;
  std::vector<Buffer> buffers_;
  StepMemory memory_;
  Matrix logits_;
  std::uint32_t* masks_ = nullptr;
  void* sampler_workspace_ = nullptr;
  Buffer activations_;
  Buffer host_staging_;
  Buffer host_results_;
  PageMover pages_;
  std::map<std::pair<StepShape, unsigned>, std::unique_ptr<Graph>> graphs_;
  std::unique_ptr<Profiler> profiler_;
  Readback readback_;  // last: it drains before the buffers go

  // Of the step being launched.
  StepShape shape_;
  StepTotals totals_;
  bool in_graph_ = false;
};

}  // namespace tokenmill

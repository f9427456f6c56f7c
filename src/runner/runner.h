#pragma once

#include <map>
#include <span>

#include "device/readback.h"
#include "kernels/sampling/choose_beams.h"
#include "kernels/step/step.h"
#include "models/model.h"
#include "runner/page_mover.h"
#include "runner/segment_table.h"
#include "runner/step_runner.h"
#include "runner/step_shape.h"
#include "speculation/drafter.h"

namespace tokenmill {

struct RunnerSetup {
  StepLimits limits{};
  GraphConfig graphs{};
  int depth = 1;  // steps in flight
  bool readback_worker = false;
  bool profile = false;
  bool poison = false;  // fill activations and the pool with NaN, to show who reads them unwritten
  std::vector<int> aux_layers{};  // the drafter's, which only the last stage has
};

// What a runner runs. All of it outlives the runner.
struct RunnerParts {
  Device& device;
  Stream& stream;
  Communicator& ranks;   // that share this stage
  Communicator& stages;  // a rank of each, this one among them
  const SlabLayout& layout;
  const Model& model;
  const Drafter* drafter = nullptr;
  // Its addresses are read only for a plan with adapters, and are constant from the first on.
  const AdapterTables* adapters = nullptr;
};

// Runs plans on this rank's device. Inside a step nothing is allocated and nothing is read by the
// host. A ticket owns its upload and result buffers.
class Runner final : public StepRunner {
 public:
  // Takes all its memory but the pools, so that those can be sized by what is left.
  Runner(const RunnerParts& parts, const RunnerSetup& setup);
  Runner(const Runner&) = delete;
  ~Runner() override;

  void allocate_pools(std::int64_t device_slabs, std::int64_t host_slabs);
  // Runs steps of nothing but padding, so that the first request finds kernels loaded.
  void warm_up();
  // With no step in flight. Graphs are captured again on their next use.
  void drop_graphs() { graphs_.clear(); }
  // The pool, and the large buffers that hold nothing from one step to the next.
  std::vector<std::span<std::byte>> releasable() const {
    return {pages_.pool().span(), activations_.span(), logit_memory_.span(), segments_.memory()};
  }

  void begin(const StepPlan& plan, int ticket) override;
  void launch(unsigned phases) override;
  void end(const StepPlan& plan, int ticket) override;
  const std::int32_t* wait(int ticket) override;
  void read_logits(std::span<const int> rows, float* logits) override;
  void write_logits(std::span<const int> rows, const float* logits) override;
  void write_masks(std::span<const std::uint32_t> masks) override;
  void write_drafts(int slot, std::span<const Token> drafts) override;
  void advance_slots(std::span<const SlotProgress> progress, int ticket) override;
  bool in_graph() const override { return in_graph_; }
  void collect_kernel_times(std::vector<KernelTime>& times) override;

 private:
  template <class T>
  T* allocate(std::int64_t count, const char* purpose);
  void allocate_for_beams(const char* purpose);
  void fork_beams(const StepPlan& plan);
  Batch batch_of(const StepShape& shape) const;
  int most_drafts() const;
  std::int64_t record(const StepShape& shape, unsigned phases, Arena arena);
  void read_encoder_inputs(Step& step, const EncoderInfo& encoder) const;
  bool samples() const { return parts_.stages.rank() + 1 == parts_.stages.size(); }
  void choose_shape(const StepShape& exact);

  RunnerParts parts_;
  RunnerSetup setup_;
  ShapeBuckets buckets_;
  std::vector<Buffer> buffers_;
  StepMemory memory_;
  Buffer logit_memory_;
  Matrix logits_;
  std::uint32_t* masks_ = nullptr;
  void* sampler_workspace_ = nullptr;
  ChooseBeams beams_;  // all but its `sample`
  Buffer activations_;
  Buffer host_upload_;
  Buffer host_results_;
  SlotProgress* progress_ = nullptr;  // these two unless it samples
  Buffer host_progress_;
  PageMover pages_;
  SegmentTable segments_;
  std::map<std::pair<StepShape, unsigned>, std::unique_ptr<Graph>> graphs_;
  WeightOrder weight_order_;  // learnt in the dry run
  std::unique_ptr<Profiler> profiler_;
  Readback readback_;  // last: it drains before the buffers go

  // Of the step being launched.
  StepShape shape_;
  StepTotals totals_;
  bool in_graph_ = false;
};

}  // namespace tokenmill

#pragma once

#include "checkpoint/checkpoint_stamp.h"
#include "lora/local_adapters.h"
#include "ranks/ranks.h"
#include "ranks/sleeping_weights.h"

namespace tokenmill {

// If `kAuto` falls back to the CPU, `note` says why.
std::unique_ptr<Device> choose_device(const EngineConfig& config, std::string& note);

// A rank in this process: a device, its share of the model, and the runner over them. Each member
// may use those above it.
class LocalRank final : public Ranks {
 public:
  // Opens the device. It is the only rank, unless it joins others.
  LocalRank(const EngineConfig& config, const TestHooks& hooks);

  Stream& stream() const { return *stream_; }
  // Before `load`. A null group is one that it is alone in.
  void join(std::unique_ptr<Communicator> ranks, std::unique_ptr<Communicator> stages);

  DeviceReport device_report() const override;
  ModelReport load() override;
  LocalAdapters& adapters() override { return *adapters_; }
  void prepare(const StateLayout& state, const RunnerSetup& setup) override;
  std::int64_t free_bytes() override;
  void allocate_pools(std::int64_t device_slabs, std::int64_t host_slabs) override {
    runner_->allocate_pools(device_slabs, host_slabs);
  }
  void warm_up() override;
  void update_weights(const TensorIndex& tensors, const std::function<void()>& accepted) override;
  void sleep(const SleepOptions& options) override;
  void wake_up(const WakeOptions& options) override;
  StepRunner& runner() override { return *runner_; }
  Device& host_device() override { return *device_; }
  void require_alive() const override {}

 private:
  EngineConfig config_;
  TestHooks hooks_;
  std::vector<CheckpointStamp> stamps_;  // from before any rank reads a weight
  std::string device_note_;
  std::unique_ptr<Device> device_;
  std::int64_t free_at_start_ = device_->free_bytes();
  std::unique_ptr<Stream> stream_;
  std::unique_ptr<Communicator> ranks_ = std::make_unique<SingleRank>();
  std::unique_ptr<Communicator> stages_ = std::make_unique<SingleRank>();
  std::unique_ptr<Model> model_;
  std::unique_ptr<Drafter> drafter_;
  std::vector<WeightRecipe> recipes_;      // the model's, and any of its drafter
  std::vector<SleepingWeights> sleeping_;  // for each of those, or none
  std::unique_ptr<LocalAdapters> adapters_;
  std::unique_ptr<SlabLayout> layout_;
  std::unique_ptr<Runner> runner_;
};

}  // namespace tokenmill

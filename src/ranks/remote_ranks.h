#pragma once

#include "parallel/launch/launcher.h"
#include "ranks/pulse.h"
#include "ranks/remote_adapters.h"
#include "ranks/remote_runner.h"

namespace tokenmill {

// Ranks in other processes. This one touches no GPU, so a fault needs no collective to be unwound:
// the first failure hangs up on all ranks, which exit, and whoever waits for them gets its reason.
class RemoteRanks final : public Ranks {
 public:
  // Returns once each has its device. `wake` is called, from another thread, on a failure.
  RemoteRanks(const EngineConfig& config, const RankPatience& patience,
              const std::function<void()>& wake);
  RemoteRanks(const RemoteRanks&) = delete;
  ~RemoteRanks() override;

  DeviceReport device_report() const override { return device_; }
  ModelReport load() override;
  AdapterStore& adapters() override { return *adapters_; }
  void prepare(const StateLayout& state, const RunnerSetup& setup) override;
  std::int64_t free_bytes() override;
  void allocate_pools(std::int64_t device_slabs, std::int64_t host_slabs) override {
    ask(to_wire(device_slabs, host_slabs));
  }
  void warm_up() override;
  void update_weights(const TensorIndex& tensors, const std::function<void()>& accepted) override;
  void sleep(const SleepOptions& options) override;
  void wake_up(const WakeOptions& options) override;
  StepRunner& runner() override { return *runner_; }
  Device& host_device() override { return *host_; }
  void require_alive() const override { channel_->require_open(); }

 private:
  // One phase of start-up. Returns each rank's answer.
  std::vector<WireReader> ask(const Bytes& message);

  int stage_ranks_;
  std::unique_ptr<Device> host_ = open_cpu_device(1);
  Launcher launcher_;
  std::shared_ptr<Channel> channel_;
  std::optional<RankWatch> watch_;
  DeviceReport device_;
  std::vector<std::vector<ByteRange>> written_;  // per stage, as in `OutputLayout`
  std::unique_ptr<RemoteAdapters> adapters_;
  std::unique_ptr<RemoteRunner> runner_;
  bool serving_ = false;
};

}  // namespace tokenmill

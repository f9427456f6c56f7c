#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <optional>

#include "checkpoint/weight_catalog.h"
#include "lora/adapter_store.h"
#include "runner/runner.h"

namespace tokenmill {

class Scheduler;

// When a rank counts as hung. Limits are numbers of intervals, so a pause of the engine's own
// process is not held against its ranks.
struct RankPatience {
  std::chrono::milliseconds interval{1000};
  int silent = 8;     // without an answer
  int stalled = 120;  // in one step, without progress
};

// Replaces parts of an engine, and watches it. Tests use it; the public API leaves it empty.
struct TestHooks {
  std::function<std::unique_ptr<Device>()> open_device{};
  std::function<std::unique_ptr<Model>(const EngineConfig&, const ModelTarget&)> load_model{};
  std::function<std::unique_ptr<Drafter>(const ModelTarget&)> make_drafter{};
  // What the runner gets for a plan, as another rank would after it had travelled.
  std::function<StepPlan(const StepPlan&)> deliver_plan{};
  std::function<void(const Scheduler&)> after_commit{};
  std::function<void(DeviceProfile&)> adjust_profile{};  // as the scheduler sees it
  RankPatience rank_patience{};
  bool graphs_on_cpu = false;
  bool warms_up_on_cpu = false;
  bool poison = false;
};

struct DeviceReport {
  bool on_gpu = false;
  bool pins_host_memory = false;
  std::string name{};
  std::string note{};  // as in `EngineInfo`
  DeviceProfile profile{};
};

// What has been loaded.
struct ModelReport {
  ModelInfo model{};
  std::optional<DrafterTraits> drafter{};  // if one runs on the device
  StateLayout state{};                     // with room for the needs of every rank
  std::vector<EngineInfo::Rank> ranks{};
  WeightCatalog weights{};
};

// All that is below the plan, as the engine sees it: one rank in its own process, or several in
// others. The methods are in the order of start-up.
class Ranks {
 public:
  virtual ~Ranks() = default;

  virtual DeviceReport device_report() const = 0;
  virtual ModelReport load() = 0;
  virtual AdapterStore& adapters() = 0;
  // Takes all memory but the pools. The adapters' store is open by now.
  virtual void prepare(const StateLayout& state, const RunnerSetup& setup) = 0;
  virtual std::int64_t free_bytes() = 0;  // that every rank can take
  virtual void allocate_pools(std::int64_t device_slabs, std::int64_t host_slabs) = 0;
  virtual void warm_up() = 0;

  // These three need no step in flight. The tensors have the catalog's names and shapes.
  // `accepted` is called once no rank refuses them, and before any is written; it may throw.
  virtual void update_weights(const TensorIndex& tensors,
                              const std::function<void()>& accepted) = 0;
  virtual void sleep(const SleepOptions& options) = 0;
  virtual void wake_up(const WakeOptions& options) = 0;

  virtual StepRunner& runner() = 0;
  // The device that the engine's own thread works with.
  virtual Device& host_device() = 0;
  // Throws the reason if a rank has failed.
  virtual void require_alive() const = 0;
};

}  // namespace tokenmill

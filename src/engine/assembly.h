#pragma once

#include <functional>
#include <memory>

#include "engine/validation.h"
#include "lora/adapter_cache.h"
#include "runner/runner.h"
#include "scheduler/scheduler.h"

namespace tokenmill {

// Replaces parts of an engine, and watches it. Tests use it; the public API leaves it empty.
struct EngineSeams {
  std::function<std::unique_ptr<Device>()> open_device{};
  std::function<std::unique_ptr<Model>(const EngineConfig&, const ModelTarget&)> load_model{};
  std::function<std::unique_ptr<Drafter>(const ModelTarget&)> make_drafter{};
  // What the runner gets for a plan, as another rank would after it had travelled.
  std::function<StepPlan(const StepPlan&)> deliver_plan{};
  std::function<void(const Scheduler&)> after_commit{};
  bool graphs_on_cpu = false;
  bool poison = false;
};

// An engine's parts, built from its configuration and ready to run. Each member may use those above
// it.
struct Assembly {
  // `wake` is called, from other threads, when an adapter has arrived or failed to.
  Assembly(const EngineConfig& config, const EngineSeams& seams, std::function<void()> wake);

  EngineInfo info;
  RequestLimits request_limits;
  std::unique_ptr<Device> device;
  std::unique_ptr<Stream> stream;
  SingleRank ranks;
  std::unique_ptr<Model> model;
  std::unique_ptr<Drafter> drafter;
  std::unique_ptr<SlabLayout> layout;
  std::unique_ptr<AdapterCache> adapters;
  std::unique_ptr<Runner> runner;
  std::unique_ptr<Scheduler> scheduler;
};

}  // namespace tokenmill

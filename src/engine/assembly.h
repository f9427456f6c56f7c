#pragma once

#include <functional>
#include <memory>

#include "engine/validation.h"
#include "lora/adapter_cache.h"
#include "ranks/ranks.h"
#include "scheduler/scheduler.h"

namespace tokenmill {

// An engine's parts, built from its configuration and ready to run. Each member may use those above
// it.
struct Assembly {
  // `wake` is called, from other threads, when an adapter has arrived or failed to, and when a rank
  // has failed.
  Assembly(const EngineConfig& config, const TestHooks& hooks, std::function<void()> wake);

  EngineInfo info;
  RequestLimits request_limits;
  OutputLayout outputs;
  std::shared_ptr<const WeightIndex> weights;
  std::unique_ptr<Ranks> ranks;
  std::unique_ptr<SlabLayout> layout;
  std::unique_ptr<AdapterCache> adapters;
  std::unique_ptr<Scheduler> scheduler;
};

}  // namespace tokenmill

#include "ranks/local_rank.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <list>

#include "base/error.h"
#include "checkpoint/weight_update.h"
#include "kernels/gemm/gemm.h"
#include "parallel/launch/socket.h"
#include "speculation/drafters.h"

namespace tokenmill {
namespace {

std::vector<CheckpointStamp> stamp_checkpoints(const EngineConfig& config) {
  std::vector<CheckpointStamp> stamps;
  if (config.load_format == LoadFormat::kDummy) return stamps;
  stamps.emplace_back(config.model);
  if (!config.speculation.model.empty()) stamps.emplace_back(config.speculation.model);
  return stamps;
}

}  // namespace

std::unique_ptr<Device> choose_device(const EngineConfig& config, std::string& note) {
  if (config.device != DeviceChoice::kCpu) {
    try {
      std::unique_ptr<Device> gpu = open_cuda_device(config.deterministic, config.enable_sleep);
      require<DeviceError>(config.dtype != Precision::kFloat32,
                           "float32 runs only on the CPU; use bfloat16 or float16 on a GPU");
      if constexpr (kHasCuda) require_gemm_library();
      return gpu;
    } catch (const DeviceError& error) {
      if (config.device == DeviceChoice::kCuda) throw;
      note = error.what();
    }
  }
  return open_cpu_device(config.cpu_threads.value_or(0));
}

LocalRank::LocalRank(const EngineConfig& config, const TestHooks& hooks)
    : config_(config),
      hooks_(hooks),
      stamps_(stamp_checkpoints(config)),
      device_(hooks.open_device ? hooks.open_device() : choose_device(config, device_note_)),
      stream_(device_->make_stream()) {}

void LocalRank::join(std::unique_ptr<Communicator> ranks, std::unique_ptr<Communicator> stages) {
  if (ranks != nullptr) ranks_ = std::move(ranks);
  if (stages != nullptr) stages_ = std::move(stages);
}

DeviceReport LocalRank::device_report() const {
  return {device_->kind() == DeviceKind::kCuda, device_->pins_host_memory(), device_->name(),
          device_note_, device_->profile()};
}

ModelReport LocalRank::load() {
  StateLayout state(config_.kv_cache.tokens_per_block);
  const SpeculationConfig& speculation = config_.speculation;
  const int most_drafts = speculation.method != DraftMethod::kNone ? speculation.max_drafts : 0;
  const Placement placement{stages_->rank(), stages_->size(), config_.parallel.experts.value_or(1)};
  const ModelTarget target{
      *device_,  *stream_, *ranks_, state, hooks_.make_drafter ? kMaxDrafts : most_drafts,
      placement, &recipes_};
  model_ = hooks_.load_model ? hooks_.load_model(config_, target) : load_model(config_, target);
  if (placement.is_last()) {
    drafter_ =
        hooks_.make_drafter ? hooks_.make_drafter(target) : make_drafter(config_, *model_, target);
  }
  for (const CheckpointStamp& stamp : stamps_) stamp.require_unchanged();
  const ModelInfo& about = model_->info();
  adapters_ =
      std::make_unique<LocalAdapters>(config_.lora, about.adapter_targets, about.dtype, *device_);
  ModelReport report{about, {}, state, {{this_host_name(), getpid(), about.weight_bytes}}};
  if (drafter_ != nullptr) {
    report.drafter = drafter_->traits();
    report.ranks.front().weight_bytes += drafter_->traits().weight_bytes;
  }
  for (std::size_t i = 0; i < recipes_.size(); ++i) {
    report.weights.add(WeightCatalog::of(recipes_[i]), i > 0 ? kDraftPrefix : "");
  }
  return report;
}

void LocalRank::prepare(const StateLayout& state, const RunnerSetup& setup) {
  layout_ = std::make_unique<SlabLayout>(state);
  runner_ = std::make_unique<Runner>(RunnerParts{*device_, *stream_, *ranks_, *stages_, *layout_,
                                                 *model_, drafter_.get(), &adapters_->tables()},
                                     setup);
}

std::int64_t LocalRank::free_bytes() {
  const std::int64_t free = device_->free_bytes();
  const std::optional<double> share = config_.kv_cache.memory_utilization;
  if (!share) return free;
  const auto allowed =
      static_cast<std::int64_t>(static_cast<double>(device_->total_bytes()) * *share);
  // The CPU's free memory moves with every other process, so there only the weights count.
  const std::int64_t used =
      device_->kind() == DeviceKind::kCuda ? free_at_start_ - free : model_->info().weight_bytes;
  return std::clamp<std::int64_t>(allowed - used, 0, free);
}

void LocalRank::warm_up() {
  if (device_->kind() == DeviceKind::kCuda || hooks_.warms_up_on_cpu) runner_->warm_up();
}

void LocalRank::update_weights(const TensorIndex& tensors, const std::function<void()>& accepted) {
  std::array<TensorIndex, 2> by_recipe;
  for (const auto& [name, tensor] : tensors) {
    const bool drafts = name.starts_with(kDraftPrefix);
    const std::string own = name.substr(drafts ? kDraftPrefix.size() : 0);
    by_recipe[drafts ? 1 : 0].emplace(own, tensor).first->second.name = own;
  }
  std::list<WeightUpdate> updates;
  for (std::size_t i = 0; i < recipes_.size(); ++i) {
    updates.emplace_back(recipes_[i], std::move(by_recipe.at(i)), *device_);
  }
  accepted();
  for (WeightUpdate& update : updates) {
    if (update.outdates_graphs()) runner_->drop_graphs();
    update.write(*stream_);
  }
}

void LocalRank::sleep(const SleepOptions& options) {
  stream_->synchronize();
  if (options.weights != WeightsInSleep::kStay && sleeping_.empty()) {
    std::vector<SleepingWeights> saved;
    saved.reserve(recipes_.size());
    for (const WeightRecipe& recipe : recipes_) {
      const bool discard = options.weights == WeightsInSleep::kDiscard && saved.empty();
      saved.emplace_back(recipe, discard, *device_, *stream_);
    }
    sleeping_ = std::move(saved);
    for (SleepingWeights& weights : sleeping_) weights.release();
  }
  if (!options.kv_cache) return;
  for (const std::span<std::byte> buffer : runner_->releasable()) device_->release(buffer);
  device_->release(adapters_->memory());
}

void LocalRank::wake_up(const WakeOptions& options) {
  if (options.weights) {
    for (SleepingWeights& weights : sleeping_) weights.restore(*stream_);
    sleeping_.clear();
  }
  if (!options.kv_cache) return;
  for (const std::span<std::byte> buffer : runner_->releasable()) device_->restore(buffer);
  device_->restore(adapters_->memory());
}

}  // namespace tokenmill

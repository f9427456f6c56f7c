#include "tokenmill/engine.h"

#include <cstdlib>

#include "base/log.h"
#include "device/thread_pool.h"
#include "engine/engine_core.h"
#include "models/description.h"
#include "parallel/launch/launcher.h"
#include "ranks/sizes.h"

namespace tokenmill {

class __attribute__((visibility("hidden"))) Engine::Impl : public EngineCore {
 public:
  using EngineCore::EngineCore;
};

Engine::Engine(const EngineConfig& config) {
  if (is_launched_rank(config.parallel)) {
    serve_launched_rank();
    std::exit(0);
  }
  impl_ = std::make_unique<Impl>(config);
}

Engine::Engine(Engine&&) noexcept = default;
Engine& Engine::operator=(Engine&&) noexcept = default;
Engine::~Engine() = default;

const EngineInfo& Engine::info() const { return impl_->info(); }

RequestId Engine::submit(Request request) {
  std::vector<Request> requests;
  requests.push_back(std::move(request));
  return impl_->submit(std::move(requests)).front();
}

std::vector<RequestId> Engine::submit(std::vector<Request> requests) {
  return impl_->submit(std::move(requests));
}

std::vector<Response> Engine::await_responses(Timeout timeout) {
  return impl_->mailbox().await(std::nullopt, timeout);
}

std::vector<Response> Engine::await_responses(RequestId request, Timeout timeout) {
  return impl_->mailbox().await(request, timeout);
}

void Engine::cancel(RequestId request, std::optional<int> choice) {
  impl_->mailbox().cancel({request, choice});
}

void Engine::load_adapter(const AdapterRef& adapter) { impl_->load_adapter(adapter); }

AdapterSummary Engine::inspect_adapter(const AdapterRef& adapter) const {
  return impl_->inspect_adapter(adapter);
}

void Engine::unload_adapter(AdapterId id) { impl_->unload_adapter(id); }

std::vector<AdapterStatus> Engine::adapters() const { return impl_->adapters(); }

void Engine::update_weights(const std::vector<WeightTensor>& tensors, bool more) {
  impl_->update_weights(tensors, more);
}

void Engine::abandon_update() { impl_->abandon_update(); }

void Engine::sleep(const SleepOptions& options) { impl_->sleep(options); }

void Engine::wake_up(const WakeOptions& options) { impl_->wake_up(options); }

void Engine::reset_prefix_cache() { impl_->reset_prefix_cache(); }

void Engine::pause(const PauseOptions& options) { impl_->pause(options); }

void Engine::resume() { impl_->resume(); }

Readiness Engine::readiness() const { return impl_->mailbox().readiness(); }

Statistics Engine::statistics() const { return impl_->mailbox().statistics(); }

std::vector<IterationStats> Engine::take_iteration_stats(Timeout timeout) {
  return impl_->mailbox().take_iteration_stats(timeout);
}

std::vector<KvCacheEvent> Engine::take_kv_cache_events(Timeout timeout) {
  return impl_->mailbox().take_events(timeout);
}

std::vector<KernelTime> Engine::take_kernel_times() { return impl_->mailbox().take_kernel_times(); }

void Engine::audit() { impl_->audit(); }

std::optional<std::string> Engine::failure() const { return impl_->mailbox().failure(); }

bool Engine::shutdown(Timeout timeout) { return impl_->shutdown(timeout); }

void check_config(const EngineConfig& config) {
  validate(config);
  settle_parallel_sizes(config);
}

void check_model(const EngineConfig& config) {
  check_config(config);
  dry_load_whole_model(config);
}

std::optional<EncoderInfo> encoder_info(const EngineConfig& config) {
  const ModelDescription model(config);
  return model.spec.encoder ? std::optional(model.spec.encoder->info) : std::nullopt;
}

std::vector<std::string> gpu_ids() { return visible_gpus(); }

int cpu_cores() { return ThreadPool::available_cores(); }

void set_log_level(LogLevel level) { least_severity() = static_cast<Severity>(level); }

const char* version() { return TOKENMILL_VERSION; }

}  // namespace tokenmill

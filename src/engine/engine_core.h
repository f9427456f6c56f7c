#pragma once

#include <mutex>
#include <shared_mutex>
#include <thread>

#include "engine/assembly.h"
#include "engine/mailbox.h"

namespace tokenmill {

// An engine without its public face: the mailbox, and the thread that owns everything else.
class EngineCore {
 public:
  explicit EngineCore(const EngineConfig& config, const TestHooks& hooks = {});
  EngineCore(const EngineCore&) = delete;
  ~EngineCore();

  const EngineInfo& info() const { return info_; }
  Mailbox& mailbox() { return mailbox_; }

  // Checks and prepares the requests on the caller's thread.
  std::vector<RequestId> submit(std::vector<Request> requests);
  void load_adapter(const AdapterRef& adapter);
  AdapterSummary inspect_adapter(const AdapterRef& adapter);
  void unload_adapter(AdapterId id);
  std::vector<AdapterStatus> adapters();
  void update_weights(const std::vector<WeightTensor>& tensors, bool more = false);
  void abandon_update();
  void sleep(const SleepOptions& options = {});
  void wake_up(const WakeOptions& options = {});
  void reset_prefix_cache();
  void pause(const PauseOptions& options = {});
  void resume();
  void audit();
  bool shutdown(Timeout timeout = std::nullopt);

 private:
  using When = Mailbox::Command::When;

  void command(When when, const std::function<void(StepLoop&)>& run);
  // Keeps `adapters_` alive, or throws `EngineStopped`.
  std::shared_lock<std::shared_mutex> use_adapters();

  Mailbox mailbox_;
  EngineInfo info_;
  RequestLimits limits_;
  OutputLayout outputs_;
  std::shared_ptr<const WeightIndex> weights_;
  bool can_sleep_ = false;
  AdapterCache* adapters_ = nullptr;  // the thread's
  std::shared_mutex adapter_users_;
  std::promise<void> freeing_;  // fulfilled as the thread's last act
  std::shared_future<void> freed_ = freeing_.get_future();
  std::mutex joining_;
  std::thread thread_;
};

}  // namespace tokenmill

#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "tokenmill/config.h"
#include "tokenmill/error.h"
#include "tokenmill/export.h"
#include "tokenmill/request.h"
#include "tokenmill/response.h"
#include "tokenmill/statistics.h"
#include "tokenmill/weights.h"

namespace tokenmill {

/// Unset waits for as long as it takes.
using Timeout = std::optional<std::chrono::milliseconds>;

/// A model and the thread that generates with it. Every method may be called from any thread, but
/// a callback cannot wait for its own engine or destroy it.
class TOKENMILL_API Engine {
 public:
  /// Loads the model and returns once it is ready.
  explicit Engine(const EngineConfig& config);
  /// What is moved from can only be destroyed or assigned to.
  Engine(Engine&&) noexcept;
  Engine& operator=(Engine&&) noexcept;
  ~Engine();

  const EngineInfo& info() const;

  /// Throws `InvalidArgument` for a request that is wrong or could never fit, `QueueFull`,
  /// `EngineNotReady` or `EngineStopped`; and `CheckpointError` for an adapter that does not suit
  /// the model.
  RequestId submit(Request request);
  /// Accepts all of them, together, or none. If an adapter is refused, those before it stay known.
  std::vector<RequestId> submit(std::vector<Request> requests);

  /// Takes the responses that are ready, waiting for the first. Returns none on a timeout. Throws
  /// `EngineStopped` once the engine has stopped and every response has been taken.
  std::vector<Response> await_responses(Timeout timeout = std::nullopt);
  /// The same for one request. Throws `InvalidArgument` if its final response was already taken.
  std::vector<Response> await_responses(RequestId request, Timeout timeout = std::nullopt);

  /// Ends a request, or one of its choices, as cancelled. Does nothing unless that is open.
  void cancel(RequestId request, std::optional<int> choice = std::nullopt);

  /// Reads an adapter into the host's cache, and returns when it is there. Requests run meanwhile.
  void load_adapter(const AdapterRef& adapter);
  /// What a request with this adapter would get. It loads and replaces nothing.
  AdapterSummary inspect_adapter(const AdapterRef& adapter) const;
  /// Forgets an id. Accepted requests keep its adapter. Throws `InvalidArgument` if it is unknown.
  void unload_adapter(AdapterId id);
  std::vector<AdapterStatus> adapters() const;

  /// Replaces these tensors, and empties the prefix cache. Requests that were accepted before end
  /// first, on the old weights. With `more`, further buckets follow, and requests are refused until
  /// a call without it. A bucket that is refused, with `InvalidArgument`, changes no weight; if
  /// other buckets of its update do, its tensors are missing until they are given again.
  void update_weights(const std::vector<WeightTensor>& tensors, bool more = false);
  /// Gives up an update that has buckets to come. The tensors that it has replaced are missing.
  void abandon_update();
  /// Gives back the device's memory, once the requests that were accepted before have ended.
  void sleep(const SleepOptions& options = {});
  /// After `OutOfMemory`, from this or from `sleep`, it can be called again.
  void wake_up(const WakeOptions& options = {});
  /// No later request reuses what an earlier one computes. Open requests go on.
  void reset_prefix_cache();
  /// Returns when the open requests have ended. No later one runs before `resume`.
  void pause(const PauseOptions& options = {});
  void resume();
  Readiness readiness() const;

  Statistics statistics() const;
  /// These two take what was recorded, waiting for the first. Once stopped, they do not wait.
  std::vector<IterationStats> take_iteration_stats(Timeout timeout);
  std::vector<KvCacheEvent> take_kv_cache_events(Timeout timeout);
  /// Under `profile_kernels`, the times since the last call.
  std::vector<KernelTime> take_kernel_times();

  /// Throws `Error` unless every page, slot and adapter is accounted for, and is free if no request
  /// is open. It waits for the steps in flight, and holds up the next while it walks the cache.
  void audit();

  /// Why the engine died, if it did.
  std::optional<std::string> failure() const;

  /// Cancels open requests, stops the thread and frees all memory. Responses can still be taken.
  /// It waits for the running step and its callbacks. If the timeout ends first it returns false,
  /// and the engine stops when they have ended; the destructor waits for that.
  bool shutdown(Timeout timeout = std::nullopt);

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

/// Throws what `Engine` would for a setting that is wrong for any model, or for parallel sizes that
/// do not divide this one. It starts nothing and reads no weights.
TOKENMILL_API void check_config(const EngineConfig& config);

/// `check_config`, and also what `Engine` would throw for the configs of the model and its drafter.
/// Their folders need no weights yet.
TOKENMILL_API void check_model(const EngineConfig& config);

/// What `EngineInfo::encoder` would be. It reads only the model's configs.
TOKENMILL_API std::optional<EncoderInfo> encoder_info(const EngineConfig& config);

/// The UUIDs of the GPUs that this process may use, in CUDA's order.
TOKENMILL_API std::vector<std::string> gpu_ids();

/// The cores that this process's affinity and its control group's quota leave it.
TOKENMILL_API int cpu_cores();

enum class LogLevel { kDebug, kInfo, kWarning, kError, kOff };

/// The least level that is written to standard error. It starts as TOKENMILL_LOG_LEVEL says, or at
/// `kInfo`.
TOKENMILL_API void set_log_level(LogLevel level);

TOKENMILL_API const char* version();

}  // namespace tokenmill

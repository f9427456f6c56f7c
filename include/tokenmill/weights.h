#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace tokenmill {

/// A whole tensor in the caller's memory, row-major and without gaps.
struct WeightTensor {
  /// As in the checkpoint or in transformers. Those of a separate drafter start with "draft.".
  std::string name{};
  std::string dtype{};  ///< As safetensors spells it: "F32", "F16", "BF16" or "F8_E4M3".
  std::vector<std::int64_t> shape{};
  const void* data = nullptr;
  std::optional<int> gpu{};  ///< Whose memory that is, in CUDA's order. Unset is the host's.
};

enum class WeightsInSleep {
  kStay,
  kHost,     ///< They are copied to the host, and come back on waking.
  kDiscard,  ///< An update must give them again. A drafter's are kept on the host.
};

struct SleepOptions {
  bool kv_cache = true;  ///< Its content is dropped. A step's buffers and the adapters go with it.
  WeightsInSleep weights = WeightsInSleep::kHost;
};

struct WakeOptions {
  bool kv_cache = true;
  bool weights = true;
};

struct PauseOptions {
  bool cancel = true;  ///< Open requests end as cancelled. Otherwise they finish.
  bool hold = false;  ///< New ones are accepted, and wait for `resume`. Otherwise they are refused.
};

struct Readiness {
  bool kv_cache_asleep = false;
  bool weights_asleep = false;
  bool updating = false;  ///< Further buckets of an update are to come.
  bool paused = false;
  std::int64_t missing_tensors = 0;          ///< That an update must give.
  std::vector<std::string> first_missing{};  ///< The names of up to eight of them.
  std::int64_t weights_version = 0;          ///< The number of updates that have ended.

  bool has_weights() const { return !weights_asleep && !updating && missing_tensors == 0; }
  /// Whether a new request would run.
  bool ready() const { return has_weights() && !kv_cache_asleep && !paused; }
};

}  // namespace tokenmill

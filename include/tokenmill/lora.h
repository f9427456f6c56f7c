#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace tokenmill {

using AdapterId = std::uint64_t;

struct AdapterTensor {
  std::vector<std::int64_t> shape{};
  std::vector<float> values{};  ///< Row-major.
};

/// What a PEFT folder holds.
struct AdapterWeights {
  std::string config{};                            ///< The text of adapter_config.json.
  std::map<std::string, AdapterTensor> tensors{};  ///< Named as in adapter_model.safetensors.
};

/// A LoRA adapter: a path, weights, or only an id that the engine knows. Another path, other
/// weights or changed files replace what the id stood for; accepted requests keep what they had.
struct AdapterRef {
  AdapterId id = 0;
  std::string path{};                               ///< A PEFT folder.
  std::shared_ptr<const AdapterWeights> weights{};  ///< Let go of once they are cached.
};

struct AdapterSummary {
  std::string path{};  ///< Empty if it came as weights.
  /// Its requests have token ids below this, and this many logits. It is the model's unless the
  /// adapter was trained with resized embeddings.
  int vocab_size = 0;
};

struct AdapterStatus {
  AdapterId id = 0;
  std::string path{};      ///< Empty if it came as weights.
  int rank = 0;            ///< The largest of its modules'.
  std::int64_t bytes = 0;  ///< That it takes of either cache.
  bool on_host = false;
  bool on_device = false;
  std::int64_t reads = 0;    ///< Times that it entered the host's cache.
  std::int64_t uploads = 0;  ///< Times that it entered the device's.
};

/// Each cache keeps to whichever of its two limits are set.
struct LoraConfig {
  /// Take the device's cache at the start, before the KV cache is sized. Otherwise the first
  /// adapter takes it from what the KV cache has left.
  bool reserve = false;
  int max_rank = 64;  ///< At most 256.
  /// If given, adapters may change only modules of these names, such as "q_proj". Routed experts'
  /// are "experts.gate_proj", "experts.up_proj" and "experts.down_proj".
  std::vector<std::string> modules{};
  int extra_vocab_size = 256;  ///< The most tokens that an adapter may add to the model's.

  /// Room for this many at `max_rank` on every module that they may change, but on routed
  /// experts only if `modules` names them. At most 4,096.
  std::optional<int> max_device_adapters{};
  /// Of what is free once the model is loaded. 0.02 if neither limit is set.
  std::optional<double> device_memory_fraction{};

  std::optional<int> max_host_adapters{};
  std::optional<std::int64_t> host_bytes{};  ///< 1 GiB if neither limit is set.
};

}  // namespace tokenmill

#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "tokenmill/parallel.h"
#include "tokenmill/request.h"
#include "tokenmill/speculation.h"

namespace tokenmill {

enum class DeviceChoice { kAuto, kCuda, kCpu };

/// The type of activations and unquantised weights. `kAuto` is the checkpoint's, except that a GPU
/// runs an FP32 checkpoint in BF16.
enum class Precision { kAuto, kFloat32, kFloat16, kBFloat16 };

enum class LoadFormat {
  kSafetensors,
  kDummy,  ///< Random weights made on the device; only config.json is needed.
};

/// Applied while loading an unquantised checkpoint.
enum class Quantization { kNone, kFp8 };

enum class KvCacheType {
  kAuto,  ///< The checkpoint's choice, or else the activations' type.
  kFp8,
};

/// The pool takes the least of the three limits. Sizes in bytes are each rank's.
struct KvCacheConfig {
  double free_memory_fraction = 0.9;  ///< Of what is free once the model is loaded.
  /// Only this share of the device's whole memory, less what the model has taken, counts as free.
  std::optional<double> memory_utilization{};
  std::optional<std::int64_t> max_tokens{};
  std::optional<std::int64_t> max_bytes{};  ///< On the CPU 2 GiB, if `max_tokens` is unset too.
  int tokens_per_block = 64;                ///< A power of two, from 4 to 256.
  KvCacheType dtype = KvCacheType::kAuto;
  /// Of Mamba and gated-delta state. `kAuto` is the checkpoint's choice, or else FP32.
  Precision recurrent_dtype = Precision::kAuto;
  bool block_reuse = true;
  bool partial_reuse = true;          ///< A prefix may end inside a page, which is then copied.
  bool copy_on_partial_reuse = true;  ///< If false, only pages that no request holds are copied.
  std::int64_t host_cache_bytes = 0;  ///< Evicted pages move to this much host memory.
  int offload_min_priority = 30;      ///< Pages of a lower retention priority are dropped.
  std::vector<int> max_attention_window{};  ///< Cycled over the layers; narrows their attention.
  int event_buffer_size = 0;  ///< How many unread `KvCacheEvent`s are kept; 0 records none.
};

enum class CapacityPolicy {
  kGuaranteedNoEvict,  ///< Admit by projected peak use, so that all admitted can finish.
  kMaxUtilization,     ///< Admit whatever fits now; preempt and recompute when pages run out.
  kStaticBatch,        ///< Admit a new batch only when the last has finished.
};

enum class ChunkingPolicy {
  kFirstComeFirstServed,  ///< The oldest prompt takes all the step has room for.
  kEqualProgress,         ///< Prompts share the step equally.
  kForceChunk,            ///< A prompt advances by one page per step.
};

enum class QueuePolicy { kFirstComeFirstServed, kPriority };

struct SchedulerConfig {
  CapacityPolicy capacity = CapacityPolicy::kGuaranteedNoEvict;
  ChunkingPolicy chunking = ChunkingPolicy::kFirstComeFirstServed;
  QueuePolicy queue = QueuePolicy::kFirstComeFirstServed;
  /// `submit` throws `QueueFull` while this many accepted requests have not started.
  std::int64_t max_queued_requests = 1 << 20;
  /// On a GPU, reads prompts in smaller chunks under load, and while streams are decoding.
  bool pacing = true;
  /// On a GPU, lets a few decoding sequences skip a step in turns when that saves a GEMM tile.
  bool batch_trimming = true;
};

/// CUDA graphs are captured on first use, one per size of step. The CPU has no use for them.
struct GraphConfig {
  bool enabled = true;
  bool padding = true;       ///< Round a step up to the next size; otherwise only exact sizes.
  int max_tokens = 512;      ///< Larger steps launch directly.
  std::vector<int> sizes{};  ///< Tokens per step; if given, it replaces `max_tokens`.
};

struct EngineConfig {
  std::string model{};  ///< A folder in Hugging Face's layout.
  /// A JSON object whose keys replace those of config.json. One that the model does not know is
  /// refused.
  std::string config_overrides{};
  /// The content of a spec file (docs/spec-files.md) as JSON, for an architecture that is not
  /// known.
  std::string model_spec{};
  DeviceChoice device = DeviceChoice::kAuto;
  Precision dtype = Precision::kAuto;
  LoadFormat load_format = LoadFormat::kSafetensors;
  Quantization quantization = Quantization::kNone;

  int max_batch_size = 2048;  ///< Sequences that run at once.
  /// Tokens in one step. Unset: 8192; 16384 for a model with experts that leaves 32 GiB of its one
  /// GPU free; or on the CPU with chunked prefill 512, because cancelling waits for the step.
  std::optional<int> max_num_tokens{};
  std::optional<int> max_seq_len{};  ///< Prompt and output together; unset is the model's.
  std::optional<int> max_input_len{};
  /// If the pool cannot hold one sequence of `max_seq_len`: throw, or shorten it and warn.
  bool fail_if_sequence_does_not_fit = false;
  bool chunked_prefill = true;
  /// 1 to 8, or to one more than the stages. Unset: one for each stage, and on a GPU one more.
  std::optional<int> steps_in_flight{};
  int stream_interval = 1;           ///< A stream gets its first token, then every this many steps.
  std::optional<int> cpu_threads{};  ///< Per rank. Unset: its share of the usable cores.

  KvCacheConfig kv_cache{};
  SchedulerConfig scheduler{};
  GraphConfig graphs{};
  SpeculationConfig speculation{};
  LoraConfig lora{};
  ParallelConfig parallel{};

  /// Read results back on a worker thread, as under confidential compute.
  bool force_async_readback = false;
  /// Called once per step with every choice whose request asks for it, after their own
  /// processors. If it throws, those requests end with the error.
  std::function<void(std::span<const LogitsView>)> batched_logits_processor{};

  int iteration_stats_size = 0;  ///< How many unread `IterationStats` are kept; 0 records none.
  bool request_stats = false;    ///< Fill `IterationStats::requests`.
  bool profile_kernels = false;  ///< Time every kernel, without graphs: see `take_kernel_times`.
  /// For benchmarks: experts that tokens take in place of those that the routers choose. One list
  /// serves all layers with experts, or each has its own. A list is [tokens, experts per token].
  std::vector<std::vector<int>> replayed_routes{};

  /// A request's tokens and log-probabilities have the same bits whatever else runs, and however it
  /// is cut, cached or drafted. That needs Hopper on a GPU, and always holds on the CPU.
  bool deterministic = false;

  /// Lets `Engine::sleep` give back a GPU's memory. The CPU needs no such setting.
  bool enable_sleep = false;

  /// For checking a model: every request returns `ChoiceOutput::layer_outputs`, which take room in
  /// the KV cache.
  bool record_layers = false;

  EncoderConfig encoder{};

  bool language_model_only = false;  ///< Leaves out the vision tower, and so refuses images.
  /// The most that one image or video may become. It sizes the tower's memory.
  int max_image_tokens = 16384;

  int max_beam_width = 1;  ///< Each of a request's beams counts towards `max_batch_size`.
};

}  // namespace tokenmill

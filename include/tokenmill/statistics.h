#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "tokenmill/request.h"
#include "tokenmill/response.h"

namespace tokenmill {

/// What the engine settled on while starting.
struct EngineInfo {
  std::string architecture{};
  std::string device{};       ///< "cuda" or "cpu".
  std::string device_name{};  ///< The card, or the threads and the instruction set.
  std::string device_note{};  ///< Why `DeviceChoice::kAuto` passed over a GPU, if it did.
  std::string dtype{};
  std::string kv_cache_dtype{};
  std::string quantization{};  ///< Empty for none.
  int vocab_size = 0;
  int layers = 0;
  float residual_scale = 1;  ///< A model that scales each branch keeps its residual divided by it.
  int max_seq_len = 0;
  int max_num_tokens = 0;
  int attention_window = 0;  ///< The narrowest of any layer; 0 if all see the whole sequence.
  int expert_layers = 0;     ///< Layers with routed experts.
  int experts_per_token = 0;
  std::vector<Token> end_tokens{};
  int steps_in_flight = 0;
  bool graphs = false;
  bool pinned_memory = false;
  bool async_readback = false;
  std::int64_t weight_bytes = 0;    ///< Of the rank that has the most.
  std::int64_t kv_cache_bytes = 0;  ///< Of each rank.
  std::int64_t kv_cache_tokens = 0;
  struct Phase {
    std::string name{};
    double seconds = 0;
  };
  std::vector<Phase> startup{};
  int tensor_parallel = 1;  ///< These three as in `ParallelConfig`.
  int pipeline_parallel = 1;
  int expert_parallel = 1;
  struct Rank {
    std::string host{};
    std::int64_t process = 0;
    std::int64_t weight_bytes = 0;
  };
  std::vector<Rank> ranks{};             ///< Stage by stage.
  std::optional<EncoderInfo> encoder{};  ///< Unset if the model generates.
  int embedding_width = 0;               ///< Of a token's row in the embedding table.
  std::optional<TowerInfo> tower{};      ///< Unset if the model takes no images.
};

struct KvCacheStats {
  int tokens_per_block = 0;
  std::int64_t max_blocks = 0;
  std::int64_t used_blocks = 0;    ///< Held by running requests.
  std::int64_t cached_blocks = 0;  ///< Held by none, and kept for reuse.
  std::int64_t host_blocks = 0;
  // Totals since the start.
  std::int64_t allocated_blocks = 0;
  std::int64_t reused_blocks = 0;
  std::int64_t missed_blocks = 0;
  std::int64_t evicted_blocks = 0;
  std::int64_t offloaded_blocks = 0;
  std::int64_t onboarded_blocks = 0;
};

struct Statistics {
  std::int64_t queued_requests = 0;  ///< Accepted, and not started.
  std::int64_t active_requests = 0;
  // Totals since the start.
  std::int64_t finished_requests = 0;
  std::int64_t steps = 0;
  std::int64_t graph_steps = 0;
  std::int64_t prompt_tokens = 0;  ///< Computed, also again after a preemption.
  std::int64_t cached_tokens = 0;
  std::int64_t generated_tokens = 0;
  std::int64_t drafted_tokens = 0;
  std::int64_t accepted_drafts = 0;
  std::int64_t draft_checks = 0;  ///< Times that a sequence had drafts in a step.
  std::int64_t preemptions = 0;
  KvCacheStats kv_cache{};
  std::int64_t tower_runs = 0;  ///< Segments that the tower has run on.
};

/// One sequence's part in one step.
struct SequenceStats {
  RequestId request = 0;
  int choice = 0;
  bool generating = false;  ///< Otherwise it ran a chunk of its prompt.
  int step_tokens = 0;
  int computed_tokens = 0;
  int generated_tokens = 0;
  std::vector<Token> drafts{};  ///< That the step checked.
};

struct IterationStats {
  std::int64_t iteration = 0;
  TimePoint finished{};
  double seconds = 0;  ///< Since the step before it finished, or since its launch if that is later.
  int prompt_sequences = 0;
  int generating_sequences = 0;
  int prompt_tokens = 0;
  int generated_tokens = 0;
  int drafted_tokens = 0;
  int accepted_drafts = 0;
  int draft_checks = 0;
  Statistics totals{};  ///< After this step.
  std::vector<SequenceStats> requests{};
};

/// A change to the set of reusable blocks. Hashes name blocks in events; the cache itself compares
/// tokens.
struct KvCacheEvent {
  enum class Kind { kCreated, kStored, kRemoved, kUpdated };
  std::uint64_t id = 0;  ///< Consecutive; a gap means that the buffer overflowed.
  Kind kind = Kind::kCreated;
  std::vector<std::int64_t> blocks_per_level{};  ///< `kCreated`: the device's, then the host's.
  std::uint64_t block_hash = 0;
  std::optional<std::uint64_t> parent_hash{};  ///< `kStored`; unset for a sequence's first block.
  std::vector<Token> tokens{};                 ///< `kStored`.
  int level = 0;                               ///< 0 is the device, 1 the host.
  int priority = 0;
  int old_level = 0;  ///< `kUpdated`, like the next.
  int old_priority = 0;
  /// It is about the snapshot of recurrent state at the block's end, and not about the block.
  bool snapshot = false;
};

/// The sum over a kernel's calls.
struct KernelTime {
  std::string name{};
  std::int64_t calls = 0;
  double seconds = 0;
  double bytes = 0;  ///< The least it must move.
  double flops = 0;
};

}  // namespace tokenmill

#pragma once

#include "kernels/lora/lora.h"
#include "lora/adapter_store.h"
#include "lora/token_tables.h"

namespace tokenmill {

// One of an update's two matrices within a tensor. Its value for a rank, and an input or an output
// of the module, is at `first + rank * rank_step + index * index_step`.
struct Factor {
  const PeftTensor* tensor = nullptr;
  std::int64_t first = 0;
  std::int64_t rank_step = 0;
  std::int64_t index_step = 0;
};

// An adapter's tensors for one target, and their places in its pages, in `kAdapterUnit`s. A target
// of routed experts has one for each expert, after one without tensors that places their table.
struct TargetUpdate {
  int target = 0;
  int expert = -1;  // among those that this rank holds
  int rank = 0;
  Factor down{};
  Factor up{};
  const PeftTensor* magnitudes = nullptr;  // as in `PeftModule`
  const PeftTensor* base = nullptr;        // likewise
  AdapterEntry entry{};
  std::vector<AdapterEntry::RankGroup> groups{};
  std::int64_t table_bytes = 0;  // if it places a table: see `AdaptExperts`
  // The target as the adapter has it: a piece of its module, or with another number of tokens.
  std::shared_ptr<const AdapterTarget> resized{};

  // These are for an embedding or a head.
  TokenTable table{};
  std::vector<OwnRow> rows{};
  std::vector<std::uint32_t> row_places{};  // of each `RowGroup`'s values
};

// It points into the files that it was made from.
struct AdapterPlan {
  std::vector<TargetUpdate> updates{};
  std::vector<TargetUpdate> unchanged{};  // these have only `base`
  AdapterSize size{};
};

// How one model's adapters are cut into equal pages. The pieces are groups of eight ranks of one
// matrix, so an adapter takes what its ranks and modules need. It never changes once made.
class AdapterLayout {
 public:
  AdapterLayout(const LoraConfig& config, std::vector<AdapterTarget> targets, DType dtype);

  const std::vector<AdapterTarget>& targets() const { return targets_; }
  // With the adapter's vocabulary.
  const AdapterTarget& target_of(const TargetUpdate& update) const {
    return update.resized ? *update.resized : targets_[update.target];
  }
  DType dtype() const { return dtype_; }
  int max_groups() const { return ceil_div(max_rank_, kRankGroup); }
  std::int64_t page_bytes() const { return page_bytes_; }
  // Of any adapter with no more rows of its own than it may add tokens. Routed experts count only
  // if the config names them: they can take a hundred times as much as all else.
  std::int64_t most_pages() const;

  // Throws `CheckpointError` unless every tensor has a use and a shape that fits the model.
  // `stream` fetches the model's embedding and head if the adapter has its own.
  AdapterPlan plan(const PeftFiles& files, Stream& stream, const std::atomic<bool>& stop) const;
  // The size of its vocabulary, from shapes alone.
  int vocab(const PeftFiles& files) const;

 private:
  TargetUpdate read(const PeftFiles& files, const PeftModule& module, int index) const;
  TowerChange add_tower_modules(const PeftFiles& files, std::vector<PeftModule>& modules) const;
  void require_allowed(const PeftFiles& files, int index) const;
  std::int64_t place(std::vector<TargetUpdate>& updates) const;
  std::int64_t group_bytes(std::int64_t width) const {
    return width * kRankGroup * size_of(dtype_);
  }

  std::vector<AdapterTarget> targets_;
  TargetIndex index_;
  DType dtype_;
  int max_rank_;
  bool names_modules_;
  std::vector<bool> allowed_;  // per target
  std::int64_t page_bytes_ = 256;
};

}  // namespace tokenmill

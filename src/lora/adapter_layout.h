#pragma once

#include <map>

#include "kernels/lora.h"
#include "lora/peft_files.h"
#include "lora/target.h"

namespace tokenmill {

// An adapter's tensors for one target, and their places in its pages, in `kAdapterUnit`s.
struct TargetUpdate {
  int target = 0;
  int rank = 0;
  const PeftTensor* down = nullptr;        // [rank, inputs]
  const PeftTensor* up = nullptr;          // [outputs, rank]
  const PeftTensor* magnitudes = nullptr;  // DoRA's, [outputs]
  const PeftTensor* base = nullptr;        // a copy of the model's own weight, if PEFT saved one
  AdapterEntry entry{};
  std::vector<AdapterEntry::RankGroup> groups{};
};

// It points into the files that it was made from.
struct AdapterPlan {
  std::vector<TargetUpdate> updates{};
  std::vector<TargetUpdate> unchanged{};  // these have only `base`
  int rank = 0;
  std::int64_t pages = 0;
};

// How one model's adapters are cut into equal pages. The pieces are groups of eight ranks of one
// matrix, so an adapter takes what its ranks and modules need. It never changes once made.
class AdapterLayout {
 public:
  AdapterLayout(const LoraConfig& config, std::vector<AdapterTarget> targets, DType dtype);

  const std::vector<AdapterTarget>& targets() const { return targets_; }
  DType dtype() const { return dtype_; }
  int max_groups() const { return ceil_div(max_rank_, kRankGroup); }
  std::int64_t page_bytes() const { return page_bytes_; }
  std::int64_t most_pages() const;  // of any adapter

  // Throws `CheckpointError` unless every tensor has a use and a shape that fits the model.
  AdapterPlan plan(const PeftFiles& files) const;

 private:
  void check(const PeftFiles& files, const std::string& module, TargetUpdate& update) const;
  std::int64_t place(std::vector<TargetUpdate>& updates) const;
  std::int64_t group_bytes(std::int64_t width) const {
    return width * kRankGroup * size_of(dtype_);
  }

  std::vector<AdapterTarget> targets_;
  DType dtype_;
  int max_rank_;
  std::multimap<std::string, int> by_module_;
  std::vector<bool> allowed_;  // per target
  std::int64_t page_bytes_ = 256;
};

}  // namespace tokenmill

#pragma once

#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/weight_loader.h"
#include "parallel/communicator.h"
#include "plan/state_layout.h"

namespace tokenmill {

struct AdapterTarget;

// What the layers of one model share while they are built.
struct BuildContext {
  WeightLoader& weights;
  StateLayout& state;
  const Communicator& ranks;
  std::set<std::string>& step_keys;  // lives as long as the layers
  DType dtype = DType::kBF16;
  DType kv_dtype = DType::kBF16;
  bool kv_dtype_demanded = false;    // otherwise a layer that cannot take it sets it to `dtype`
  std::vector<int> window_limits{};  // cycled over the layers
  std::optional<DType> recurrent_dtype{};  // if the caller chose one
  int max_drafts = 0;                      // in one span
  bool wants_mtp = false;
  std::vector<AdapterTarget>* adapter_targets = nullptr;  // layers add theirs, unless it is null
  Placement placement{};
  bool drafter_embeds = false;       // so the last stage needs the embedding too
  std::vector<int> logged_layers{};  // of the route log: those that this stage writes
  bool reads_wide_spans = false;     // see `ModelInfo`
  std::span<const std::vector<int>> replayed_routes{};  // see `EngineConfig`
};

// A module's place in the checkpoint's tree of names, such as "model.layers.0.mlp".
class Scope {
 public:
  explicit Scope(BuildContext& context) : context_(&context) {}

  Scope operator/(const std::string& child) const;
  Scope operator/(int index) const { return *this / std::to_string(index); }

  const std::string& path() const { return path_; }
  BuildContext& context() const { return *context_; }

  // The whole of this module's `weight`, [1, size], or 1 + that.
  Matrix vector(std::int64_t size, const DummyValues& dummy, bool one_plus = false) const;
  // This rank's share of a width that may be cut anywhere that GEMMs allow.
  Slice share(std::int64_t width) const;
  Slice share(std::int64_t width, int rank, int ranks) const;
  // This rank's heads, as a slice of their channels. Fewer heads than ranks are repeated.
  Slice share_heads(int heads, int head_dim) const;
  // How many this rank has of heads that are never repeated. `kind` names them in a refusal.
  int own_heads(int heads, const char* kind) const;
  // A layer's window under the caller's limits; 0, here and in `window`, is none.
  int limited_window(int window, int layer, int max_positions) const;
  // For `Step::once`: the same address for every layer that gives the same description.
  const void* step_key(const std::string& description) const;

 private:
  BuildContext* context_;
  std::string path_;
};

// Every stage of a pipeline builds the whole model. What it builds while one of these lives, and
// does not hold, takes no weights and no state, and must never run. Its kinds of state are still
// declared, so that all stages number them alike.
class StagePart {
 public:
  StagePart(const Scope& scope, bool held);
  // One of the model's layers.
  StagePart(const Scope& scope, int layer, int layers);
  StagePart(const StagePart&) = delete;
  ~StagePart();  // NOLINT(bugprone-exception-escape): it declares only kinds that have fitted

 private:
  BuildContext& context_;
  std::optional<StateLayout> state_before_;  // unless it is held
  std::size_t targets_before_ = 0;
};

}  // namespace tokenmill

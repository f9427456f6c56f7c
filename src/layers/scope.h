#pragma once

#include <any>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/linear_weights.h"
#include "parallel/communicator.h"
#include "plan/output_layout.h"

namespace tokenmill {

struct AdapterTarget;

// Where in the model's outputs its layers with experts write their choices, one after another.
struct ExpertOutput {
  const OutputLayout* layout = nullptr;
  int offset = 0;
  int layer_bytes = 0;
  int layers = 0;  // a drafter's come after these, and write nothing
  int next_layer = 0;
};

// What the layers of one model share while they are built.
struct BuildContext {
  WeightLoader& weights;
  StateLayout& state;
  const Communicator& ranks;
  DType dtype = DType::kBF16;
  int hidden = 0;
  int max_positions = 0;
  DType kv_dtype = DType::kBF16;
  bool kv_dtype_demanded = false;    // otherwise a layer that cannot take it sets it to `dtype`
  std::vector<int> window_limits{};  // cycled over the layers
  std::optional<DType> recurrent_dtype{};                 // if the caller chose one
  int max_drafts = 0;                                     // in one span
  std::vector<AdapterTarget>* adapter_targets = nullptr;  // layers add theirs, unless it is null
  int added_tokens = 0;                                   // the most that an adapter may add
  Placement placement{};
  bool drafter_embeds = false;                          // so the last stage needs the embedding too
  std::span<const std::vector<int>> replayed_routes{};  // see `EngineConfig`
  bool keep_wide = false;                               // as in `LinearSpec`, for all its layers

  // These change as layers are built.
  int layer = 0;
  // The module above a linear layer's holds bounds for its inputs and outputs, as in Gemma 4.
  bool clamped_linears = false;
  ExpertOutput experts{};
  std::vector<ByteRange> written{};  // see `OutputLayout`
  int short_context = 0;             // see `ModelInfo`
  bool reads_wide_spans = false;     // see `ModelInfo`
  std::map<std::string, std::any> shared{};
};

// Checkpoints of one family may name a module differently, so `child` may list alternatives: "a|b".
// This takes the longest under which a tensor is stored, or else the first. An empty one is
// `parent`.
std::string stored_path(const WeightLoader& weights, const std::string& parent,
                        const std::string& child);

struct NamedOutputs {
  std::string module{};
  Slice outputs{};
};

// A module's place in the checkpoint's tree of names, such as "model.layers.0.mlp".
class Scope {
 public:
  explicit Scope(BuildContext& context) : context_(&context) {}

  Scope operator/(const std::string& child) const;
  Scope operator/(int index) const { return *this / std::to_string(index); }

  const std::string& path() const { return path_; }
  BuildContext& context() const { return *context_; }

  // For modules under this one. Where neighbours have one name, that module stores them in turn.
  std::vector<LinearPart> linear_parts(const std::vector<NamedOutputs>& modules,
                                       bool transposed = false) const;
  // This rank's share of a width that may be cut anywhere that GEMMs allow.
  Slice share(std::int64_t width) const;
  Slice share(std::int64_t width, int rank, int ranks) const;
  // This rank's heads, as a slice of their channels. Fewer heads than ranks are repeated.
  Slice share_heads(int heads, int head_dim) const;
  // How many this rank has of heads that are never repeated. `kind` names them in a refusal.
  int own_heads(int heads, const char* kind) const;
  // The layer's window under the caller's limits; 0, here and in `window`, is none.
  int limited_window(int window) const;
  // Weights or state that layers have in common: `make` runs for the first on this stage to ask.
  template <class Make>
  auto shared(const std::string& key, const Make& make) const {
    if (context_->weights.skips()) return make();
    std::any& value = context_->shared[key];
    if (!value.has_value()) value = make();
    return std::any_cast<decltype(make())>(value);
  }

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

#include "layers/scope.h"

#include <algorithm>
#include <span>
#include <utility>

#include "base/error.h"
#include "lora/target.h"

namespace tokenmill {

std::string stored_path(const WeightLoader& weights, const std::string& parent,
                        const std::string& child) {
  std::optional<std::string> first;
  std::optional<std::string> longest;
  for (std::size_t begin = 0; begin <= child.size();) {
    const std::size_t end = std::min(child.find('|', begin), child.size());
    const std::string name = child.substr(begin, end - begin);
    begin = end + 1;
    const std::string path =
        parent.empty() || name.empty() ? parent + name : text("{}.{}", parent, name);
    if (!first) first = path;
    if (weights.stores(path) && (!longest || path.size() > longest->size())) longest = path;
  }
  return longest.value_or(*first);
}

Scope Scope::operator/(const std::string& child) const {
  Scope scope = *this;
  scope.path_ = stored_path(context_->weights, path_, child);
  return scope;
}

std::vector<LinearPart> Scope::linear_parts(const std::vector<NamedOutputs>& modules,
                                            bool transposed) const {
  std::vector<LinearPart> parts;
  for (const auto& [module, outputs] : modules) {
    LinearPart part{
        .module = (*this / module).path(), .outputs = outputs, .transposed = transposed};
    for (LinearPart& earlier : parts) {
      if (earlier.module != part.module) continue;
      part.outputs = {earlier.outputs.total + outputs.first, outputs.count,
                      earlier.outputs.total + outputs.total};
      earlier.outputs.total = part.outputs.total;
    }
    parts.push_back(std::move(part));
  }
  return parts;
}

Slice Scope::share(std::int64_t width) const {
  return share(width, context_->ranks.rank(), context_->ranks.size());
}

Slice Scope::share(std::int64_t width, int rank, int ranks) const {
  // The coarsest cut first: it keeps blocks of scales whole, then FP8 rows aligned.
  for (const int unit : {kScaleBlock, 16, 8}) {
    const std::int64_t units = ceil_div(width, unit);
    if (units < ranks) continue;
    const std::int64_t first = units * rank / ranks * unit;
    const std::int64_t end = std::min(width, units * (rank + 1) / ranks * unit);
    return {first, end - first, width};
  }
  fail("{} is {} wide, too narrow for {} ranks; use fewer", path_, width, ranks);
}

Slice Scope::share_heads(int heads, int head_dim) const {
  const int ranks = context_->ranks.size();
  require(heads % ranks == 0 || ranks % heads == 0,
          "{} has {} heads, which {} ranks cannot share; use a number that divides them", path_,
          heads, ranks);
  const std::int64_t first = heads * context_->ranks.rank() / ranks;
  const std::int64_t count = std::max(1, heads / ranks);
  return {first * head_dim, count * head_dim, std::int64_t{heads} * head_dim};
}

int Scope::own_heads(int heads, const char* kind) const {
  const int ranks = context_->ranks.size();
  require(heads % ranks == 0, "{} ranks cannot share {} {} heads; use a number that divides them",
          ranks, heads, kind);
  return heads / ranks;
}

int Scope::limited_window(int window) const {
  const int max_positions = context_->max_positions;
  if (window == 0) window = max_positions;
  if (const std::vector<int>& limits = context_->window_limits; !limits.empty()) {
    window = std::min(window, limits[context_->layer % limits.size()]);
  }
  return window < max_positions ? window : 0;
}

StagePart::StagePart(const Scope& scope, bool held) : context_(scope.context()) {
  if (held) return;
  state_before_ = context_.state;
  if (context_.adapter_targets != nullptr) targets_before_ = context_.adapter_targets->size();
  context_.weights.set_skipping(true);
}

StagePart::StagePart(const Scope& scope, int layer, int layers)
    : StagePart(scope, layer >= scope.context().placement.first_layer(layers) &&
                           layer < scope.context().placement.end_layer(layers)) {}

StagePart::~StagePart() {  // NOLINT(bugprone-exception-escape)
  if (!state_before_) return;
  context_.weights.set_skipping(false);
  const StateLayout with_part = std::exchange(context_.state, *state_before_);
  for (const StateKind& kind : with_part.kinds()) {
    kind.paged ? context_.state.declare_paged(0, kind.window) : context_.state.declare_fixed(0);
  }
  if (context_.adapter_targets == nullptr) return;
  for (AdapterTarget& target : std::span(*context_.adapter_targets).subspan(targets_before_)) {
    target.elsewhere = true;
  }
}

}  // namespace tokenmill

#include "layers/scope.h"

#include <algorithm>
#include <span>
#include <utility>

#include "base/error.h"
#include "lora/target.h"

namespace tokenmill {

Scope Scope::operator/(const std::string& child) const {
  Scope scope = *this;
  scope.path_ += path_.empty() ? child : "." + child;
  return scope;
}

Matrix Scope::vector(std::int64_t size, const DummyValues& dummy, bool one_plus) const {
  const Matrix values = context_->weights.allocate(1, size, context_->dtype);
  if (one_plus) {
    context_->weights.fill_one_plus(path_ + ".weight", values, dummy);
  } else {
    context_->weights.fill_vector(path_ + ".weight", Slice::whole(size), values, dummy);
  }
  return values;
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

int Scope::limited_window(int window, int layer, int max_positions) const {
  if (window == 0) window = max_positions;
  if (const std::vector<int>& limits = context_->window_limits; !limits.empty()) {
    window = std::min(window, limits[layer % limits.size()]);
  }
  return window < max_positions ? window : 0;
}

const void* Scope::step_key(const std::string& description) const {
  return &*context_->step_keys.insert(description).first;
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

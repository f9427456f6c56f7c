#include "lora/adapter_layout.h"

#include <set>
#include <utility>

#include "base/error.h"
#include "kernels/lora/token_rows.h"

namespace tokenmill {
namespace {

constexpr std::int64_t kLongestAdapterCopy = 2 << 20;

// As `LoraConfig::modules` has it.
std::string short_target_name(const AdapterTarget& target) {
  if (target.experts) return "experts." + target.experts->role;
  return target.module.substr(target.module.rfind('.') + 1);
}

std::shared_ptr<AdapterTarget> as_piece(AdapterTarget target) {
  target.outputs = target.piece_outputs;
  return std::make_shared<AdapterTarget>(std::move(target));
}

std::int64_t expert_table_bytes(const ExpertTarget& experts, int groups) {
  return experts.held.count * AdapterEntry::bytes(groups);
}

// The update of each held expert, from the factors of a tensor of all. Expert e has the rows from
// e * rank of lora_A, and every column of lora_B that is e modulo the number of experts.
std::vector<TargetUpdate> unstack_experts(const PeftFiles& files, const PeftModule& module,
                                          const AdapterTarget& target, TargetUpdate update) {
  const ExpertTarget& experts = *target.experts;
  const std::int64_t ranks = experts.held.total * update.rank;
  const std::int64_t inputs = target.inputs.total;
  const std::int64_t outputs = experts.parameter_outputs.total;
  bool swapped = module.down->stored.shape == Shape{ranks, outputs};
  if (inputs == outputs && experts.transposed && !experts.unmarked) {
    swapped = false;  // in every version
  } else if (inputs == outputs) {
    require<CheckpointError>(files.config.swaps_stacked_factors().has_value(),
                             "{}: {} is square, so the config needs its peft_version: before 0.19, "
                             "PEFT took the inputs for the outputs",
                             files.origin, module.name);
    swapped = *files.config.swaps_stacked_factors() != experts.transposed;
  }
  const std::int64_t a_cols = swapped ? outputs : inputs;
  files.require_shape(module.down, {ranks, a_cols});
  files.require_shape(module.up, {swapped ? inputs : outputs, ranks});
  std::vector<TargetUpdate> updates;
  for (update.expert = 0; update.expert < experts.held.count; ++update.expert) {
    const std::int64_t expert = experts.held.first + update.expert;
    update.down = {module.down, expert * update.rank * a_cols, a_cols, 1};
    update.up = {module.up, expert, experts.held.total, ranks};
    if (swapped) std::swap(update.down, update.up);
    update.up.first += experts.parameter_outputs.first * update.up.index_step;
    update.up.index_step *= experts.parameter_step;
    updates.push_back(update);
  }
  return updates;
}

// Without the experts that other ranks hold.
std::vector<TargetUpdate> held_updates(const PeftFiles& files, const PeftModule& module,
                                       const AdapterTarget& target, TargetUpdate update) {
  if (module.stacked) return unstack_experts(files, module, target, update);
  const std::int64_t inputs = target.inputs.total;
  const std::int64_t outputs = target.outputs.front().total;
  files.require_shape(module.base,
                      target.embedding ? Shape{inputs, outputs} : Shape{outputs, inputs});
  files.require_shape(module.down, {update.rank, inputs});
  files.require_shape(module.up, {outputs, update.rank});
  files.require_shape(module.magnitudes, {outputs});
  update.down = {module.down, 0, inputs, 1};
  update.up = {module.up, 0, 1, update.rank};
  if (!target.experts) return {update};
  const Slice& held = target.experts->held;
  require<CheckpointError>(module.expert < held.total,
                           "{} changes {}, and the model has {} experts", files.origin, module.name,
                           held.total);
  require<CheckpointError>(module.magnitudes == nullptr || !target.experts->bias,
                           "{}: use_dora is not implemented for experts with biases, such as {}",
                           files.origin, module.name);
  update.expert = module.expert - static_cast<int>(held.first);
  if (update.expert < 0 || update.expert >= held.count) return {};
  return {update};
}

}  // namespace

AdapterLayout::AdapterLayout(const LoraConfig& config, std::vector<AdapterTarget> targets,
                             DType dtype)
    : targets_(std::move(targets)),
      index_(targets_),
      dtype_(dtype),
      max_rank_(config.max_rank),
      names_modules_(!config.modules.empty()) {
  std::set<std::string> names;
  for (const AdapterTarget& target : targets_) {
    const std::string name = short_target_name(target);
    names.insert(name);
    allowed_.push_back(!names_modules_ || std::ranges::count(config.modules, name) > 0);
    if (!allowed_.back()) continue;
    std::int64_t largest = group_bytes(std::max(target.input_room(), target.output_room()));
    if (target.experts) {
      largest = std::max(largest, expert_table_bytes(*target.experts, max_groups()));
    }
    // Pieces leave less of a larger page empty, and a step's own copy may have to wait for one.
    const std::int64_t wanted = std::max(2 * largest, std::min(6 * largest, kLongestAdapterCopy));
    page_bytes_ = std::max(page_bytes_, round_up(wanted, 256));
  }
  for (const std::string& name : config.modules) {
    if (names.contains(name)) continue;
    std::string known;
    for (const std::string& one : names) known += text(" {}", one);
    fail("lora_target_modules has {}, and this model's are:{}", name, known);
  }
}

// Pieces go in the order of the targets, each whole in a page. So leaving some out never takes more
// pages, which `most_pages` relies on. It adds the tables of experts, and returns the pages.
std::int64_t AdapterLayout::place(std::vector<TargetUpdate>& updates) const {
  std::map<int, int> table_ranks;
  for (const TargetUpdate& update : updates) {
    if (update.expert < 0) continue;
    table_ranks[update.target] = std::max(table_ranks[update.target], update.rank);
  }
  for (const auto& [target, rank] : table_ranks) {
    const auto groups = static_cast<int>(ceil_div(rank, kRankGroup));
    updates.push_back({.target = target,
                       .rank = rank,
                       .table_bytes = expert_table_bytes(*targets_[target].experts, groups)});
  }
  std::ranges::sort(updates, {},
                    [](const TargetUpdate& one) { return std::pair(one.target, one.expert); });

  std::int64_t used = 0;
  const auto take = [&](std::int64_t bytes) {
    if (used % page_bytes_ + bytes > page_bytes_) used = round_up(used, page_bytes_);
    const std::int64_t start = std::exchange(used, used + round_up(bytes, kAdapterUnit));
    return static_cast<std::uint32_t>(start / kAdapterUnit);
  };
  for (TargetUpdate& update : updates) {
    const AdapterTarget& target = targets_[update.target];
    update.entry.groups = ceil_div(update.rank, kRankGroup);
    if (update.table_bytes > 0) {
      update.groups = {{.down = take(update.table_bytes)}};
      continue;
    }
    update.groups.resize(update.entry.groups);
    for (AdapterEntry::RankGroup& group : update.groups) {
      group.down = take(group_bytes(target.input_room()));
      group.up = take(group_bytes(target.output_room()));
    }
    if (update.magnitudes != nullptr)
      update.entry.gains = take(target.output_room() * size_of(DType::kF32));
    if (update.rows.empty()) continue;
    update.entry.row_groups = static_cast<int>(ceil_div(std::ssize(update.rows), kRankGroup));
    update.entry.rows = take(update.entry.row_groups * std::int64_t{sizeof(RowGroup)});
    update.row_places.resize(update.entry.row_groups);
    for (std::uint32_t& values : update.row_places)
      values = take(group_bytes(target.weight.inputs));
  }
  return ceil_div(used, page_bytes_);
}

std::int64_t AdapterLayout::most_pages() const {
  const PeftTensor any;
  std::vector<TargetUpdate> all;
  for (int target = 0; target < std::ssize(targets_); ++target) {
    if (!allowed_[target] || targets_[target].elsewhere) continue;
    TargetUpdate update{.target = target, .rank = max_rank_, .magnitudes = &any};
    if (const std::optional<TokenTarget>& tokens = targets_[target].tokens) {
      update.rows.resize(
          std::min(tokens->most_added, targets_[target].held_tokens().count + tokens->added));
    }
    const std::optional<ExpertTarget>& experts = targets_[target].experts;
    if (!experts) all.push_back(update);
    if (!experts || !names_modules_) continue;
    while (++update.expert < experts->held.count) all.push_back(update);
  }
  return place(all);
}

void AdapterLayout::require_allowed(const PeftFiles& files, int index) const {
  require<CheckpointError>(
      allowed_[index], "{} changes {}, which lora_target_modules leaves out; add {}", files.origin,
      targets_[index].module, short_target_name(targets_[index]));
}

// All but its factors and its expert.
TargetUpdate AdapterLayout::read(const PeftFiles& files, const PeftModule& module,
                                 int index) const {
  const std::string& origin = files.origin;
  const std::string& name = module.name;
  const bool dora = files.config.dora();
  TargetUpdate update{.target = index, .magnitudes = module.magnitudes, .base = module.base};
  require<CheckpointError>(!module.stacked || (!dora && module.base == nullptr),
                           "{}: use_dora and saved weights are not implemented for a tensor of "
                           "all experts, {}",
                           origin, name);
  for (const PeftTensor* tensor : {module.bias, module.trained}) {
    if (tensor == nullptr || targets_[index].tokens) continue;
    fail<CheckpointError>(
        "{} has {}, and only an embedding and a head may be replaced; merge the adapter into the "
        "model",
        origin, tensor->stored.name);
  }
  if (module.down == nullptr && module.up == nullptr && module.magnitudes == nullptr) return update;

  require<CheckpointError>(module.down != nullptr && module.up != nullptr,
                           "{}: {} needs both a lora_A and a lora_B", origin, name);
  require_allowed(files, index);
  require<CheckpointError>(dora == (module.magnitudes != nullptr),
                           "{}: use_dora is {}, and {} has {} lora_magnitude_vector", origin, dora,
                           name, dora ? "no" : "a");
  update.rank = files.config.rank(name);
  update.entry.scale = files.config.scale(name);
  require<CheckpointError>(update.rank <= max_rank_,
                           "{}: {} has rank {}, and max_lora_rank is {}; it can be raised to {}",
                           origin, name, update.rank, max_rank_, kMaxAdapterRank);
  return update;
}

int AdapterLayout::vocab(const PeftFiles& files) const {
  return AdapterVocabulary(files, index_.modules(files), targets_).size();
}

// All of them or none. One that does not suit the engine keeps only images from the adapter.
TowerChange AdapterLayout::add_tower_modules(const PeftFiles& files,
                                             std::vector<PeftModule>& modules) const {
  const auto suits = [&](const PeftModule& module) {
    return allowed_[module.targets.front()] && files.config.rank(module.name) <= max_rank_;
  };
  const std::optional<std::vector<PeftModule>> own = index_.tower_modules(files);
  if (!own || !std::ranges::all_of(*own, suits)) return TowerChange::kUnsupported;
  modules.insert(modules.end(), own->begin(), own->end());
  return own->empty() ? TowerChange::kNone : TowerChange::kApplied;
}

AdapterPlan AdapterLayout::plan(const PeftFiles& files, Stream& stream,
                                const std::atomic<bool>& stop) const {
  std::vector<PeftModule> modules = index_.modules(files);
  const AdapterVocabulary vocabulary(files, modules, targets_);
  AdapterPlan plan{
      .size = {.vocab = vocabulary.size(), .tower = add_tower_modules(files, modules)}};
  const auto replaces_values = [](const PeftModule& module) {
    return module.base != nullptr || module.bias != nullptr || module.trained != nullptr;
  };
  plan.size.reads_model = files.config.dora() || std::ranges::any_of(modules, replaces_values);
  std::map<int, TargetUpdate> of_tokens;  // by target
  std::set<std::pair<int, int>> taken;
  for (const PeftModule& module : modules) {
    for (const int index : module.targets) {
      const AdapterTarget& target = targets_[index];
      TargetUpdate whole = read(files, module, index);
      if (target.tokens)
        whole.resized = std::make_shared<AdapterTarget>(vocabulary.resized(target));
      if (module.is_piece) whole.resized = as_piece(target);
      plan.size.rank = std::max(plan.size.rank, whole.rank);
      for (const TargetUpdate& update : held_updates(files, module, target_of(whole), whole)) {
        require<CheckpointError>(taken.emplace(index, update.expert).second,
                                 "{} names {} in two ways", files.origin, module.name);
        plan.size.experts |= update.expert >= 0;
        if (target.tokens) {
          of_tokens[index] = update;
        } else if (!target.elsewhere) {
          (update.rank > 0 ? plan.updates : plan.unchanged).push_back(update);
        }
      }
    }
  }
  require<CheckpointError>(plan.size.rank > 0 || !of_tokens.empty(), "{} has no LoRA tensors",
                           files.origin);

  for (const auto& [index, table] : vocabulary.tables()) {
    const AdapterTarget& target = targets_[index];
    if (target.elsewhere) continue;
    TargetUpdate& update = of_tokens[index];
    update.target = index;
    update.base = nullptr;  // it need not be a copy
    update.resized = std::make_shared<AdapterTarget>(vocabulary.resized(target));
    update.table = table;
    update.rows = find_own_rows(table, *update.resized, dtype_, stream, stop);
    if (!update.rows.empty()) require_allowed(files, index);
    if (vocabulary.size() != vocabulary.model_size()) update.entry.vocab = vocabulary.size();
    plan.size.many_rows |= std::ssize(update.rows) > target.tokens->most_added;
    if (update.rank > 0 || !update.rows.empty() || update.entry.vocab > 0)
      plan.updates.push_back(std::move(update));
  }
  plan.size.pages = place(plan.updates);
  return plan;
}

}  // namespace tokenmill

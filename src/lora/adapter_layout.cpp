#include "lora/adapter_layout.h"

#include <array>
#include <set>
#include <utility>

#include "base/error.h"

namespace tokenmill {
namespace {

struct TensorRole {
  std::string_view suffix;
  const PeftTensor* TargetUpdate::*member;
};

constexpr std::array kTensorRoles{
    TensorRole{".lora_A.weight", &TargetUpdate::down},
    TensorRole{".lora_B.weight", &TargetUpdate::up},
    TensorRole{".lora_embedding_A", &TargetUpdate::down},
    TensorRole{".lora_embedding_B", &TargetUpdate::up},
    TensorRole{".lora_magnitude_vector", &TargetUpdate::magnitudes},
    TensorRole{".lora_magnitude_vector.weight", &TargetUpdate::magnitudes},
    TensorRole{".base_layer.weight", &TargetUpdate::base},
    TensorRole{".weight", &TargetUpdate::base},
};

// Checkpoints and transformers' classes disagree on what the root of a text model is called.
std::string without_model_root(const std::string& module) {
  for (const std::string_view root : {"model.language_model.", "model.", "backbone."}) {
    if (module.starts_with(root)) return module.substr(root.size());
  }
  return module;
}

// By the name of the module.
std::map<std::string, TargetUpdate> group_peft_tensors(const PeftFiles& files) {
  constexpr std::string_view kPrefix = "base_model.model.";
  std::map<std::string, TargetUpdate> modules;
  for (const PeftTensor& tensor : files.tensors) {
    std::string_view name = tensor.stored.name;
    if (name.starts_with(kPrefix)) name.remove_prefix(kPrefix.size());
    const auto role = std::ranges::find_if(
        kTensorRoles, [&](const TensorRole& one) { return name.ends_with(one.suffix); });
    require<CheckpointError>(role != kTensorRoles.end(),
                             "{}: {} is not a tensor of LoRA or DoRA, and nothing else is "
                             "implemented",
                             files.origin, tensor.stored.name);
    name.remove_suffix(role->suffix.size());
    const PeftTensor*& member = modules[std::string(name)].*role->member;
    require<CheckpointError>(member == nullptr, "{}: {} repeats another tensor", files.origin,
                             tensor.stored.name);
    member = &tensor;
  }
  return modules;
}

std::string shape_in_words(const Shape& shape) {
  std::string words;
  for (const std::int64_t size : shape) words += text("{}{}", words.empty() ? "" : ", ", size);
  return words;
}

}  // namespace

AdapterLayout::AdapterLayout(const LoraConfig& config, std::vector<AdapterTarget> targets,
                             DType dtype)
    : targets_(std::move(targets)), dtype_(dtype), max_rank_(config.max_rank) {
  std::set<std::string> names;
  for (const AdapterTarget& target : targets_) {
    const std::string name = target.module.substr(target.module.rfind('.') + 1);
    names.insert(name);
    by_module_.emplace(without_model_root(target.module), static_cast<int>(allowed_.size()));
    allowed_.push_back(config.modules.empty() || std::ranges::count(config.modules, name) > 0);
    if (!allowed_.back()) continue;
    const std::int64_t largest = group_bytes(std::max(target.inputs.count, target.width));
    page_bytes_ = std::max(page_bytes_, round_up(2 * largest, 256));
  }
  for (const std::string& name : config.modules) {
    if (names.contains(name)) continue;
    std::string known;
    for (const std::string& one : names) known += text(" {}", one);
    fail("lora_target_modules has {}, and this model's are:{}", name, known);
  }
}

// Pieces go in the order of the targets, each whole in a page. So leaving some out never takes more
// pages, which `most_pages` relies on. Returns the pages.
std::int64_t AdapterLayout::place(std::vector<TargetUpdate>& updates) const {
  std::int64_t used = 0;
  const auto take = [&](std::int64_t bytes) {
    if (used % page_bytes_ + bytes > page_bytes_) used = round_up(used, page_bytes_);
    const std::int64_t start = std::exchange(used, used + round_up(bytes, kAdapterUnit));
    return static_cast<std::uint32_t>(start / kAdapterUnit);
  };
  std::ranges::sort(updates, {}, &TargetUpdate::target);
  for (TargetUpdate& update : updates) {
    const AdapterTarget& target = targets_[update.target];
    update.entry.groups = ceil_div(update.rank, kRankGroup);
    update.groups.resize(update.entry.groups);
    for (AdapterEntry::RankGroup& group : update.groups) {
      group.down = take(group_bytes(target.inputs.count));
      group.up = take(group_bytes(target.width));
    }
    if (update.magnitudes != nullptr)
      update.entry.gains = take(target.width * size_of(DType::kF32));
  }
  return ceil_div(used, page_bytes_);
}

std::int64_t AdapterLayout::most_pages() const {
  const PeftTensor any;
  std::vector<TargetUpdate> all;
  for (int target = 0; target < std::ssize(targets_); ++target) {
    if (allowed_[target]) all.push_back({.target = target, .rank = max_rank_, .magnitudes = &any});
  }
  return place(all);
}

// Also sets the update's rank and scale.
void AdapterLayout::check(const PeftFiles& files, const std::string& module,
                          TargetUpdate& update) const {
  const AdapterTarget& target = targets_[update.target];
  const std::string& origin = files.origin;
  const auto require_shape = [&](const PeftTensor* tensor, const Shape& shape) {
    if (tensor == nullptr || tensor->stored.shape == shape) return;
    fail<CheckpointError>(
        "{}: {} is [{}], and the model and the adapter's config call for [{}]; use the model that "
        "it was trained on",
        origin, tensor->stored.name, shape_in_words(tensor->stored.shape), shape_in_words(shape));
  };
  const std::int64_t inputs = target.inputs.total;
  const std::int64_t outputs = target.outputs.front().total;
  require_shape(update.base, target.embedding ? Shape{inputs, outputs} : Shape{outputs, inputs});
  if (update.down == nullptr && update.up == nullptr && update.magnitudes == nullptr) return;

  require<CheckpointError>(update.down != nullptr && update.up != nullptr,
                           "{}: {} needs both a lora_A and a lora_B", origin, module);
  require<CheckpointError>(allowed_[update.target],
                           "{} changes {}, which lora_target_modules leaves out", origin, module);
  require<CheckpointError>(!files.config.dora() || !target.embedding,
                           "{}: use_dora is not implemented for an embedding, {}", origin, module);
  require<CheckpointError>(files.config.dora() == (update.magnitudes != nullptr),
                           "{}: use_dora is {}, and {} has {} lora_magnitude_vector", origin,
                           files.config.dora(), module, files.config.dora() ? "no" : "a");
  update.rank = files.config.rank(module);
  update.entry.scale = files.config.scale(module);
  require<CheckpointError>(update.rank <= max_rank_,
                           "{}: {} has rank {}, and max_lora_rank is {}; it can be raised to {}",
                           origin, module, update.rank, max_rank_, kMaxAdapterRank);
  require_shape(update.down, {update.rank, inputs});
  require_shape(update.up, {outputs, update.rank});
  require_shape(update.magnitudes, {outputs});
}

AdapterPlan AdapterLayout::plan(const PeftFiles& files) const {
  AdapterPlan plan;
  std::set<int> taken;
  for (auto& [module, update] : group_peft_tensors(files)) {
    const auto [first, end] = by_module_.equal_range(without_model_root(module));
    require<CheckpointError>(first != end,
                             "{} changes {}, which is not a layer of this model that adapters can "
                             "change; routed experts, kv_b_proj and norms never are",
                             files.origin, module);
    for (auto found = first; found != end; ++found) {
      update.target = found->second;
      require<CheckpointError>(taken.insert(update.target).second, "{} names {} in two ways",
                               files.origin, module);
      check(files, module, update);
      (update.rank > 0 ? plan.updates : plan.unchanged).push_back(update);
      plan.rank = std::max(plan.rank, update.rank);
    }
  }
  require<CheckpointError>(!plan.updates.empty(), "{} has no LoRA tensors", files.origin);
  plan.pages = place(plan.updates);
  return plan;
}

}  // namespace tokenmill

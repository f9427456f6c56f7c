#include "lora/peft_modules.h"

#include <algorithm>
#include <array>
#include <charconv>

#include "base/error.h"
#include "checkpoint/module_names.h"

namespace tokenmill {
namespace {

struct TensorRole {
  std::string_view suffix;
  const PeftTensor* PeftModule::*member;
};

constexpr std::array kTensorRoles{
    TensorRole{".lora_A.weight", &PeftModule::down},
    TensorRole{".lora_B.weight", &PeftModule::up},
    TensorRole{".lora_embedding_A", &PeftModule::down},
    TensorRole{".lora_embedding_B", &PeftModule::up},
    TensorRole{".lora_magnitude_vector", &PeftModule::magnitudes},
    TensorRole{".lora_magnitude_vector.weight", &PeftModule::magnitudes},
    TensorRole{".trainable_tokens_delta", &PeftModule::trained},
    TensorRole{".weight", &PeftModule::base},
    TensorRole{".bias", &PeftModule::bias},
};

// Without the names of PEFT's wrappers around a module.
std::string_view unwrapped(std::string_view module) {
  for (const std::string_view wrapper : {".base_layer", ".token_adapter"}) {
    if (module.ends_with(wrapper))
      return unwrapped(module.substr(0, module.size() - wrapper.size()));
  }
  return module;
}

// Of an embedding or a head in `modules_to_save`, PEFT may also save the original, and the new one
// a second time.
bool is_spare_copy(const std::string& name, const PeftFiles& files) {
  for (const std::string_view part : {".original_module.", ".modules_to_save."}) {
    const std::size_t at = name.find(part);
    if (at == std::string::npos) continue;
    const std::string plain = std::string(name).erase(at, part.size() - 1);
    return std::ranges::any_of(files.tensors,
                               [&](const PeftTensor& one) { return one.stored.name == plain; });
  }
  return false;
}

bool is_training_state(std::string_view name) {
  return name.find(".lora_velora_") != std::string_view::npos ||
         name.find(".lora_monteclora_sampler.") != std::string_view::npos;
}

// As the model has it.
std::string_view name_in_model(const PeftTensor& tensor) {
  constexpr std::string_view kPrefix = "base_model.model.";
  const std::string_view name = tensor.stored.name;
  return name.starts_with(kPrefix) ? name.substr(kPrefix.size()) : name;
}

// Null if it has none.
const TensorRole* role_of(std::string_view name) {
  const auto role = std::ranges::find_if(
      kTensorRoles, [&](const TensorRole& one) { return name.ends_with(one.suffix); });
  return role == kTensorRoles.end() || name.ends_with(".lora_B.bias") ? nullptr : &*role;
}

std::string parent_module(const std::string& module) { return module.substr(0, module.rfind('.')); }

// Takes the number out of a name such as "layers.0.mlp.experts.7.up_proj". -1 if it has none.
int take_expert_number(std::string& module) {
  constexpr std::string_view kExperts = ".experts.";
  const std::size_t found = module.find(kExperts);
  if (found == std::string::npos) return -1;
  const std::size_t start = found + kExperts.size();
  int number = -1;
  const char* end = std::from_chars(&module[start], &module[module.size()], number).ptr;
  if (number < 0 || *end != '.') return -1;
  module.erase(start, end + 1 - &module[start]);
  return number;
}

}  // namespace

TargetIndex::TargetIndex(const std::vector<AdapterTarget>& targets) {
  for (int index = 0; index < std::ssize(targets); ++index) {
    const AdapterTarget& target = targets[index];
    const std::string module = common_module_name(target.module);
    (target.experts ? by_expert_module_ : by_module_)[module].push_back(index);
    if (!target.piece.empty()) by_piece_[common_module_name(target.piece)].push_back(index);
    if (!target.experts) continue;
    const std::string& parameter = target.experts->parameter;
    std::vector<int>& parts = by_parameter_[text("{}.{}", parent_module(module), parameter)];
    if (parts.empty()) parameters_[parent_module(module)].push_back(parameter);
    parts.push_back(index);
  }
}

// A layer that reads another's keys and values has no projections for them. Some versions of
// transformers had those modules all the same, and PEFT adapted them.
bool TargetIndex::is_for_shared_kv(const std::string& module) const {
  const std::string name = common_module_name(module);
  const std::string parent = parent_module(name);
  return (name.ends_with(".k_proj") || name.ends_with(".v_proj")) &&
         by_module_.contains(parent + ".q_proj") && !by_module_.contains(parent + ".k_proj") &&
         by_module_.contains("layers.0.self_attn.k_proj");
}

void TargetIndex::find_targets(const PeftFiles& files, PeftModule& module) const {
  const auto look_up = [&](const Targets& targets, const std::string& name) {
    const auto found = targets.find(name);
    require<CheckpointError>(
        found != targets.end(),
        "{} changes {}, which is not a layer of this model that adapters can "
        "change; norms, convolutions and an encoder's head never are, so merge such an adapter "
        "into the model",
        files.origin, module.name);
    module.targets = found->second;
  };
  // PEFT wraps a module once for each of its tensors in `target_parameters`, the first innermost.
  // The saved names say only how deep a wrapper lay.
  constexpr std::string_view kWrapped = ".base_layer";
  std::string outer = module.name;
  int depth = 0;
  for (; outer.ends_with(kWrapped); ++depth) outer.resize(outer.size() - kWrapped.size());
  if (const auto found = parameters_.find(common_module_name(outer)); found != parameters_.end()) {
    std::vector<std::string> wrapped = found->second;
    std::erase_if(wrapped, [&](const std::string& parameter) {
      return !files.config.targets_parameter(text("{}.{}", outer, parameter));
    });
    require<CheckpointError>(depth < std::ssize(wrapped),
                             "{} changes {}, and target_parameters does not say which of its "
                             "tensors that is",
                             files.origin, module.name);
    module.name = text("{}.{}", outer, wrapped[wrapped.size() - 1 - depth]);
    module.stacked = true;
    return look_up(by_parameter_, common_module_name(module.name));
  }
  std::string name = common_module_name(module.name);
  module.expert = take_expert_number(name);
  module.is_piece = by_piece_.contains(name);
  const Targets& plain = module.is_piece ? by_piece_ : by_module_;
  look_up(module.expert >= 0 ? by_expert_module_ : plain, name);
  // A router is no linear layer in transformers 5, so PEFT adapts its tensor.
  if (files.config.targets_parameter(module.name + ".weight")) module.name += ".weight";
}

std::vector<PeftModule> TargetIndex::modules(const PeftFiles& files) const {
  std::map<std::string, PeftModule> by_name;
  for (const PeftTensor& tensor : files.tensors) {
    std::string_view name = name_in_model(tensor);
    if (is_training_state(name) || is_of_tower(name) || is_spare_copy(tensor.stored.name, files)) {
      continue;
    }
    const TensorRole* role = role_of(name);
    require<CheckpointError>(role != nullptr,
                             "{}: {} is not a tensor of LoRA or DoRA, and nothing else is "
                             "implemented",
                             files.origin, tensor.stored.name);
    name.remove_suffix(role->suffix.size());
    if (!role->suffix.starts_with(".lora_")) name = unwrapped(name);
    const PeftTensor*& member = by_name[std::string(name)].*role->member;
    require<CheckpointError>(member == nullptr, "{}: {} repeats another tensor", files.origin,
                             tensor.stored.name);
    member = &tensor;
  }
  std::vector<PeftModule> modules;
  modules.reserve(by_name.size());
  for (auto& [name, module] : by_name) {
    if (is_for_shared_kv(name)) continue;
    module.name = name;
    find_targets(files, modules.emplace_back(std::move(module)));
  }
  return modules;
}

// A tower often stores layers beyond the one that is projected, a pooling head, and parts for other
// modalities.
bool TargetIndex::is_unread_by_tower(const std::string& module) const {
  const auto holds = [&](const char* part) { return module.find(part) != std::string::npos; };
  if (holds("audio") || holds(".video_") || holds(".head.")) return true;
  const auto has_targets_under = [&](std::size_t dot) {
    const std::string prefix = module.substr(0, dot + 1);
    const auto next = by_module_.lower_bound(prefix);
    return next != by_module_.end() && next->first.starts_with(prefix);
  };
  constexpr std::string_view kLayers = ".layers";
  const std::size_t list = module.find(".layers.");
  return list != std::string::npos && has_targets_under(list + kLayers.size()) &&
         !has_targets_under(module.find('.', list + kLayers.size() + 1));
}

std::optional<std::vector<PeftModule>> TargetIndex::tower_modules(const PeftFiles& files) const {
  std::map<std::string, PeftModule> by_name;
  for (const PeftTensor& tensor : files.tensors) {
    std::string name(name_in_model(tensor));
    if (!is_of_tower(name) || is_training_state(name)) continue;
    if (is_unread_by_tower(common_module_name(name))) continue;
    const TensorRole* role = role_of(name);
    if (role == nullptr || !role->suffix.starts_with(".lora_")) return std::nullopt;
    name.resize(name.size() - role->suffix.size());
    const auto targets = by_module_.find(common_module_name(name));
    if (targets == by_module_.end()) return std::nullopt;
    PeftModule& module = by_name[name];
    module.name = name;
    module.targets = targets->second;
    module.*role->member = &tensor;
  }
  std::vector<PeftModule> modules;
  modules.reserve(by_name.size());
  for (auto& [name, module] : by_name) modules.push_back(std::move(module));
  return modules;
}

}  // namespace tokenmill

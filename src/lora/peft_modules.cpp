#include "lora/peft_modules.h"

#include <algorithm>
#include <array>
#include <charconv>

#include "base/error.h"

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
    TensorRole{".base_layer.weight", &PeftModule::base},
    TensorRole{".weight", &PeftModule::base},
};

// Whether generating text never reads the tensor: it is state for training, or belongs to an
// encoder of images or sound, or to what joins that to the text model.
bool is_unused_by_text(std::string_view name) {
  constexpr std::array kTrainingState{".lora_velora_", ".lora_monteclora_sampler."};
  constexpr std::array kTowers{"visual.",      "vision_tower.",          "vision_model.",
                               "audio_tower.", "multi_modal_projector.", "mm_projector."};
  if (name.starts_with("model.")) name.remove_prefix(name.find('.') + 1);
  const auto holds = [&](const char* part) { return name.find(part) != std::string_view::npos; };
  return std::ranges::any_of(kTrainingState, holds) ||
         std::ranges::any_of(kTowers, [&](const char* root) { return name.starts_with(root); });
}

// Checkpoints and transformers' classes disagree on what the root of a text model is called, and
// version 5 renamed some mixtures, routers and shared experts, and all of EXAONE 3.
std::string common_module_name(std::string module) {
  for (const std::string_view root : {"model.language_model.", "language_model.model.",
                                      "language_model.", "model.", "backbone.", "transformer."}) {
    if (!module.starts_with(root)) continue;
    module.erase(0, root.size());
    break;
  }
  if (module.starts_with("h.")) module.replace(0, 1, "layers");
  if (module.starts_with("blocks.")) module.replace(0, module.find('.'), "layers");
  if (module == "wte") return "embed_tokens";
  for (const auto& [before, now] :
       {std::pair<std::string_view, std::string_view>{".block_sparse_moe.", ".mlp."},
        {".router.layer", ".router"},
        {".mlp.router.gate", ".mlp.gate"},
        {".mlp.router", ".mlp.gate"},
        {".mlp.shared_mlp.", ".mlp.shared_experts."},
        {".mlp.shared_expert.", ".mlp.shared_experts."},
        {".q_gate_proj", ".q_proj"},
        {".self_attn.gate_proj", ".self_attn.g_proj"},
        {".attn.attention.", ".self_attn."},
        {".self_attn.out_proj", ".self_attn.o_proj"},
        {".mlp.c_fc_0", ".mlp.gate_proj"},
        {".mlp.c_fc_1", ".mlp.up_proj"},
        {".mlp.c_proj", ".mlp.down_proj"}}) {
    if (const std::size_t at = module.find(before); at != std::string::npos) {
      module.replace(at, before.size(), now);
    }
  }
  return module;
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
    if (!target.experts) continue;
    const std::string& parameter = target.experts->parameter;
    std::vector<int>& parts = by_parameter_[text("{}.{}", parent_module(module), parameter)];
    if (parts.empty()) parameters_[parent_module(module)].push_back(parameter);
    parts.push_back(index);
  }
}

void TargetIndex::find_targets(const PeftFiles& files, PeftModule& module) const {
  const auto look_up = [&](const Targets& targets, const std::string& name) {
    const auto found = targets.find(name);
    require<CheckpointError>(found != targets.end(),
                             "{} changes {}, which is not a layer of this model that adapters can "
                             "change; norms and convolutions never are",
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
  look_up(module.expert >= 0 ? by_expert_module_ : by_module_, name);
  // A router is no linear layer in transformers 5, so PEFT adapts its tensor.
  if (files.config.targets_parameter(module.name + ".weight")) module.name += ".weight";
}

std::vector<PeftModule> TargetIndex::modules(const PeftFiles& files) const {
  constexpr std::string_view kPrefix = "base_model.model.";
  std::map<std::string, PeftModule> by_name;
  for (const PeftTensor& tensor : files.tensors) {
    std::string_view name = tensor.stored.name;
    if (name.starts_with(kPrefix)) name.remove_prefix(kPrefix.size());
    if (is_unused_by_text(name)) continue;
    const auto role = std::ranges::find_if(
        kTensorRoles, [&](const TensorRole& one) { return name.ends_with(one.suffix); });
    require<CheckpointError>(role != kTensorRoles.end(),
                             "{}: {} is not a tensor of LoRA or DoRA, and nothing else is "
                             "implemented",
                             files.origin, tensor.stored.name);
    name.remove_suffix(role->suffix.size());
    const PeftTensor*& member = by_name[std::string(name)].*role->member;
    require<CheckpointError>(member == nullptr, "{}: {} repeats another tensor", files.origin,
                             tensor.stored.name);
    member = &tensor;
  }
  std::vector<PeftModule> modules;
  modules.reserve(by_name.size());
  for (auto& [name, module] : by_name) {
    module.name = name;
    find_targets(files, modules.emplace_back(std::move(module)));
  }
  return modules;
}

}  // namespace tokenmill

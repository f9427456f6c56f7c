#include <algorithm>

#include "base/error.h"
#include "base/log.h"
#include "checkpoint/weight_loader.h"

namespace tokenmill {
namespace {

// Prefixes of a tensor's name, such as "model.layers." and "model.layers.7.". Empty for a tensor
// outside the layers, and for MTP's, of which only the first module is ever used.
struct LayerName {
  std::string list{};
  std::string layer{};
};

LayerName layer_of(const std::string& tensor) {
  const std::size_t number = tensor.find_first_of("0123456789");
  if (number == std::string::npos || number == 0 || tensor[number - 1] != '.') return {};
  if (tensor.starts_with("mtp.")) return {};
  return {tensor.substr(0, number), tensor.substr(0, tensor.find('.', number) + 1)};
}

// Quantisers leave scales that go unused, and biases of zero where the model has none.
bool changes_results(const StoredTensor& tensor) {
  const auto is = [&](const char* suffix) { return tensor.name.ends_with(suffix); };
  const auto differs_from = [&](float neutral) {
    return std::ranges::any_of(tensor.read_floats(), [&](float value) { return value != neutral; });
  };
  if (is(".bias")) return differs_from(0);
  // AWQ's factors for activations that follow no linear layer or norm.
  if (is(".scales") || is(".pre_quant_scale")) return differs_from(1);
  return is(".weight") || is(".qweight") || is(".weight_packed") || is("_proj_blocks");
}

}  // namespace

std::vector<std::string> WeightLoader::unused_tensors() const {
  std::vector<std::string> names;
  for (const auto& [name, tensor] : tensors_) {
    if (!used_.contains(name)) names.push_back(name);
  }
  return names;
}

void WeightLoader::check_unused() const {
  std::set<std::string> lists;
  std::set<std::string> layers;
  for (const std::string& name : used_) {
    const auto [list, layer] = layer_of(name);
    if (list.empty()) continue;
    lists.insert(list);
    layers.insert(layer);
  }
  std::vector<std::string> others;
  for (const auto& [name, tensor] : tensors_) {
    if (used_.contains(name) || name.ends_with(".inv_freq")) continue;
    others.push_back(name);
    const auto [list, layer] = layer_of(name);
    // DeepSeek-V3 and GLM store their MTP modules as further layers.
    if (!lists.contains(list) || stores(layer + "eh_proj")) continue;
    if (layers.contains(layer)) {
      require<CheckpointError>(!changes_results(tensor),
                               "{} holds {:.200}, which the config's layers have no use for; check "
                               "that config.json and any overrides belong to these weights",
                               tensor.file->path(), name);
    } else {
      require<CheckpointError>(cut_short_ || !changes_results(tensor),
                               "{} holds {:.200}, beyond the layers that config.json states; "
                               "correct num_hidden_layers there, or set it in model_kwargs to run "
                               "only the first layers",
                               tensor.file->path(), name);
    }
  }
  if (others.empty()) return;
  log_line(Severity::kInfo, "{} stored tensors are not loaded, such as {:.200}", others.size(),
           others.front());
}

}  // namespace tokenmill

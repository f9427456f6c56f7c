#include "checkpoint/weight_catalog.h"

#include <algorithm>

#include "base/error.h"
#include "checkpoint/fp8_update.h"
#include "checkpoint/module_names.h"

namespace tokenmill {
namespace {

std::string common_tensor_name(const std::string& name) {
  const std::size_t prefix = name.starts_with(kDraftPrefix) ? kDraftPrefix.size() : 0;
  return name.substr(0, prefix) + common_module_name(name.substr(prefix));
}

std::string spell_shape(const Shape& shape) {
  std::string sizes;
  for (const std::int64_t size : shape) sizes += text("{}{}", sizes.empty() ? "" : ", ", size);
  return text("[{}]", sizes);
}

// A tensor with no `shape` is a scale, which is small.
void require_fit(const WeightTensor& given, const std::optional<Shape>& shape, bool fp8) {
  const std::string& type = given.dtype;
  require(fp8 || type != "F8_E4M3",
          "{} is FP8, and the checkpoint's is not; give it in F32, F16 or BF16", given.name);
  require(type == "F32" || type == "F16" || type == "BF16" || type == "F8_E4M3" ||
              (!shape && type == "F8_E8M0"),
          "{} has type {:.20}; give it in F32, F16 or BF16", given.name, type);
  if (shape) {
    require(given.shape == *shape, "{} has shape {}, and the model's has {}", given.name,
            spell_shape(given.shape), spell_shape(*shape));
  }
  double values = 1;
  for (const std::int64_t size : given.shape) values *= std::max<double>(size, 0);
  require(values > 0 && (shape || values < 1e9), "{} cannot have shape {}", given.name,
          spell_shape(given.shape));
  require(given.data != nullptr, "{} has no data", given.name);
}

}  // namespace

WeightCatalog WeightCatalog::of(const WeightRecipe& recipe) {
  return {recipe.tensors, recipe.views, recipe.fixed};
}

void WeightCatalog::add(const WeightCatalog& other, std::string_view prefix) {
  const auto prefixed = [&](const std::string& name) { return text("{}{}", prefix, name); };
  for (const auto& [name, tensor] : other.tensors) {
    WeightRecipe::Tensor& own = tensors[prefixed(name)];
    if (tensor.read) own = tensor;
  }
  for (const auto& [name, view] : other.views) {
    WeightRecipe::View& own = views[prefixed(name)];
    own.shape = view.shape;
    for (const auto& [part, first] : view.parts) own.parts[prefixed(part)] = first;
  }
  for (const auto& [module, reason] : other.fixed) fixed[prefixed(module)] = reason;
}

WeightIndex::WeightIndex(WeightCatalog catalog) : catalog_(std::move(catalog)) {
  const auto list = [&](const std::string& name) {
    const auto [entry, added] = by_common_name_.emplace(common_tensor_name(name), name);
    if (!added) entry->second.reset();
  };
  for (const auto& [name, tensor] : catalog_.tensors) {
    list(name);
    if (tensor.fp8) ++scale_group_sizes_[tensor.scale_group];
  }
  for (const auto& [name, view] : catalog_.views) {
    list(name);
    if (view.parts.size() == 1) tied_.insert(view.parts.begin()->first);
  }
  for (const auto& [module, reason] : catalog_.fixed) fixed_[common_tensor_name(module)] = reason;
}

std::vector<std::string> WeightIndex::trained() const {
  std::vector<std::string> names;
  for (const auto& [name, tensor] : catalog_.tensors) {
    if (tensor.trained && !name.starts_with(kDraftPrefix)) names.push_back(name);
  }
  return names;
}

TensorIndex WeightIndex::take_incomplete(TensorIndex& tensors) const {
  std::map<std::string, std::vector<std::string>> members;  // by scale group, like the next
  std::map<std::string, int> complete;
  for (const auto& [name, tensor] : tensors) {
    const bool is_scale = is_weight_scale(name);
    const WeightRecipe::Tensor& weight =
        catalog_.tensors.at(is_scale ? name.substr(0, name.rfind(kUpdatedScaleSuffix)) : name);
    if (!weight.fp8) continue;
    members[weight.scale_group].push_back(name);
    if (!is_scale && (tensor.type != "F8_E4M3" || tensors.contains(name + kUpdatedScaleSuffix))) {
      ++complete[weight.scale_group];
    }
  }
  TensorIndex incomplete;
  for (const auto& [group, names] : members) {
    if (complete[group] == scale_group_sizes_.at(group)) continue;
    for (const std::string& name : names) incomplete.insert(tensors.extract(name));
  }
  return incomplete;
}

std::optional<std::string> WeightIndex::find(const std::string& name) const {
  if (catalog_.tensors.contains(name) || catalog_.views.contains(name)) return name;
  const auto found = by_common_name_.find(common_tensor_name(name));
  return found != by_common_name_.end() ? found->second : std::nullopt;
}

// Of an FP8 weight, under any quantiser's name.
std::optional<std::string> WeightIndex::find_scales(const std::string& name) const {
  for (const std::string_view suffix : {"_scale_inv", "_weight_scale", "_scale"}) {
    if (!name.ends_with(suffix)) continue;
    const std::string weight = find(name.substr(0, name.size() - suffix.size())).value_or("");
    const auto found = catalog_.tensors.find(weight);
    if (found != catalog_.tensors.end() && found->second.fp8) return weight + kUpdatedScaleSuffix;
  }
  return std::nullopt;
}

// A module's tensors are named as in "up_proj.qweight" or "down_proj_blocks".
void WeightIndex::refuse_if_fixed(const std::string& name, const std::string& given) const {
  const std::string common = common_tensor_name(name);
  for (const std::size_t end : {common.size(), common.rfind('.'), common.rfind('_')}) {
    const auto found = fixed_.find(common.substr(0, end));
    if (found == fixed_.end()) continue;
    fail("{} cannot be updated: {} {}; leave it out, or start a new engine", given, found->first,
         found->second);
  }
}

void WeightIndex::add_named(const std::string& name, const WeightTensor& given,
                            Bucket& bucket) const {
  const auto [entry, added] = bucket.tensors.emplace(name, given);
  if (added) return;
  require(entry->second.name != given.name, "{} is given twice", given.name);
  bucket.twins.emplace_back(entry->second, given);
}

void WeightIndex::add(const WeightTensor& given, Bucket& bucket) const {
  if (const std::optional<std::string> scales = find_scales(given.name)) {
    add_named(*scales, given, bucket);
    return require_fit(given, std::nullopt, /*fp8=*/false);
  }
  const std::optional<std::string> name = find(given.name);
  if (const auto view = catalog_.views.find(name.value_or("")); view != catalog_.views.end()) {
    for (const auto& [part, first] : view->second.parts) {
      refuse_if_fixed(part, given.name);
      add_named(part, given, bucket);
    }
    require_fit(given, view->second.shape, /*fp8=*/false);
    for (const auto& [part, first] : view->second.parts) {
      WeightTensor& piece = bucket.tensors.at(part);
      if (piece.name != given.name) continue;
      piece.shape = catalog_.tensors.at(part).shape.value();
      piece.data =
          static_cast<const std::byte*>(given.data) + first * stored_element_bytes(given.dtype);
    }
    return;
  }
  if (name && catalog_.tensors.at(*name).read) {
    const WeightRecipe::Tensor& tensor = catalog_.tensors.at(*name);
    add_named(*name, given, bucket);
    return require_fit(given, tensor.shape, tensor.fp8);
  }
  refuse_if_fixed(name.value_or(given.name), given.name);
  require(name || is_of_tower(given.name) || given.name.ends_with(".inv_freq"),
          "the model has no tensor {:.200}; use the names in its checkpoint", given.name);
}

Bucket WeightIndex::sort(const std::vector<WeightTensor>& given) const {
  Bucket bucket;
  for (const WeightTensor& tensor : given) {
    try {
      add(tensor, bucket);
    } catch (const InvalidArgument& error) {
      if (!bucket.refusal) bucket.refusal = error.what();
    }
  }
  return bucket;
}

}  // namespace tokenmill

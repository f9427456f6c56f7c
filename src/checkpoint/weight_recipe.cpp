// How `WeightLoader` writes its recipe. Only the second build counts.

#include "checkpoint/weight_recipe.h"

#include "checkpoint/weight_loader.h"

namespace tokenmill {

void WeightLoader::note_tensor(const std::string& name, std::optional<Shape> shape) {
  if (dry_run_) return;
  WeightRecipe::Tensor& tensor = recipe_.tensors[name];
  const bool is_parameter =
      shape && (shape->size() > 1 || name.ends_with(".weight") || name.ends_with(".bias"));
  tensor.trained |= is_parameter && !drafts_;
  tensor.read = true;
  tensor.shape = std::move(shape);
}

void WeightLoader::note_fp8(const std::string& name, const std::string& scale_group) {
  if (dry_run_) return;
  recipe_.tensors[name].fp8 = true;
  recipe_.tensors[name].scale_group = scale_group;
}

void WeightLoader::note_fixed(const std::string& module, const char* reason) {
  if (!dry_run_) recipe_.fixed[module] = reason;
}

void WeightLoader::note_view(const std::string& name, WeightRecipe::View view) {
  if (!dry_run_) recipe_.views[name] = std::move(view);
}

void WeightLoader::note_tie(const std::string& name, const std::string& other) {
  if (dry_run_) return;
  const bool first = recipe_.tensors.contains(name);
  const std::string& filled = first ? name : other;
  note_view(first ? other : name, {recipe_.tensors.at(filled).shape.value(), {{filled, 0}}});
}

void WeightLoader::note_rule(WeightRecipe::Rule rule) {
  if (places()) recipe_.rules.push_back(std::move(rule));
}

// Only large tensors keep their file open.
void WeightLoader::note_derivation(WeightRecipe::Derivation derivation) {
  if (!places()) return;
  constexpr std::int64_t kMostCopiedBytes = 1 << 16;
  for (const std::string& module : derivation.modules) {
    for (const auto& [name, tensor] : starting_with(tensors_, module)) {
      recipe_.derived_from[name] = tensor.bytes <= kMostCopiedBytes ? tensor.copied() : tensor;
    }
  }
  if (!options_.dummy) derivation.needs.clear();  // it has been computed, so they are there
  recipe_.derivations.push_back(std::move(derivation));
}

WeightRecipe WeightLoader::take_recipe() {
  for (const auto& [name, tensor] : tensors_) {
    if (!recipe_.views.contains(name)) recipe_.tensors.try_emplace(name);
  }
  for (const auto& [module, reason] : recipe_.fixed) {  // a dummy one may have been filled
    recipe_.tensors.erase(module);
    recipe_.tensors.erase(module + ".weight");
  }
  recipe_.scheme = scheme_;
  return std::move(recipe_);
}

}  // namespace tokenmill

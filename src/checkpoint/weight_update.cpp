#include "checkpoint/weight_update.h"

#include <algorithm>

namespace tokenmill {
namespace {

bool reads_any(const WeightRecipe::Rule& rule, const TensorIndex& tensors) {
  return std::ranges::any_of(rule.modules, [&](const std::string& module) {
    return !starting_with(tensors, module).empty();
  });
}

}  // namespace

WeightUpdate::WeightUpdate(WeightRecipe& recipe, TensorIndex tensors, Device& device)
    : recipe_(recipe),
      given_(recipe.scheme, std::move(tensors), device),
      requantised_(recipe, given_, device),
      derived_(recipe.scheme, {}, device) {
  for (const WeightRecipe::Rule& rule : recipe.rules) {
    if (reads_any(rule, given_.tensors())) rule.run(given_);
  }
  for (const auto& [name, tensor] : given_.tensors()) {
    const auto found = recipe.transfers.find(name);
    if (found == recipe.transfers.end()) continue;
    for (Transfer transfer : found->second) {
      transfer.tensor = &tensor;
      requantised_.redirect(transfer);
      given_.add(transfer);
    }
  }
  derive_again();
}

void WeightUpdate::derive_again() {
  for (const WeightRecipe::Derivation& derivation : recipe_.derivations) {
    if (!reads_any(derivation, given_.tensors())) continue;
    for (const std::string& module : derivation.modules) {
      for (const auto& [name, tensor] : starting_with(given_.tensors(), module)) {
        if (!derived_from_.contains(name)) derived_from_.emplace(name, tensor.copied());
      }
      for (const TensorIndex* from : {&recipe_.derived_from, &derived_from_}) {  // the newer last
        for (const auto& [name, tensor] : starting_with(*from, module)) derived_.put(tensor);
      }
    }
    const auto is_known = [&](const std::string& name) {
      return derived_.tensors().contains(name);
    };
    if (std::ranges::all_of(derivation.needs, is_known)) derivation.run(derived_);
  }
}

void WeightUpdate::write(Stream& stream) {
  given_.finish(stream);
  derived_.finish(stream);
  for (auto& [name, tensor] : derived_from_) recipe_.derived_from[name] = std::move(tensor);
}

}  // namespace tokenmill

#pragma once

#include <set>

#include "checkpoint/weight_recipe.h"
#include "tokenmill/weights.h"

namespace tokenmill {

// Before the name of each tensor of a drafter that has a checkpoint of its own.
constexpr std::string_view kDraftPrefix = "draft.";

// The tensors that an update may give: what the recipes of all ranks say about names and shapes.
struct WeightCatalog {
  static WeightCatalog of(const WeightRecipe& recipe);
  void add(const WeightCatalog& other, std::string_view prefix = "");

  std::map<std::string, WeightRecipe::Tensor> tensors{};
  std::map<std::string, WeightRecipe::View> views{};
  std::map<std::string, std::string> fixed{};
};

// A trainer's tensors, checked and cut into those that recipes name.
struct Bucket {
  std::map<std::string, WeightTensor> tensors{};  // each keeps the trainer's name
  // One tensor under two names, as a tied head is. Their values are yet to be compared.
  std::vector<std::pair<WeightTensor, WeightTensor>> twins{};
  std::optional<std::string> refusal{};  // for its first fault; `tensors` then has only names
};

// Finds a catalog's tensors under the names that checkpoints and transformers give them.
class WeightIndex {
 public:
  explicit WeightIndex(WeightCatalog catalog);

  // Reads no values.
  Bucket sort(const std::vector<WeightTensor>& given) const;
  bool is_weight_scale(const std::string& name) const { return find_scales(name).has_value(); }
  // Whether the tensor has a second name, as the embedding of a tied head has.
  bool is_tied(const std::string& name) const { return tied_.contains(name); }
  // Takes out the FP8 weights and scales that cannot be written without others yet to come.
  TensorIndex take_incomplete(TensorIndex& tensors) const;
  // The model's own that a trainer sends.
  std::vector<std::string> trained() const;

 private:
  std::optional<std::string> find(const std::string& name) const;
  std::optional<std::string> find_scales(const std::string& name) const;
  void refuse_if_fixed(const std::string& name, const std::string& given) const;
  void add(const WeightTensor& given, Bucket& bucket) const;
  void add_named(const std::string& name, const WeightTensor& given, Bucket& bucket) const;

  WeightCatalog catalog_;
  std::map<std::string, std::optional<std::string>> by_common_name_;  // unset if two share it
  std::map<std::string, int> scale_group_sizes_;
  std::set<std::string> tied_;
  std::map<std::string, std::string> fixed_;  // by common name
};

}  // namespace tokenmill

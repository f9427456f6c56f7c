#pragma once

#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/formats/scheme.h"
#include "checkpoint/transfer.h"

namespace tokenmill {

class WeightLoader;

// How a checkpoint's tensors became this rank's weights. `WeightLoader` notes it as a model is
// built, and `WeightUpdate` follows it to refill the same memory from other tensors.
struct WeightRecipe {
  struct Tensor {
    std::optional<Shape> shape{};  // any will do for a scale
    bool read = false;             // otherwise an update passes over it
    bool fp8 = false;              // it is stored so, with scales
    // Trainers send it. They leave out a drafter's tensors, and vectors that may be torch buffers.
    bool trained = false;
    std::string scale_group{};  // the same for FP8 tensors that have one scale between them
  };

  // What is computed from tensors on the host. It is done again, over a loader of the new tensors,
  // when an update has one whose name starts with one of `modules`.
  struct Rule {
    std::vector<std::string> modules{};
    std::function<void(WeightLoader&)> run{};
  };
  // A rule whose loader also has the modules' earlier tensors, and which waits for all of `needs`.
  struct Derivation : Rule {
    std::vector<std::string> needs{};
  };

  // A tensor that transformers has in place of stored ones, such as that of all a layer's experts.
  struct View {
    Shape shape{};
    std::map<std::string, std::int64_t> parts{};  // each with its first element
  };

  std::span<std::byte> memory{};
  QuantizationScheme scheme{};
  std::map<std::string, Tensor> tensors{};
  std::map<std::string, std::vector<Transfer>> transfers{};  // by tensor, and without it
  std::map<std::string, View> views{};
  std::vector<Rule> rules{};
  std::vector<Derivation> derivations{};
  TensorIndex derived_from{};
  // Modules and tensors that cannot be refilled, and why, as in "has 4-bit weights".
  std::map<std::string, std::string> fixed{};
};

}  // namespace tokenmill

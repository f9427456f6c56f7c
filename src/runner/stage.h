#pragma once

#include <span>

#include "models/model.h"

namespace tokenmill {

struct StageOutput {
  Residual x;
  // The stream at each of `DrafterTraits::aux_layers`, side by side in kept memory; whole on the
  // last stage.
  Matrix features{};
};

// Runs this stage's layers, on the embeddings or on what the stage before it sends. Unless it is
// the last, it sends the stream on, with the features so far. `wanted` is as in `Block`.
StageOutput run_stage(const Model& model, Step& step, Communicator& stages,
                      std::span<const int> aux_layers, const RowChoice& wanted);

}  // namespace tokenmill

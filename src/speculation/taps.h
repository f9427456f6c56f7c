#pragma once

#include <span>

#include "models/model.h"

namespace tokenmill {

// Runs all the model's layers. Returns the stream at each of `DrafterTraits::taps`, side by side in
// kept memory.
Matrix run_tapped_layers(const Model& model, Step& step, Residual& x, std::span<const int> taps);

}  // namespace tokenmill

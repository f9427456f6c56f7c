#include "speculation/taps.h"

#include <algorithm>

#include "kernels/draft.h"

namespace tokenmill {

Matrix run_tapped_layers(const Model& model, Step& step, Residual& x, std::span<const int> taps) {
  const int layers = model.info().layers;
  const std::int64_t hidden = x.sum.cols;
  const Matrix features = step.keep(x.sum.rows, std::ssize(taps) * hidden, x.sum.dtype);
  if (std::ranges::max(taps) == layers) x.wanted = {};  // the last layer may drop no row
  for (int layer = 0; layer <= layers; ++layer) {
    for (int tap = 0; tap < std::ssize(taps); ++tap) {
      if (taps[tap] != layer) continue;
      step.run(CopyResidual{x.sum, x.pending, features.col_range(tap * hidden, hidden)});
    }
    if (layer < layers) model.run_layers(step, x, layer, layer + 1);
  }
  return features;
}

}  // namespace tokenmill

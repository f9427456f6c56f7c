#include "runner/stage.h"

#include <algorithm>

namespace tokenmill {
namespace {

// Rows that cross from one stage to the next, at any boundary past `from_layer`.
// They have no gaps, as a hidden size that is a multiple of 8 gives.
struct Carry {
  Matrix rows;
  int from_layer;
};

}  // namespace

StageOutput run_stage(const Model& model, Step& step, Communicator& stages,
                      std::span<const int> aux_layers, const RowChoice& wanted) {
  const ModelInfo& about = model.info();
  const Placement place{stages.rank(), stages.size()};
  const int first = place.first_layer(about.layers);
  const int end = place.end_layer(about.layers);
  const auto keep = [&](std::int64_t parts) {
    return step.keep(step.batch().rows, parts * about.hidden, about.dtype);
  };
  const Matrix features = aux_layers.empty() ? Matrix{} : keep(std::ssize(aux_layers));
  std::vector<Carry> carries{{place.is_first() ? Matrix{} : keep(1), 0}};  // the residual
  if (features.present()) carries.push_back({features, std::ranges::min(aux_layers)});

  for (const Carry& carry : carries) {
    if (carry.from_layer >= first) continue;
    step.communicate("receive", carry.rows.bytes(), [&](Stream& stream) {
      stages.receive(carry.rows.data, carry.rows.bytes(), stages.rank() - 1, stream);
    });
  }
  Residual x = place.is_first() ? model.embed(step) : Residual(carries.front().rows);
  const auto capture = [&](int layer) {
    for (std::int64_t i = 0; i < std::ssize(aux_layers); ++i) {
      if (aux_layers[i] == layer)
        x.copy_to(step, features.col_range(i * about.hidden, about.hidden));
    }
  };
  // The last layer may drop no row that a drafter reads.
  const bool drops = std::ranges::count(aux_layers, about.layers) == 0;
  for (int layer = first; layer < end; ++layer) {
    capture(layer);
    model.run_layer(step, x, layer, drops && layer + 1 == about.layers ? wanted : RowChoice{});
  }
  if (place.is_last()) {
    capture(end);
    return {x, features};
  }

  // Rounded as the next norm would round it, so where a model is cut changes no bit.
  carries.front().rows = step.scratch(step.batch().rows, about.hidden, about.dtype);
  x.copy_to(step, carries.front().rows);
  for (const Carry& carry : carries) {
    if (carry.from_layer >= end) continue;
    step.communicate("send", carry.rows.bytes(), [&](Stream& stream) {
      stages.send(carry.rows.data, carry.rows.bytes(), stages.rank() + 1, stream);
    });
  }
  return {x, features};
}

}  // namespace tokenmill

#include "runner/stage.h"

#include <algorithm>

#include "kernels/pointwise/pointwise.h"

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
  const Placement place{
      .stage = stages.rank(), .stages = stages.size(), .joined_layers = about.joined_layers};
  const int first = place.first_layer(about.layers);
  const int end = place.end_layer(about.layers);
  const auto keep = [&](std::int64_t parts) {
    return step.keep(step.batch().rows, parts * about.hidden, about.dtype);
  };
  const Matrix features = aux_layers.empty() ? Matrix{} : keep(std::ssize(aux_layers));
  std::vector<Carry> carries{{place.is_first() ? Matrix{} : keep(1), 0}};  // the residual
  const std::int64_t input_width = std::int64_t{about.layers} * about.layer_input_width;
  if (input_width > 0) {
    carries.push_back(
        {place.is_first() ? Matrix{} : step.keep(step.batch().rows, input_width, about.dtype), 0});
  }
  if (features.present()) carries.push_back({features, std::ranges::min(aux_layers)});

  for (const Carry& carry : carries) {
    if (carry.from_layer >= first) continue;
    step.communicate("receive", carry.rows.bytes(), [&](Stream& stream) {
      stages.receive(carry.rows.data, carry.rows.bytes(), stages.rank() - 1, stream);
    });
  }
  Residual x = place.is_first() ? model.embed(step) : Residual(carries.front().rows);
  if (input_width > 0 && place.is_first()) carries[1].rows = x.layer_inputs;
  if (input_width > 0) x.layer_inputs = carries[1].rows;
  const auto capture = [&](int layer) {
    for (std::int64_t i = 0; i < std::ssize(aux_layers); ++i) {
      if (aux_layers[i] != layer) continue;
      const Matrix own = features.col_range(i * about.hidden, about.hidden);
      x.copy_to(step, own);
      if (about.residual_scale == 1) continue;
      step.run(Pointwise{.in = own, .factor = about.residual_scale, .out = own});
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

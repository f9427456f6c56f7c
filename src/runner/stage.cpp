#include "runner/stage.h"

#include <algorithm>
#include <limits>

#include "kernels/pointwise/pointwise.h"
#include "kernels/step/segments.h"

namespace tokenmill {
namespace {

// Rows that cross from one stage to the next, at any boundary between these layers.
// They have no gaps, as a hidden size that is a multiple of 8 gives.
struct Carry {
  Matrix rows;
  int from_layer;
  int to_layer = std::numeric_limits<int>::max();

  bool enters(int layer) const { return from_layer < layer && layer <= to_layer; }
};

// DeepStack: what is added after each of the first layers, side by side, with zeros on the rows of
// text. Only the first stage gets its values here. Absent if there is nothing to add.
Matrix keep_deepstack(Step& step, const ModelInfo& about) {
  const Matrix& table = step.segment_table();
  const std::int64_t width = table.cols - about.segments.embedding_width;
  if (width <= 0) return {};
  const Matrix rows = step.keep(step.batch().rows, width, about.dtype);
  if (table.present()) {
    step.run(CopySegmentRows{step.batch().segment_rows, table.col_range(table.cols - width, width),
                             rows, /*clears=*/true});
  }
  return rows;
}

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
  const Matrix deepstack = keep_deepstack(step, about);
  const auto deep_layers = static_cast<int>(deepstack.cols / about.hidden);
  if (deepstack.present()) carries.push_back({deepstack, 0, deep_layers - 1});

  for (const Carry& carry : carries) {
    if (!carry.enters(first)) continue;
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
  // The last layer may drop no row that a drafter reads, or that DeepStack adds to.
  const bool drops =
      std::ranges::count(aux_layers, about.layers) == 0 && deep_layers < about.layers;
  for (int layer = first; layer < end; ++layer) {
    capture(layer);
    model.run_layer(step, x, layer, drops && layer + 1 == about.layers ? wanted : RowChoice{});
    if (layer >= deep_layers) continue;
    const Matrix& sum = x.settled(step);
    step.run(
        Pointwise{.formula = Formula::kAdd,
                  .in = sum,
                  .other = deepstack.col_range(std::int64_t{layer} * about.hidden, about.hidden),
                  .out = sum});
  }
  if (place.is_last()) {
    capture(end);
    return {x, features};
  }

  // Rounded as the next norm would round it, so where a model is cut changes no bit.
  carries.front().rows = step.scratch(step.batch().rows, about.hidden, about.dtype);
  x.copy_to(step, carries.front().rows);
  for (const Carry& carry : carries) {
    if (!carry.enters(end)) continue;
    step.communicate("send", carry.rows.bytes(), [&](Stream& stream) {
      stages.send(carry.rows.data, carry.rows.bytes(), stages.rank() + 1, stream);
    });
  }
  return {x, features};
}

}  // namespace tokenmill

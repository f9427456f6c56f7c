#include "runner/stage.h"

#include <algorithm>

#include "kernels/draft/draft.h"

namespace tokenmill {
namespace {

// These take matrices without gaps, as a hidden size that is a multiple of 8 gives.
void receive_rows(Step& step, Communicator& stages, const Matrix& rows) {
  step.communicate("receive", rows.bytes(), [&](Stream& stream) {
    stages.receive(rows.data, rows.bytes(), stages.rank() - 1, stream);
  });
}

void send_rows(Step& step, Communicator& stages, const Matrix& rows) {
  step.communicate("send", rows.bytes(), [&](Stream& stream) {
    stages.send(rows.data, rows.bytes(), stages.rank() + 1, stream);
  });
}

}  // namespace

StageOutput run_stage(const Model& model, Step& step, Communicator& stages,
                      std::span<const int> aux_layers, const RowChoice& wanted) {
  const ModelInfo& about = model.info();
  const Placement place{stages.rank(), stages.size()};
  const int first = place.first_layer(about.layers);
  const int end = place.end_layer(about.layers);
  const int rows = step.batch().rows;
  const auto reads_before = [&](int layer) {
    return !aux_layers.empty() && std::ranges::min(aux_layers) < layer;
  };

  Residual x =
      place.is_first() ? model.embed(step) : Residual{step.keep(rows, about.hidden, about.dtype)};
  Matrix features;
  if (!aux_layers.empty())
    features = step.keep(rows, std::ssize(aux_layers) * about.hidden, about.dtype);
  if (!place.is_first()) receive_rows(step, stages, x.sum);
  if (reads_before(first)) receive_rows(step, stages, features);

  const auto tap_at = [&](int layer) {
    for (std::int64_t aux = 0; aux < std::ssize(aux_layers); ++aux) {
      if (aux_layers[aux] != layer) continue;
      step.run(
          CopyResidual{x.sum, x.pending, features.col_range(aux * about.hidden, about.hidden)});
    }
  };
  // The last layer may drop no row that a drafter reads.
  if (std::ranges::count(aux_layers, about.layers) == 0) x.wanted = wanted;
  for (int layer = first; layer < end; ++layer) {
    tap_at(layer);
    model.run_layers(step, x, layer, layer + 1);
  }
  if (place.is_last()) {
    tap_at(end);
    return {x, features};
  }

  // Rounded as the next norm would round it, so where a model is cut changes no bit.
  const Matrix whole = step.scratch(rows, about.hidden, about.dtype);
  step.run(CopyResidual{x.sum, x.pending, whole});
  send_rows(step, stages, whole);
  if (reads_before(end)) send_rows(step, stages, features);
  return {x, features};
}

}  // namespace tokenmill

#include "layers/recurrent/recurrence.h"

namespace tokenmill {

Recurrence::Recurrence(const Scope& scope)
    : position_(scope.shared("recurrence", [&] {
        return scope.context().state.declare_fixed(sizeof(std::int32_t));
      })) {}

RecurrentPlan Recurrence::plan(Step& step) const {
  const Batch& batch = step.batch();
  void* memory = step.once(std::string_view("recurrence"), [&] {
    void* kept = step.keep_bytes(RecurrentPlan::bytes(batch));
    step.run(PlanRecurrence{batch, position_, RecurrentPlan::at(kept, batch)});
    return kept;
  });
  return RecurrentPlan::at(memory, batch);
}

Matrix load_slices(const Scope& tensor, const std::vector<Slice>& slices, DType dtype,
                   const DummyValues& dummy) {
  WeightLoader& weights = tensor.context().weights;
  std::int64_t count = 0;
  for (const Slice& slice : slices) count += slice.count;
  const Matrix values = weights.allocate(1, count, dtype);
  std::int64_t first = 0;
  for (const Slice& slice : slices) {
    weights.fill_vector(tensor.path(), slice, values.col_range(first, slice.count), dummy);
    first += slice.count;
  }
  return values;
}

Convolve load_convolution(const Scope& scope, const std::vector<Slice>& channels, int taps,
                          bool bias) {
  BuildContext& context = scope.context();
  std::int64_t count = 0;
  for (const Slice& rows : channels) count += rows.count;
  const Matrix weights = context.weights.allocate(count, taps, DType::kF32);
  std::int64_t first = 0;
  for (const Slice& rows : channels) {
    context.weights.fill(
        (scope / "weight").path(), {rows.total, 1, taps},
        {.rows = rows, .cols = Slice::whole(taps), .out = {weights.row_range(first, rows.count)}},
        {.deviation = 0.5F});
    first += rows.count;
  }
  Convolve op{.taps = taps, .weights = weights.at<float>(0)};
  if (bias) {
    op.bias = load_slices(scope / "bias", channels, DType::kF32, {.deviation = 0.1F}).at<float>(0);
  }
  op.window =
      context.state.declare_fixed(op.window_bytes(count, context.dtype, context.max_drafts)).offset;
  return op;
}

}  // namespace tokenmill

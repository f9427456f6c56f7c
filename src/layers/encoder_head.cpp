#include "layers/encoder_head.h"

#include <cmath>

#include "kernels/pointwise/pointwise.h"
#include "kernels/step/log_rows.h"

namespace tokenmill {
namespace {

const float* load_wide_vector(WeightLoader& weights, const std::string& tensor, std::int64_t count,
                              const DummyValues& dummy) {
  const Matrix values = weights.allocate(1, count, DType::kF32);
  weights.fill_vector(tensor, Slice::whole(count), values, dummy);
  return values.at<float>(0);
}

Dense load_dense(const Scope& top, const Scope& embedding, const DenseSpec& spec,
                 std::int64_t inputs) {
  WeightLoader& weights = top.context().weights;
  Dense op{.scale = spec.scale, .activation = spec.activation};
  if (spec.name.empty()) {
    op.weight = {weights.upload(spec.constants), DType::kF32, spec.outputs, inputs};
    return op;
  }
  if (!spec.folder.empty()) weights.add_folder(spec.folder);
  if (const std::optional<NormSpec>& norm = spec.norm) {
    const std::string module = (top / norm->name).path();
    op.epsilon = norm->epsilon;
    op.norm_weight = load_wide_vector(weights, module + ".weight", inputs, Norm::kDummyWeight);
    if (norm->bias) op.norm_bias = load_wide_vector(weights, module + ".bias", inputs, {0, 0.1F});
  }

  std::vector<Slice> runs;
  for (const std::int32_t output : spec.kept) runs.push_back({output, 1, spec.outputs});
  if (runs.empty()) runs.push_back(Slice::whole(spec.outputs));
  const std::int64_t each = runs.front().count;
  op.weight = weights.allocate(std::ssize(runs) * each, inputs, DType::kF32);
  const Matrix bias = spec.bias ? weights.allocate(1, op.weight.rows, DType::kF32) : Matrix{};
  const std::string module = (top / spec.name).path();
  const bool tied = spec.tied && !weights.stores(module + ".weight");
  for (std::int64_t i = 0; i < std::ssize(runs); ++i) {
    weights.fill((tied ? embedding.path() : module) + ".weight",
                 {.rows = runs[i],
                  .cols = Slice::whole(inputs),
                  .out = {op.weight.row_range(i * each, each)}},
                 {.deviation = 1 / std::sqrt(static_cast<float>(inputs))});
    if (!spec.bias) continue;
    weights.fill_vector(module + ".bias", runs[i], bias.col_range(i * each, each), {0, 0.1F});
  }
  if (tied) weights.note_tie(embedding.path() + ".weight", module + ".weight");
  op.bias = static_cast<const float*>(bias.data);
  return op;
}

}  // namespace

EncoderHead::EncoderHead(const Scope& top, const Scope& embedding, const EncoderSpec& spec,
                         int width) {
  const EncoderInfo& info = spec.info;
  if (!info.is_per_token() && !reads_first_row(info) &&
      info.pooling != std::vector{Pooling::kLastToken}) {
    modes_ = info.pooling;
  }
  if (reads_all_rows() && !info.bidirectional) {
    const auto bytes = static_cast<int>(width * size_of(top.context().dtype));
    log_ = {top.context().state.declare_paged(bytes), bytes};
  }
  std::int64_t inputs = width * std::ssize(info.pooling);
  for (const DenseSpec& layer : spec.layers) {
    inputs = layers_.emplace_back(load_dense(top, embedding, layer, inputs)).weight.rows;
  }
}

void EncoderHead::operator()(Step& step, const Vocabulary& vocabulary, const Residual& x,
                             const std::int32_t* rows, const Matrix& out) const {
  if (out.rows == 0 && !log_.present()) return;
  const Step::Frame frame(step);
  const Batch& batch = step.batch();
  const Matrix states = reads_all_rows() ? vocabulary.final_states(step, x, nullptr, batch.rows)
                                         : vocabulary.final_states(step, x, rows, out.rows);
  if (log_.present()) step.run(LogRows{batch, states.at<std::byte>(0), log_.stride, log_});
  if (out.rows == 0) return;

  Matrix values =
      layers_.empty() ? out : step.scratch(out.rows, layers_.front().weight.cols, DType::kF32);
  if (!reads_all_rows()) step.run(Convert{.in = {states}, .out = {values}});
  for (std::int64_t i = 0; i < std::ssize(modes_); ++i) {
    step.run(Pool{.batch = batch,
                  .mode = modes_[i],
                  .rows = step.encoder_inputs().outputs,
                  .first_pooled = step.encoder_inputs().first_pooled,
                  .states = states,
                  .log = log_,
                  .out = values.col_range(i * states.cols, states.cols)});
  }
  for (const Dense& layer : layers_) {
    Dense op = layer;
    op.x = values;
    op.out = &layer == &layers_.back() ? out : step.scratch(out.rows, op.weight.rows, DType::kF32);
    step.run(op);
    values = op.out;
  }
}

}  // namespace tokenmill

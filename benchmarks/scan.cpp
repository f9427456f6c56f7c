// Times the ops of a recurrent layer, with BF16 activations and FP32 state: one graph over several
// layers, so that a large batch does not find its state in L2.
//
//   bench_scan [word...]    runs the models whose names hold any of the words

#include "kernels/recurrent/scan.h"

#include "kernels/recurrent/convolve.h"
#include "kernels/recurrent/gated_norm.h"
#include "rig.h"

namespace tokenmill {
namespace {

// Each sequence is at the start of its second span.
struct TimedRecurrence {
  TimedRecurrence(Rig& rig, const ScanShape& shape, int sequences, int tokens) {
    StateLayout layout(64);
    PlanRecurrence plan{.position = layout.declare_fixed(sizeof(std::int32_t))};
    for (int layer = 0; layer < kTimedLayers; ++layer) {
      windows[layer] =
          layout.declare_fixed(Convolve{}.window_bytes(shape.channels(), DType::kBF16, 0)).offset;
      checkpoints[layer] = layout.declare_fixed(shape.state_values() * size_of(DType::kF32)).offset;
    }
    const std::int64_t page_bytes = layout.kinds().back().page_bytes;
    const int rows = sequences * tokens;
    std::vector<BatchSpan> spans;
    std::vector<std::int32_t> row_spans;
    std::vector<std::uint32_t> tables;
    for (int index = 0; index < sequences; ++index) {
      spans.push_back({.first_row = index * tokens, .tokens = tokens, .certain = tokens});
      spans.back().table[plan.position.kind] = index;
      tables.push_back(index * page_bytes / kStateAlignment);
      row_spans.insert(row_spans.end(), tokens, index);
    }
    Batch batch{.rows = rows,
                .span_count = sequences,
                .max_span_tokens = tokens,
                .row_spans = rig.upload(row_spans),
                .page_tables = rig.upload(tables),
                .pool = static_cast<std::byte*>(rig.bytes(sequences * page_bytes))};
    rig.stream().fill(batch.pool, 0, sequences * page_bytes);
    plan.plan = RecurrentPlan::at(rig.bytes(RecurrentPlan::bytes(batch)), batch);
    for (int pass = 0; pass < 2; ++pass) {
      for (BatchSpan& span : spans) span.start = pass * tokens;
      batch.spans = rig.upload(spans);
      plan.batch = batch;
      run(plan, rig.stream());
    }

    const auto wide = [&](std::int64_t cols) { return rig.random(rows, cols, DType::kBF16); };
    const auto floats = [&](int count) {
      return rig.random(1, count, DType::kF32, 0.5F).at<float>(0);
    };
    convolve = {.batch = batch,
                .plan = plan.plan,
                .in = wide(shape.channels()),
                .weights = floats(shape.channels() * kConvolutionTaps),
                .bias = floats(shape.channels()),
                .out = wide(shape.channels())};
    gates = {.shape = shape,
             .channels = convolve.out,
             .steps = wide(shape.heads),
             .strengths = wide(shape.heads),
             .step_bias = floats(shape.heads),
             .log_rates = floats(shape.heads),
             .out = static_cast<Gates*>(rig.bytes(rows * shape.heads * sizeof(Gates)))};
    scan = {.batch = batch,
            .plan = plan.plan,
            .shape = shape,
            .channels = convolve.out,
            .gates = gates.out,
            .skip = shape.delta ? nullptr : floats(shape.heads),
            .out = wide(shape.value_width())};
    norm = {.in = scan.out,
            .gate = wide(shape.value_width()),
            .weight = rig.random(1, shape.value_width(), DType::kBF16),
            .group = shape.delta ? shape.value_dim : shape.value_width() / shape.groups,
            .gate_first = !shape.delta,
            .epsilon = 1e-5F,
            .out = scan.out};
  }

  std::int64_t windows[kTimedLayers];
  std::int64_t checkpoints[kTimedLayers];
  Convolve convolve;
  MakeGates gates;
  Scan scan;
  GatedNorm norm;
};

void time_recurrence(Device& device, const char* name, const ScanShape& shape, int sequences,
                     int tokens) {
  Rig rig(device);
  TimedRecurrence ops(rig, shape, sequences, tokens);
  const double convolve = rig.seconds([&](int layer) {
    ops.convolve.window = ops.windows[layer];
    run(ops.convolve, rig.stream());
  });
  const double gates = rig.seconds([&](int /*layer*/) { run(ops.gates, rig.stream()); });
  const double scan = rig.seconds([&](int layer) {
    ops.scan.state.checkpoint = ops.checkpoints[layer];
    run(ops.scan, rig.stream());
  });
  const double norm = rig.seconds([&](int /*layer*/) { run(ops.norm, rig.stream()); });
  const double state_bytes = 2.0 * sequences * shape.state_values() * size_of(DType::kF32);
  std::printf("%-20s %9d %6d %9.1f %9.1f %9.1f %9.1f %11.2f\n", name, sequences, tokens,
              1e6 * convolve, 1e6 * gates, 1e6 * scan, 1e6 * norm, state_bytes / scan / 1e12);
}

void time_models(const Words& words) {
  const std::unique_ptr<Device> device = open_cuda_device();
  std::printf("%s; microseconds per layer\n%-20s %9s %6s %9s %9s %9s %9s %11s\n",
              device->name().c_str(), "model", "sequences", "tokens", "convolve", "gates", "scan",
              "norm", "state TB/s");
  for (const auto& [name, shape] : {std::pair{"nemotron-nano-9b-v2", ScanShape{128, 8, 80, 128}},
                                    {"qwen3.5-27b", ScanShape{48, 16, 128, 128, true}}}) {
    for (const auto& [sequences, tokens] :
         {std::pair{1, 1}, {8, 1}, {255, 1}, {64, 4}, {1, 8192}, {16, 512}}) {
      if (is_chosen(name, words)) time_recurrence(*device, name, shape, sequences, tokens);
    }
  }
}

}  // namespace
}  // namespace tokenmill

int main(int count, char** arguments) {
  return tokenmill::run_benchmark(tokenmill::time_models, count, arguments);
}

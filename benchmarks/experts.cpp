// Times an MoE layer from router to combine, and MLA, as a step runs them: one
// graph over several layers, so that none finds its weights or its cache in L2. Rows are random,
// and a random router chooses their experts. Quantising them is left out, since the norm does it.
//
//   bench_experts [word...]    runs the cases whose names hold any of the words

#include "kernels/moe/experts.h"

#include <set>

#include "base/error.h"
#include "kernels/mla/prefill.h"
#include "kernels/moe/expert_mlp.h"
#include "kernels/pointwise/pointwise.h"
#include "rig.h"

namespace tokenmill {
namespace {

struct MoeShape {
  const char* name;
  int hidden;
  int width;
  int experts;
  int choices;
  int shared_width = 0;  // timed only where the routed experts' kernel runs it
};

struct NumberFormat {
  const char* name;
  Scaling inputs;
  Scaling weights;
};

// One layer's ops, in the order that `Moe` runs them.
struct TimedMoe {
  TimedMoe(Rig& rig, const MoeShape& shape, const NumberFormat& format, int rows) {
    Routes routes{rows, shape.choices, shape.experts, 0, shape.experts};
    routes.place_at(rig.bytes(routes.bytes()));
    const auto weight = [&](std::int64_t outputs, int inputs, Scaling scaling) {
      return rig.operand(outputs, inputs, scaling, 1 / std::sqrt(static_cast<float>(inputs)));
    };
    router = {.x = {rig.random(rows, shape.hidden, DType::kBF16)},
              .weight = weight(shape.experts, shape.hidden, Scaling::kNone),
              .out = {rig.random(rows, shape.experts, DType::kF32)}};
    route = {.batch = {.rows = rows, .cache_index = rig.upload(std::vector<std::int32_t>(rows))},
             .rule = {.experts = shape.experts, .choices = shape.choices, .normalise = true},
             .logits = router.out.values,
             .routes = routes};
    const auto input = [&](int count, int cols, Scaling scaling) {
      return rig.operand(count, cols, scaling, 1, /*headroom=*/8);
    };
    down = {.routes = routes,
            .x = input(routes.pairs(), shape.width, format.inputs),
            .weight = weight(shape.experts * shape.hidden, shape.width, format.weights),
            .out = input(routes.pairs(), shape.hidden, Scaling::kNone)};
    gate_up = {
        routes,
        format.inputs == Scaling::kNone ? router.x : input(rows, shape.hidden, format.inputs),
        /*gather=*/true,
        weight(2 * shape.experts * shape.width, shape.hidden, format.weights),
        down.x,
        Epilogue::kGlu};
    mlp = {gate_up, down};
    if (shape.shared_width > 0) {
      mlp.shared = {weight(2 * shape.shared_width, shape.hidden, format.weights),
                    weight(shape.hidden, shape.shared_width, format.weights),
                    input(rows, shape.shared_width, format.inputs),
                    rig.random(rows, shape.hidden, DType::kBF16)};
    }
    if (!can_fuse(mlp, rig.stream())) mlp.shared = {};
    if (!can_fuse(gate_up, rig.stream()))
      gate_up.out = input(routes.pairs(), shape.width, Scaling::kNone);
    combine = {.routes = routes,
               .values = down.out.values,
               .out = rig.random(rows, shape.hidden, DType::kBF16)};
  }

  void run_all(Stream& stream) const {
    run(router, stream);
    run(route, stream);
    run_experts(stream);
    run(combine, stream);
  }

  void run_experts(Stream& stream) const {
    if (can_fuse(mlp, stream)) return run(mlp, stream);
    run(gate_up, stream);
    if (gate_up.out.scaling != down.x.scaling) run(Convert{gate_up.out, down.x}, stream);
    run(down, stream);
  }

  std::size_t distinct_experts(Stream& stream) const {
    std::vector<std::int32_t> chosen(route.routes.pairs());
    stream.copy(chosen.data(), route.routes.chosen, std::ssize(chosen) * 4);
    stream.synchronize();
    return std::set(chosen.begin(), chosen.end()).size();
  }

  Gemm router;
  RouteTokens route;
  ExpertGemm gate_up;
  ExpertGemm down;
  ExpertMlp mlp;
  CombineExperts combine;
};

std::string time_moe(Rig& rig, const MoeShape& shape, const NumberFormat& format, int rows) {
  std::vector<TimedMoe> layers;
  layers.reserve(kTimedLayers);
  for (int i = 0; i < kTimedLayers; ++i) layers.emplace_back(rig, shape, format, rows);
  const double seconds = rig.seconds([&](int i) { layers[i].run_all(rig.stream()); });
  const auto microseconds = [&](auto op) {
    return 1e6 * rig.seconds([&](int i) { run(layers[i].*op, rig.stream()); });
  };
  double distinct = 0;
  for (const TimedMoe& layer : layers) {
    distinct += static_cast<double>(layer.distinct_experts(rig.stream())) / kTimedLayers;
  }
  const double values = 3.0 * shape.hidden * shape.width;  // of one expert
  return text(
      "{:8.1f} us {:5.0f} TFLOP/s {:5.2f} TB/s of weights, {:5.1f} experts; alone: router {:.1f}, "
      "route {:.1f}, experts {:.1f}, gate_up {:.1f}, down {:.1f}, combine {:.1f} us",
      1e6 * seconds, 2 * values * rows * shape.choices / seconds / 1e12,
      distinct * values * size_of(layers[0].down.weight.values.dtype) / seconds / 1e12, distinct,
      microseconds(&TimedMoe::router), microseconds(&TimedMoe::route),
      1e6 * rig.seconds([&](int i) { layers[i].run_experts(rig.stream()); }),
      microseconds(&TimedMoe::gate_up), microseconds(&TimedMoe::down),
      microseconds(&TimedMoe::combine));
}

// `sequences` spans of `tokens` tokens, which end at `length`.
struct MlaCase {
  int heads;
  int sequences;
  int tokens;
  int length;
  bool fp8 = false;
};

std::string time_mla(Rig& rig, const MlaCase& c) {
  const MlaShape shape{c.heads, kMaxLatentRank, kMaxLatentRopeDim};
  const std::int64_t part_bytes = std::int64_t{2} * shape.line() << PagedSpans::kPageShift;
  Batch batch =
      PagedSpans(rig, {{c.sequences, c.length - c.tokens, c.tokens}}, kTimedLayers * part_bytes)
          .batch;
  batch.pool =
      rig.random(batch.pool_bytes / part_bytes, part_bytes / 2, DType::kBF16).at<std::byte>(0);
  const bool expands = c.tokens >= WideSpans::kLeastTokens && prefers_expanded(rig.stream());
  void* plan = rig.random(1, mla_plan_bytes(batch.rows, rig.stream()), DType::kBF16).data;
  run(PlanMla{batch, shape, expands, plan}, rig.stream());
  const auto report = [&](const Cost& cost, double seconds) {
    return text("{:8.1f} us {:5.0f} TFLOP/s {:5.2f} TB/s", 1e6 * seconds,
                cost.flops / seconds / 1e12, cost.bytes / seconds / 1e12);
  };
  const Matrix queries = rig.random(batch.rows, c.heads * shape.line(), DType::kBF16);
  if (expands) {
    const AttendExpanded op{
        .batch = batch,
        .heads = c.heads,
        .plan = plan,
        .queries = {queries.col_range(0, kExpandedKeyDim), shape.line()},
        .rotated_queries = {queries.col_range(shape.rank, kExpandedRopeDim), shape.line()},
        .keys_values = rig.random(batch.wide.context,
                                  c.heads * (kExpandedKeyDim + kExpandedValueDim), DType::kBF16),
        .rotated_keys = rig.random(batch.wide.context, kExpandedRopeDim, DType::kBF16),
        .softmax_scale = 0.07F,
        .log_sums = rig.random(batch.rows, c.heads, DType::kF32),
        .out = rig.random(batch.rows, c.heads * kExpandedValueDim, DType::kBF16)};
    return report(op.cost(), rig.seconds([&](int /*layer*/) { run(op, rig.stream()); }));
  }
  AttendAbsorbed op{.batch = batch,
                    .shape = shape,
                    .queries = queries,
                    .cache = {.fp8_scale = c.fp8 ? 1.0F / 256 : 0},
                    .softmax_scale = 0.07F,
                    .partials = rig.random(AttendAbsorbed::kPartialRows,
                                           shape.rank + AttendAbsorbed::kPartialExtra, DType::kF32),
                    .out = rig.random(batch.rows, c.heads * shape.rank, DType::kBF16),
                    .plan = plan};
  const double seconds = rig.seconds([&](int layer) {
    op.cache.state.offset = layer * part_bytes;
    run(op, rig.stream());
  });
  return report(op.cost(), seconds);
}

void run_cases(const Words& words) {
  const std::unique_ptr<Device> device = open_cuda_device();
  std::printf("%s\n", device->name().c_str());
  const auto run_case = [&](const std::string& name, const std::function<std::string(Rig&)>& time) {
    if (!is_chosen(name, words)) return;
    Rig rig(*device);
    std::printf("%-36s %s\n", name.c_str(), time(rig).c_str());
    std::fflush(stdout);
  };
  for (const MoeShape& shape : {MoeShape{"qwen3-30b-a3b", 2048, 768, 128, 8},
                                {"deepseek-v2-lite", 2048, 1408, 64, 6, 2816},
                                {"mixtral-8x7b", 4096, 14336, 8, 2}}) {
    for (const NumberFormat& format : {NumberFormat{"bf16", Scaling::kNone, Scaling::kNone},
                                       {"fp8", Scaling::kTensor, Scaling::kRow},
                                       {"fp8-block", Scaling::kGroup, Scaling::kBlock}}) {
      for (const int rows : {1, 16, 32, 192, 400, 1024, 8192}) {
        run_case(text("{} {} rows={}", shape.name, format.name, rows),
                 [&](Rig& rig) { return time_moe(rig, shape, format, rows); });
      }
    }
  }
  for (const MlaCase& c : {MlaCase{16, 128, 1, 4096},
                           {16, 128, 1, 4096, true},
                           {16, 300, 1, 1250},
                           {16, 1, 1, 4096},
                           {128, 32, 1, 4096},
                           {16, 8, 1000, 1000},
                           {16, 1, 8192, 16384},
                           {128, 1, 4096, 4096}}) {
    run_case(text("latent{} heads={} {}x{} at {}", c.fp8 ? " fp8" : "", c.heads, c.sequences,
                  c.tokens, c.length),
             [&](Rig& rig) { return time_mla(rig, c); });
  }
}

}  // namespace
}  // namespace tokenmill

int main(int count, char** arguments) {
  return tokenmill::run_benchmark(tokenmill::run_cases, count, arguments);
}

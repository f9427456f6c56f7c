// Times the GEMMs of a Llama layer as the engine runs them, beside cuBLASLt, on random weights.
//
//   bench_gemm [cpu] 8b|1b|135m bf16|fp8|fp8-rows ROWS...
//
// `fp8` has one static scale per matrix, and `fp8-rows` scales per token and per channel. Each
// figure is microseconds per layer in a graph that visits distinct weights. "chain" is the layer
// without attention: qkv, a conversion in attention's place, o, norm, gate_up with SwiGLU, down,
// norm.

#include "kernels/gemm/gemm.h"

#include "base/error.h"
#include "kernels/norm/norm.h"
#include "rig.h"
#ifdef TOKENMILL_CUDA
#include "kernels/gemm/cuda/gemm_kernels.h"
#endif

namespace tokenmill {
namespace {

struct LayerShape {
  const char* name;
  int layers;
  std::int64_t hidden;
  std::int64_t qkv;
  std::int64_t mlp;
};
constexpr LayerShape kLayerShapes[] = {
    {"8b", 32, 4096, 6144, 14336}, {"1b", 16, 2048, 3072, 8192}, {"135m", 30, 576, 960, 1536}};

enum Projection : std::uint8_t { kQkv, kO, kGateUp, kDown };
constexpr const char* kProjectionNames[] = {"qkv", "o", "gate_up", "down"};

// Runs a GEMM and returns true, or returns false if it lacks the epilogue.
using GemmRunner = std::function<bool(const Gemm&)>;

class LayerBench {
 public:
  LayerBench(Device& device, const LayerShape& shape, const std::string& format,
             std::int64_t most_rows)
      : rig_(device), shape_(shape) {
    require(format == "bf16" || format == "fp8" || format == "fp8-rows", "unknown format {}",
            format);
    const Scaling fp8 = format == "fp8" ? Scaling::kTensor : Scaling::kRow;
    const Scaling scaling = format == "bf16" ? Scaling::kNone : fp8;
    const auto weight = [&](std::int64_t outputs, std::int64_t inputs, Scaling kind) {
      return random(outputs, inputs, kind, std::sqrt(3 / static_cast<float>(inputs)));
    };
    for (int layer = 0; layer < shape.layers; ++layer) {
      weights_.push_back(weight(shape.qkv, shape.hidden, scaling));
      weights_.push_back(weight(shape.hidden, shape.hidden, scaling));
      weights_.push_back(weight(2 * shape.mlp, shape.hidden, scaling));
      weights_.push_back(weight(shape.hidden, shape.mlp, scaling));
    }
    gains_ = random(2 * std::int64_t{shape.layers}, shape.hidden, Scaling::kNone, 1.7F).values;
    residual_ = random(most_rows, shape.hidden, Scaling::kNone, 2);
    x_ = random(most_rows, shape.hidden, scaling, 4);
    gated_ = random(most_rows, shape.mlp, scaling, 40);
    qkv_ = random(most_rows, shape.qkv, Scaling::kNone, 1);
    gate_up_ = random(most_rows, 2 * shape.mlp, Scaling::kNone, 1);
    delta_ = random(most_rows, shape.hidden, Scaling::kNone, 1);
  }

  Stream& stream() { return rig_.stream(); }
  void set_rows(std::int64_t rows) {
    for (Operand* operand : {&residual_, &x_, &gated_, &qkv_, &gate_up_, &delta_}) {
      operand->values.rows = rows;
    }
  }

  Gemm gemm(int layer, int projection) const {
    const Operand& weight = weights_[4 * layer + projection];
    if (projection == kGateUp) return {x_, weight, {}, gated_, Epilogue::kGlu};
    return {projection == kDown ? gated_ : x_, weight, {}, projection == kQkv ? qkv_ : delta_};
  }

  void project(int layer, int projection, const GemmRunner& runner) {
    const Gemm op = gemm(layer, projection);
    if (op.out.scaling != Scaling::kRow && runner(op)) return;
    require(projection == kGateUp && runner({op.x, op.weight, {}, gate_up_}), "no kernel for {}",
            kProjectionNames[projection]);
    run(Glu{gate_up_.values, gated_}, stream());
  }

  void chain(int layer, const GemmRunner& runner) {
    const auto add_and_norm = [&](int projection, std::int64_t gain) {
      Gemm adding = gemm(layer, projection);
      adding.out = residual_;
      adding.epilogue = Epilogue::kAdd;
      const bool added = runner(adding);
      if (!added) project(layer, projection, runner);
      const Matrix delta = added ? Matrix{} : delta_.values;
      run(NormOp{residual_.values, delta, gains_.row_range(gain, 1), 1e-5F, x_}, stream());
    };
    project(layer, kQkv, runner);
    run(Convert{{qkv_.values.col_range(0, shape_.hidden)}, x_}, stream());
    add_and_norm(kO, 2 * std::int64_t{layer});
    project(layer, kGateUp, runner);
    add_and_norm(kDown, 2 * std::int64_t{layer} + 1);
  }

  // The median time of `body(layer)`. Many rows take fewer layers, which still exceed the caches.
  double microseconds(const std::function<void(int)>& body) {
    return 1e6 * rig_.seconds(body, x_.values.rows > 256 ? 8 : shape_.layers, 1);
  }

  // A few hundred rows of a projection's result, the first and the last among them.
  std::vector<float> sample(int projection, const GemmRunner& runner) {
    const Matrix out = gemm(0, projection).out.values;
    stream().fill(out.data, 0xff, out.bytes());
    project(0, projection, runner);
    std::vector<float> values;
    std::vector<std::byte> bytes(out.row_range(0, 1).bytes());
    for (std::int64_t row = 0; row < out.rows; ++row) {
      if (row % (out.rows / 32 | 1) != 0 && row + 1 < out.rows) continue;
      stream().copy(bytes.data(), out.at(row), std::ssize(bytes));
      stream().synchronize();
      values.resize(values.size() + out.cols);
      widen(bytes.data(), out.dtype, &values[values.size() - out.cols], out.cols);
    }
    return values;
  }

 private:
  // FP8's scales vary, so that comparing the routes checks them too.
  Operand random(std::int64_t rows, std::int64_t cols, Scaling scaling, float spread) {
    const Operand operand = rig_.operand(rows, cols, scaling, spread / std::sqrt(3.0F));
    const Matrix scales{operand.scales, DType::kF32, 1, scale_count(scaling, rows, cols)};
    const float scale = spread / kFp8Max;
    if (scales.present()) run(FillRandom{scales, ++seed_, scale, scale / 8}, stream());
    return operand;
  }

  Rig rig_;
  std::uint64_t seed_ = 0;
  LayerShape shape_;
  std::vector<Operand> weights_;  // [layer, projection]
  Matrix gains_;
  Operand residual_, x_, gated_, qkv_, gate_up_, delta_;
};

double relative_difference(const std::vector<float>& a, const std::vector<float>& b) {
  double difference = 0;
  double norm = 0;
  for (std::size_t i = 0; i < a.size(); ++i) {
    difference += std::pow(double{a[i]} - b[i], 2);
    norm += std::pow(double{b[i]}, 2);
  }
  return std::sqrt(difference / norm);
}

GemmRunner engine_runner(Stream& stream) {
  return [&stream](const Gemm& op) { return can_fuse(op, stream) && (run(op, stream), true); };
}

// Empty on the CPU.
GemmRunner library_runner([[maybe_unused]] Stream& stream) {
#ifdef TOKENMILL_CUDA
  if (stream.kind() == DeviceKind::kCuda) {
    return [&stream](const Gemm& op) {
      return op.epilogue == Epilogue::kStore && linear::try_library_gemm(op, as_cuda(stream));
    };
  }
#endif
  return {};
}

// Returns whether the two routes agree.
bool compare_routes(LayerBench& bench, std::int64_t rows) {
  bench.set_rows(rows);
  const GemmRunner ours = engine_runner(bench.stream());
  const GemmRunner library = library_runner(bench.stream());
  const auto report = [&](const char* name, const Cost& cost, const auto& body) {
    const double time = bench.microseconds([&](int layer) { body(layer, ours); });
    std::printf("%5ld %-8s %10.1f us %7.0f GB/s %9.2f TFLOP/s", rows, name, time,
                cost.bytes / time / 1e3, cost.flops / time / 1e6);
    if (!library) return;
    const double other = bench.microseconds([&](int layer) { body(layer, library); });
    std::printf("   cuBLASLt %8.1f us  %.2fx", other, other / time);
  };
  bool agree = true;
  Cost total;
  for (const int projection : {kQkv, kO, kGateUp, kDown}) {
    const Gemm op = bench.gemm(0, projection);
    total = {total.bytes + op.cost().bytes, total.flops + op.cost().flops};
    report(kProjectionNames[projection], op.cost(),
           [&](int layer, const GemmRunner& runner) { bench.project(layer, projection, runner); });
    if (library) {
      const double difference =
          relative_difference(bench.sample(projection, ours), bench.sample(projection, library));
      // About one rounding to the output's type, and for FP8 the library's shortened sums.
      const bool close = difference < (op.out.values.dtype == DType::kFp8 ? 0.036 : 0.01);
      std::printf("  differ by %.1e%s", difference, close ? "" : "  WRONG");
      agree = agree && close;
    }
    std::printf("\n");
  }
  report("chain", total, [&](int layer, const GemmRunner& runner) { bench.chain(layer, runner); });
  std::printf("\n");
  return agree;
}

void run_gemm_benchmark(const Words& words) {
  const bool cpu = !words.empty() && words[0] == "cpu";
  const Words arguments(words.begin() + (cpu ? 1 : 0), words.end());
  const char* usage = "usage: bench_gemm [cpu] 8b|1b|135m bf16|fp8|fp8-rows ROWS...";
  require(arguments.size() >= 3, "{}", usage);
  const auto* shape = std::ranges::find(kLayerShapes, arguments[0], &LayerShape::name);
  require(shape != std::end(kLayerShapes), "{}", usage);
  std::vector<std::int64_t> row_counts;
  for (std::size_t i = 2; i < arguments.size(); ++i) {
    row_counts.push_back(std::strtol(arguments[i].c_str(), nullptr, 10));
    require(row_counts.back() > 0, "{} is not a number of rows", arguments[i]);
  }
  const auto device = cpu ? open_cpu_device() : open_cuda_device();
  std::printf("%s, %s %s\n", device->name().c_str(), shape->name, arguments[1].c_str());
  LayerBench bench(*device, *shape, arguments[1], std::ranges::max(row_counts));
  bool agree = true;
  for (const std::int64_t rows : row_counts) agree = compare_routes(bench, rows) && agree;
  require(agree, "the two routes disagree");
}

}  // namespace
}  // namespace tokenmill

int main(int count, char** arguments) {
  return tokenmill::run_benchmark(tokenmill::run_gemm_benchmark, count, arguments);
}

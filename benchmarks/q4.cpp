// Products with 4-bit weights, beside the same in BF16.
//
//   bench_q4 [cpu] [WORD...] [ROWS...]    WORD picks cases by name, such as "32b" or "experts"

#include "kernels/gemm/gemm.h"
#include "kernels/q4/gemm.h"
#include "kernels/q4/repack.h"
#include "rig.h"

namespace tokenmill {
namespace {

constexpr Q4Format kAwq{Q4Codes::kInteger, 128, true, DType::kBF16};

struct Projection {
  const char* name;
  int outputs;
  int inputs;
  Epilogue epilogue = Epilogue::kStore;
};

struct Case {
  std::string name;
  Q4Format format;
  std::vector<Projection> projections;
  int experts = 1;
  int choices = 0;
};

std::vector<Case> cases() {
  const auto layer = [](int hidden, int heads, int width) {
    return std::vector<Projection>{{"qkv", 128 * (heads + 16), hidden},
                                   {"o", hidden, 128 * heads, Epilogue::kAdd},
                                   {"gate_up", 2 * width, hidden, Epilogue::kGlu},
                                   {"down", hidden, width, Epilogue::kAdd}};
  };
  const auto experts = [](int hidden, int width) {
    return std::vector<Projection>{{"gate_up", 2 * width, hidden, Epilogue::kGlu},
                                   {"down", hidden, width}};
  };
  return {{"qwen3-32b awq", kAwq, layer(5120, 64, 25600)},
          {"llama-8b awq", kAwq, layer(4096, 32, 14336)},
          {"llama-8b nvfp4", kNvFp4, layer(4096, 32, 14336)},
          {"gpt-oss-20b experts", kMxFp4, experts(2880, 2880), 32, 4},
          {"qwen3-30b experts", kAwq, experts(2048, 768), 128, 8}};
}

class Timer {
 public:
  Timer(Device& device, const Case& model, const Projection& projection)
      : rig_(device), model_(model), projection_(projection) {
    const int rows = model.experts * projection.outputs;
    const float deviation = 1 / std::sqrt(static_cast<float>(projection.inputs));
    // Together they are too large for the caches.
    for (std::int64_t bytes = 0; bytes < 200 << 20; bytes += q4_bytes(packed_.back())) {
      Q4Weight weight{model.format, model.experts, projection.outputs, projection.inputs};
      weight.data = static_cast<std::byte*>(rig_.bytes(q4_bytes(weight)));
      rig_.stream().fill(weight.data, 0, q4_bytes(weight));
      if (model.format == kNvFp4) {
        weight.output_scales = rig_.upload(std::vector(rows, FillQ4::kDummyOutputScale));
      }
      run(FillQ4{weight, 0, rows, packed_.size(), deviation}, rig_.stream());
      if (packed_.size() % 4 == 0) {
        wide_.push_back(rig_.random(rows, projection.inputs, DType::kBF16, deviation));
      }
      packed_.push_back(weight);
    }
  }

  void report(int rows) {
    const bool gated = projection_.epilogue == Epilogue::kGlu;
    const int pairs = rows * std::max(model_.choices, 1);
    const Matrix x = rig_.random(gated ? rows : pairs, projection_.inputs, DType::kBF16);
    const Matrix out = rig_.random(pairs, projection_.outputs / (gated ? 2 : 1), DType::kBF16);
    const Epilogue epilogue = projection_.epilogue;
    if (model_.experts == 1) {
      Gemm wide{.x = {x}, .weight = {wide_[0]}, .out = {out}, .epilogue = epilogue};
      if (!gated && !can_fuse(wide, rig_.stream())) wide.epilogue = Epilogue::kStore;
      return compare(rows, Q4Gemm{.x = {x}, .out = out, .epilogue = epilogue}, wide);
    }
    const Routes routes = random_routes(rows);
    compare(rows, Q4ExpertGemm{routes, x, gated, {}, {}, out, epilogue, {}, !gated},
            ExpertGemm{routes, {x}, gated, {}, {out}, epilogue});
  }

 private:
  Routes random_routes(int rows) {
    Routes routes{rows, model_.choices, model_.experts, 0, model_.experts};
    routes.place_at(rig_.bytes(routes.bytes()));
    run(RouteTokens{.batch = {.rows = rows, .cache_index = rig_.upload(std::vector(rows, 0))},
                    .rule = {.experts = model_.experts, .choices = model_.choices},
                    .logits = rig_.random(rows, model_.experts, DType::kF32),
                    .routes = routes},
        rig_.stream());
    return routes;
  }

  template <class Op, class Weights>
  double seconds(Op op, const Weights& weights) {
    const auto count = static_cast<int>(weights.size());
    const auto layer = [&](int index) {
      op.weight = {weights[index]};
      run(op, rig_.stream());
    };
    return rig_.seconds(layer, count,
                        rig_.stream().kind() == DeviceKind::kCpu ? 1 : ceil_div(12, count));
  }

  template <class Packed, class Wide>
  void compare(int rows, Packed packed, const Wide& wide) {
    packed.weight = packed_[0];
    const Cost cost = packed.cost();
    const double own = seconds(packed, packed_);
    std::printf("%-20s %-8s %5d rows %9.1f us %7.0f GB/s %6.1f TFLOP/s  BF16 %9.1f us\n",
                model_.name.c_str(), projection_.name, rows, own * 1e6, cost.bytes / own / 1e9,
                cost.flops / own / 1e12, seconds(wide, wide_) * 1e6);
  }

  Rig rig_;
  const Case& model_;
  Projection projection_;
  std::vector<Q4Weight> packed_;
  std::vector<Matrix> wide_;
};

void time_cases(const Words& arguments) {
  Words words;
  std::vector<int> rows;
  for (const std::string& word : arguments) {
    if (word.find_first_not_of("0123456789") == std::string::npos) {
      rows.push_back(std::stoi(word));
    } else if (word != "cpu") {
      words.push_back(word);
    }
  }
  if (rows.empty()) rows = {1, 16, 64, 256, 2048};
  const bool on_cpu = std::ranges::count(arguments, "cpu") > 0;
  const std::unique_ptr<Device> device = on_cpu ? open_cpu_device() : open_cuda_device();
  for (const Case& model : cases()) {
    if (!is_chosen(model.name, words)) continue;
    for (const Projection& projection : model.projections) {
      Timer timer(*device, model, projection);
      for (const int count : rows) timer.report(count);
    }
  }
}

}  // namespace
}  // namespace tokenmill

int main(int count, char** arguments) {
  return tokenmill::run_benchmark(tokenmill::time_cases, count, arguments);
}

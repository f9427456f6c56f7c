#include <algorithm>
#include <barrier>
#include <cmath>
#include <numbers>
#include <set>
#include <thread>

#include "base/format.h"
#include "layers/linear.h"
#include "models/harness.h"
#include "models/moe_checkpoint.h"
#include "support/bad_input.h"
#include "support/device_test.h"

namespace tokenmill {
namespace {

using Logits = std::vector<float>;

constexpr int kVocab = TinyModel::kVocabSize;
constexpr std::array kFp8Storages{Storage::kFp8Tensor, Storage::kFp8Channel, Storage::kFp8Block};
// FP8 rounds a value by about 2.7%, and the eight GEMMs of two layers each add their share.
constexpr double kFp8Noise = 0.08;
constexpr double kBf16Noise = 0.02;

Logits last_row(const Logits& logits) { return {logits.end() - kVocab, logits.end()}; }

double deviation_of(const Logits& values) {
  double sum = 0;
  for (const double value : values) sum += value * value;
  return std::sqrt(sum / static_cast<double>(values.size()));
}

class Forward : public DeviceTest {
 protected:
  // Beside the FP32 that the CPU runs these models in, only a GPU's BF16 adds noise.
  double noise() const { return on_gpu() ? kBf16Noise : 1e-5; }
  bool can_run_fp8() { return !on_gpu() || device().profile().fp8; }
  Logits reference(const TinyModel& model) {
    const std::unique_ptr<Device> cpu = open_cpu_device(1);
    return ModelHarness({.model = model.path()}, *cpu).logits(tokens_);
  }

  const std::vector<Token> tokens_ = random_tokens(37, 1);
};
TM_TEST_ON_EACH_DEVICE(Forward);

TEST_P(Forward, HowAPromptIsCutChangesNothing) {
  for (const char* settings :
       {"{}", R"({"model_type": "mistral", "sliding_window": 9})",
        R"({"model_type": "qwen3", "tie_word_embeddings": true, "use_sliding_window": true,
            "sliding_window": 20, "max_window_layers": 1})"}) {
    const TinyModel model(settings);
    ModelHarness harness(model.config(), device());
    const Logits whole = harness.logits(tokens_);
    for (const int chunk : {1, 10}) {
      EXPECT_LE(relative_error(harness.logits(tokens_, chunk), whole), on_gpu() ? kBf16Noise : 0)
          << settings;
    }
  }
}

TEST_P(Forward, DummyWeightsDependOnContextAndPosition) {
  for (const char* settings : {"{}", R"({"tie_word_embeddings": true})"}) {
    const TinyModel model(settings);
    ModelHarness harness(model.config(), device());
    const Logits logits = last_row(harness.logits(tokens_));
    EXPECT_NEAR(deviation_of(logits), 2, 0.5);
    std::vector<Token> reordered = tokens_;
    std::reverse(reordered.begin(), reordered.end() - 1);
    EXPECT_GT(relative_error(last_row(harness.logits(reordered)), logits), 0.3);

    std::vector<Token> greedy{1};
    while (greedy.size() < 24) {
      const Logits row = last_row(harness.logits(greedy));
      greedy.push_back(static_cast<Token>(std::ranges::max_element(row) - row.begin()));
    }
    EXPECT_GE(std::set(greedy.begin(), greedy.end()).size(), 16) << settings;
  }
}

TEST_P(Forward, SharedWorkRunsOnceAndQuantisingIsFusedIntoProducers) {
  if (!can_run_fp8()) GTEST_SKIP();
  PretendDevice fp8(device(), true);
  for (const Storage storage : {Storage::kWide, Storage::kFp8Tensor, Storage::kFp8Channel}) {
    const TinyModel model(text(R"({{"num_hidden_layers": 4, {}}})", quantization_config(storage)));
    EngineConfig config = model.config();
    config.kv_cache.max_attention_window = {8, 4096};
    auto launches = ModelHarness(config, fp8).launches(tokens_);
    launches.erase("glu");  // the GEMM's choice
    std::map<std::string, std::int64_t> expected{
        {"embed", 1},        {"rope_angles", 1},    {"plan_attention", 2}, {"norm", 9},
        {"gemm qkv", 4},     {"rope_and_cache", 4}, {"attention", 4},      {"gemm output", 4},
        {"gemm gate_up", 4}, {"gemm down", 4},      {"gemm head", 1}};
    // Of attention's output, which a deterministic stream rounds first.
    if (storage == Storage::kFp8Channel || (storage == Storage::kFp8Tensor && !on_gpu())) {
      expected["convert"] = 4;
    }
    EXPECT_EQ(launches, expected);
  }
}

TEST_P(Forward, Fp8CheckpointsMatchTheirDequantisedTwins) {
  for (const Storage storage : kFp8Storages) {
    // With heads of 48, the fused q, k and v of a block checkpoint have to be dequantised.
    for (const int head_dim : {128, 48}) {
      SCOPED_TRACE(text("storage {}, heads of {}", static_cast<int>(storage), head_dim));
      const RandomCheckpoint checkpoint(storage, 1, head_dim);
      const Logits expected = reference(checkpoint.dequantised);
      PretendDevice plain(device(), false);
      ModelHarness dequantised({.model = checkpoint.stored.path()}, plain);
      EXPECT_LT(relative_error(dequantised.logits(tokens_), expected), noise());
      if (!can_run_fp8()) continue;
      PretendDevice fp8(device(), true);
      ModelHarness native({.model = checkpoint.stored.path()}, fp8);
      EXPECT_EQ(native.info().quantization, "fp8");
      EXPECT_LT(native.info().weight_bytes, dequantised.info().weight_bytes * 3 / 4);
      EXPECT_LT(relative_error(native.logits(tokens_), expected), kFp8Noise);
      EXPECT_LT(relative_error(native.logits(tokens_, 3), expected), kFp8Noise);
    }
  }
}

// Inputs that FP8 holds exactly leave nothing for a wrong scale to hide behind.
TEST_P(Forward, AFusedFp8LayerKeepsEachPartsScales) {
  if (!can_run_fp8()) GTEST_SKIP();
  constexpr int kInputs = 144;
  constexpr int kRows = 5;
  std::vector<float> x = random_values(std::int64_t{kRows} * kInputs, 2, 4, DType::kFp8);
  for (std::size_t i = 0; i < x.size(); ++i) x[i] = i % 16 == 0 ? kFp8Max / 16 : x[i];
  const Matrix input = upload(x, kRows, DType::kBF16);
  const auto multiply = [&](const TinyModel& model, DType dtype, const Matrix& in) {
    PretendDevice fp8(device(), true);
    WeightLoader weights(ModelConfig(model.path(), ""), {}, fp8);
    StateLayout state(16);
    SingleRank rank;
    BuildContext context{weights, state, rank, dtype};
    const LinearSpec spec{.parts = {{"model.layers.0.self_attn.q_proj", {128, 256, 512}},
                                    {"model.layers.0.self_attn.k_proj", Slice::whole(256)}},
                          .inputs = Slice::whole(kInputs)};
    const Linear dry_run(spec, Scope(context), "gemm");
    weights.reserve();
    const Linear linear(spec, Scope(context), "gemm");
    const Buffer memory = weights.finish(stream());
    Step step({stream(), rank}, {}, {static_cast<std::byte*>(poisoned(1 << 16)), 1 << 16});
    const Matrix out = poisoned(kRows, linear.outputs(), dtype);
    linear(step, {in}, out);
    return download(out);
  };
  for (const Storage storage : kFp8Storages) {
    const RandomCheckpoint checkpoint(storage);
    EXPECT_LT(relative_error(multiply(checkpoint.stored, DType::kBF16, input),
                             multiply(checkpoint.dequantised, DType::kBF16, input)),
              0.005);  // three roundings to BF16
  }
}

TEST_P(Forward, AStepExpectsWeightsInTheOrderOfTheFirst) {
  SingleRank rank;
  WeightOrder order;
  const Matrix weights[] = {poisoned(1, 8, DType::kBF16), poisoned(2, 8, DType::kBF16),
                            poisoned(3, 8, DType::kBF16)};
  // Gives the rows of the weight expected after each.
  const auto expected_after = [&](const std::vector<int>& indices) {
    Step step({.stream = stream(), .ranks = rank, .weight_order = &order}, {}, {nullptr, 0});
    std::vector<std::int64_t> rows;
    rows.reserve(indices.size());
    for (const int index : indices) rows.push_back(step.weight_after(weights[index]).rows);
    return rows;
  };
  EXPECT_EQ(expected_after({0, 1, 2}), (std::vector<std::int64_t>{0, 0, 0}));
  EXPECT_EQ(expected_after({0, 2}), (std::vector<std::int64_t>{2, 0}));
  EXPECT_EQ(expected_after({0, 1, 2}), (std::vector<std::int64_t>{2, 3, 0}));
}

TEST_P(Forward, BlockFp8IsDequantisedWhereItsGemmWouldBeSlow) {
  const RandomCheckpoint checkpoint(Storage::kFp8Block);
  PretendDevice ada(device(), can_run_fp8());
  ada.pretended.block_fp8 = false;
  PretendDevice ampere(device(), false);
  const EngineConfig config{.model = checkpoint.stored.path()};
  EXPECT_EQ(ModelHarness(config, ada).logits(tokens_),
            ModelHarness(config, ampere).logits(tokens_));
}

TEST_P(Forward, QuantisesWhileLoading) {
  const RandomCheckpoint checkpoint(Storage::kWide, 2, 32);
  const Logits expected = reference(checkpoint.stored);
  for (const bool has_fp8 : {false, can_run_fp8()}) {
    PretendDevice pretend(device(), has_fp8);
    ModelHarness harness({.model = checkpoint.stored.path(), .quantization = Quantization::kFp8},
                         pretend);
    const double error = relative_error(harness.logits(tokens_), expected);
    EXPECT_GT(error, 0.02);
    EXPECT_LT(error, std::numbers::sqrt2 * kFp8Noise);  // weights are rounded as well
  }
}

TEST_P(Forward, AnFp8CacheUsesTheCheckpointsScales) {
  // Values this large saturate FP8 unless their scale is used.
  RandomCheckpoint checkpoint(Storage::kWide, 2, 32);
  const std::string attention = "model.layers.0.self_attn.";
  for (const auto& [module, gain] :
       {std::pair{"v_proj", 4096.F}, {"k_proj", 1024.F}, {"q_proj", 1 / 1024.F}}) {
    for (const char* tensor : {".weight", ".bias"}) {
      for (float& value : checkpoint.tensors[attention + module + tensor].values) value *= gain;
    }
  }
  for (float& value : checkpoint.tensors[attention + "o_proj.weight"].values) value /= 4096;
  checkpoint.tensors[attention + "k_proj.k_scale"] = {{}, DType::kF32, {16}};
  checkpoint.tensors[attention + "v_scale"] = {{1}, DType::kBF16, {64}};
  checkpoint.save();
  checkpoint.stored.write(
      "hf_quant_config.json",
      R"({"quantization": {"quant_algo": null, "kv_cache_quant_algo": "FP8"}})");
  const Logits expected = reference(checkpoint.stored);
  for (const bool has_fp8 : {false, can_run_fp8()}) {
    PretendDevice pretend(device(), has_fp8);
    EngineConfig config{.model = checkpoint.stored.path()};
    EXPECT_EQ(ModelHarness(config, pretend).info().kv_dtype == DType::kFp8, has_fp8);
    config.kv_cache.dtype = KvCacheType::kFp8;
    ModelHarness harness(config, pretend);
    EXPECT_EQ(harness.info().kv_dtype, DType::kFp8);
    EXPECT_LT(relative_error(harness.logits(tokens_), expected), kFp8Noise);
  }
  const TinyModel narrow_heads(R"({"head_dim": 24})");
  EngineConfig config = narrow_heads.config();
  config.kv_cache.dtype = KvCacheType::kFp8;
  EXPECT_TRUE(refuses<InvalidArgument>("multiple of 16", [&] { ModelHarness(config, device()); }));
}

TEST_P(Forward, DummyFp8WeightsAreTheWideOnesRounded) {
  if (!can_run_fp8()) GTEST_SKIP();
  PretendDevice fp8(device(), true);
  const std::string shape = R"("hidden_size": 256, "intermediate_size": 384, "head_dim": 64)";
  const TinyModel wide("{" + shape + "}");
  const Logits expected = ModelHarness(wide.config(), fp8).logits(tokens_);
  for (const Storage storage : kFp8Storages) {
    const TinyModel model(text("{{{}, {}}}", shape, quantization_config(storage)));
    // Sharp attention magnifies the rounding; a scale that is wrong or too small gives about 1.
    EXPECT_LT(relative_error(ModelHarness(model.config(), fp8).logits(tokens_), expected), 0.3);
  }
}

// Every expert is taken, so that rounding cannot change a route.
TEST_P(Forward, DummyFp8ExpertsAndLatentsAreTheWideOnesRounded) {
  if (!can_run_fp8()) GTEST_SKIP();
  PretendDevice fp8(device(), true);
  const std::string shape = R"("model_type": "deepseek_v2", "hidden_size": 128,
      "num_key_value_heads": 6, "q_lora_rank": 128, "kv_lora_rank": 48, "qk_nope_head_dim": 16,
      "qk_rope_head_dim": 16, "v_head_dim": 32, "moe_intermediate_size": 128,
      "n_routed_experts": 3, "num_experts_per_tok": 3, "routed_scaling_factor": 3)";
  const TinyModel wide("{" + shape + "}");
  ModelHarness wide_harness(wide.config(), fp8);
  const Logits expected = wide_harness.logits(tokens_);
  for (const Storage storage : kFp8Storages) {
    const TinyModel model(text("{{{}, {}}}", shape, quantization_config(storage)));
    ModelHarness harness(model.config(), fp8);
    EXPECT_LT(relative_error(harness.logits(tokens_), expected), 0.3);
    EXPECT_LT(harness.info().weight_bytes, wide_harness.info().weight_bytes * 2 / 3);
  }
}

// Ranks as threads, which exchange FP32 through shared memory.
class ThreadRank final : public Communicator {
 public:
  struct Group {
    explicit Group(int size) : parts(size), barrier(size) {}
    std::vector<void*> parts;
    std::barrier<> barrier;
  };

  ThreadRank(Group& group, int rank)
      : Communicator(rank, static_cast<int>(group.parts.size())), group_(group) {}

  void all_reduce(const Matrix& values, Stream& /*stream*/) override {
    std::vector<float> sum(values.rows * values.stride);
    visit_parts(values.data, [&](int /*rank*/, const float* part) {
      for (std::size_t i = 0; i < sum.size(); ++i) sum[i] += part[i];
    });
    std::ranges::copy(sum, values.at<float>(0));
  }
  void all_gather(void* parts, std::int64_t bytes, Stream& /*stream*/) override {
    const std::int64_t count = bytes / size_of(DType::kF32);
    visit_parts(parts, [&](int from, const float* all) {
      if (from == rank()) return;
      std::copy_n(all + from * count, count, static_cast<float*>(parts) + from * count);
    });
  }
  void send(const void* /*data*/, std::int64_t /*bytes*/, int /*to*/, Stream& /*stream*/) override {
    FAIL() << "layers send nothing";
  }
  void receive(void* /*data*/, std::int64_t /*bytes*/, int /*from*/, Stream& /*stream*/) override {
    FAIL() << "layers receive nothing";
  }

 private:
  void visit_parts(void* own, const std::function<void(int, const float*)>& visit) {
    group_.parts[rank()] = own;
    group_.barrier.arrive_and_wait();
    for (int from = 0; from < size(); ++from) visit(from, static_cast<float*>(group_.parts[from]));
    group_.barrier.arrive_and_wait();
  }

  Group& group_;
};

void expect_ranks_match_one(Storage storage, int kv_heads, int ranks, bool has_fp8) {
  const RandomCheckpoint checkpoint(storage, kv_heads);
  const std::vector<Token> tokens = random_tokens(9, 3);
  const auto run_rank = [&](Communicator* rank, Logits& logits, std::int64_t& bytes) {
    const std::unique_ptr<Device> cpu = open_cpu_device(1);
    PretendDevice device(*cpu, has_fp8);
    ModelHarness harness({.model = checkpoint.stored.path()}, device, rank);
    logits = harness.logits(tokens);
    bytes = harness.info().weight_bytes;
  };
  Logits expected;
  std::int64_t whole_bytes = 0;
  run_rank(nullptr, expected, whole_bytes);

  ThreadRank::Group group(ranks);
  std::vector<Logits> logits(ranks);
  std::vector<std::int64_t> bytes(ranks);
  std::vector<std::thread> threads;
  threads.reserve(ranks);
  for (int index = 0; index < ranks; ++index) {
    threads.emplace_back([&, index] {
      ThreadRank rank(group, index);
      run_rank(&rank, logits[index], bytes[index]);
    });
  }
  for (std::thread& thread : threads) thread.join();
  // With FP8 activations, each rank scales its own columns, and a last bit can change a rounding.
  EXPECT_LT(relative_error(logits[0], expected), has_fp8 ? kFp8Noise : 1e-5);
  EXPECT_EQ(logits[0], logits[ranks - 1]);
  EXPECT_LT(std::ranges::max(bytes), whole_bytes * 3 / 4);
}

TEST(Ranks, ShareTheWeightsAndAgreeWithOneRank) {
  expect_ranks_match_one(Storage::kWide, 2, 2, false);
  expect_ranks_match_one(Storage::kWide, 2, 4, false);  // two ranks for each KV head
  for (const Storage storage : kFp8Storages) {
    for (const bool has_fp8 : {false, true}) expect_ranks_match_one(storage, 2, 2, has_fp8);
  }
}

TEST(Ranks, ShareExpertsAndLatentHeads) {
  const MoeCheckpoint checkpoint;
  const std::vector<Token> tokens = random_tokens(9, 3);
  const auto logits_on = [&](Communicator* rank) {
    const std::unique_ptr<Device> cpu = open_cpu_device(1);
    return ModelHarness({.model = checkpoint.path()}, *cpu, rank).logits(tokens);
  };
  ThreadRank::Group group(2);
  ThreadRank first(group, 0);
  ThreadRank second(group, 1);
  std::jthread other([&] { logits_on(&second); });
  EXPECT_LT(relative_error(logits_on(&first), logits_on(nullptr)), 1e-5);
}

TEST(Ranks, MustDivideTheHeads) {
  const TinyModel model;
  const std::unique_ptr<Device> cpu = open_cpu_device(1);
  for (const int size : {3, 4}) {
    ThreadRank::Group group(size);
    ThreadRank rank(group, 0);
    EXPECT_TRUE(refuses<InvalidArgument>("a number that divides them",
                                         [&] { ModelHarness(model.config(), *cpu, &rank); }));
  }
}

}  // namespace
}  // namespace tokenmill

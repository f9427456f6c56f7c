#include <algorithm>
#include <cmath>
#include <future>
#include <numbers>
#include <set>

#include "base/format.h"
#include "layers/linear.h"
#include "models/harness.h"
#include "parallel/collectives.h"
#include "parallel/launch/rendezvous.h"
#include "support/bad_input.h"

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
    return ModelHarness({.model = model.path()}, *open_cpu_device(1)).logits(tokens_);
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
  HookedDevice fp8(true, &device());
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
      HookedDevice plain(false, &device());
      ModelHarness dequantised({.model = checkpoint.stored.path()}, plain);
      EXPECT_LT(relative_error(dequantised.logits(tokens_), expected), noise());
      if (!can_run_fp8()) continue;
      HookedDevice fp8(true, &device());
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
  const auto multiply = [&](const TinyModel& model) {
    HookedDevice fp8(true, &device());
    WeightLoader weights(ModelConfig(model.path(), ""), {}, fp8);
    StateLayout state(16);
    SingleRank rank;
    BuildContext context{weights, state, rank, DType::kBF16};
    const LinearSpec spec{.parts = {{"model.layers.0.self_attn.q_proj", {128, 256, 512}},
                                    {"model.layers.0.self_attn.k_proj", Slice::whole(256)}},
                          .inputs = Slice::whole(kInputs)};
    const Linear dry_run(spec, Scope(context), "gemm");
    weights.reserve();
    const Linear linear(spec, Scope(context), "gemm");
    const Buffer memory = weights.finish(stream());
    Step step({stream(), rank}, {}, {static_cast<std::byte*>(poisoned(1 << 16)), 1 << 16});
    const Matrix out = poisoned(kRows, linear.outputs(), DType::kBF16);
    linear(step, {upload(x, kRows, DType::kBF16)}, out);
    return download(out);
  };
  for (const Storage storage : kFp8Storages) {
    const RandomCheckpoint checkpoint(storage);
    EXPECT_LT(relative_error(multiply(checkpoint.stored), multiply(checkpoint.dequantised)),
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
  HookedDevice ada(can_run_fp8(), &device());
  ada.pretended.block_fp8 = false;
  HookedDevice ampere(false, &device());
  const EngineConfig config{.model = checkpoint.stored.path()};
  EXPECT_EQ(ModelHarness(config, ada).logits(tokens_),
            ModelHarness(config, ampere).logits(tokens_));
}

TEST_P(Forward, QuantisesWhileLoading) {
  const RandomCheckpoint checkpoint(Storage::kWide, 2, 32);
  const Logits expected = reference(checkpoint.stored);
  for (const bool has_fp8 : {false, can_run_fp8()}) {
    HookedDevice pretend(has_fp8, &device());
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
    HookedDevice pretend(has_fp8, &device());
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
  HookedDevice fp8(true, &device());
  // Every expert is taken, so that rounding cannot change a route.
  for (const char* shape :
       {R"("hidden_size": 256, "intermediate_size": 384, "head_dim": 64)",
        R"("model_type": "deepseek_v2", "hidden_size": 128, "num_key_value_heads": 6,
           "q_lora_rank": 128, "kv_lora_rank": 48, "qk_nope_head_dim": 16, "qk_rope_head_dim": 16,
           "v_head_dim": 32, "moe_intermediate_size": 128, "n_routed_experts": 3,
           "num_experts_per_tok": 3, "routed_scaling_factor": 3)"}) {
    ModelHarness wide(TinyModel(text("{{{}}}", shape)).config(), fp8);
    const Logits expected = wide.logits(tokens_);
    for (const Storage storage : kFp8Storages) {
      const TinyModel model(text("{{{}, {}}}", shape, quantization_config(storage)));
      ModelHarness harness(model.config(), fp8);
      // Sharp attention magnifies the rounding; a scale that is wrong or too small gives about 1.
      EXPECT_LT(relative_error(harness.logits(tokens_), expected), 0.3);
      EXPECT_LT(harness.info().weight_bytes, wide.info().weight_bytes * 2 / 3);
    }
  }
}

// Runs the model alone, and then shared among ranks that are threads.
void expect_ranks_match_one(const TinyModel& model, int ranks, bool has_fp8) {
  const auto run_rank = [&](Communicator* rank) {
    HookedDevice device(has_fp8);
    ModelHarness harness({.model = model.path()}, device, rank);
    return std::pair(harness.logits(random_tokens(9, 3)), harness.info().weight_bytes);
  };
  const auto [expected, whole_bytes] = run_rank(nullptr);

  Rendezvous rendezvous;
  std::vector<std::future<std::pair<Logits, std::int64_t>>> shares(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    shares[rank] = std::async(std::launch::async, [&, rank] {
      Channel channel(join_meeting(rendezvous.ticket(), rank).sockets,
                      [](Channel&, int, const WireError&) {});
      return run_rank(open_channel_communicator(channel, {.size = ranks, .own = rank}).get());
    });
  }
  const Meeting engine = Rendezvous::Impl::of(rendezvous).gather(ranks);
  std::set<Logits> answers;
  for (auto& share : shares) {
    const auto [logits, bytes] = share.get();
    // With FP8 activations, each rank scales its own columns, and a last bit can change a rounding.
    EXPECT_LT(relative_error(logits, expected), has_fp8 ? kFp8Noise : 1e-5);
    EXPECT_LT(bytes, whole_bytes * 3 / 4);
    answers.insert(logits);
  }
  EXPECT_EQ(answers.size(), 1);
}

TEST(Ranks, ShareTheWeightsAndAgreeWithOneRank) {
  const RandomCheckpoint wide(Storage::kWide);
  expect_ranks_match_one(wide.stored, 2, false);
  expect_ranks_match_one(wide.stored, 4, false);  // two ranks for each KV head
  for (const Storage storage : kFp8Storages) {
    const RandomCheckpoint narrow(storage);
    for (const bool has_fp8 : {false, true}) expect_ranks_match_one(narrow.stored, 2, has_fp8);
  }
}

TEST(Ranks, ShareExpertsAndLatentHeads) { expect_ranks_match_one(MoeCheckpoint(), 2, false); }

TEST(Ranks, MustDivideTheHeads) {
  const TinyModel model;
  HookedDevice cpu;
  for (const int size : {3, 4}) {
    SingleRank rank(0, size);
    EXPECT_TRUE(refuses<InvalidArgument>("a number that divides them",
                                         [&] { ModelHarness(model.config(), cpu, &rank); }));
  }
}

}  // namespace
}  // namespace tokenmill

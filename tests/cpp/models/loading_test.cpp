#include "base/format.h"
#include "checkpoint/file.h"
#include "layers/moe/routed_experts.h"
#include "models/harness.h"
#include "support/bad_input.h"

namespace tokenmill {
namespace {

class Loading : public testing::Test {
 protected:
  std::unique_ptr<ModelHarness> load(const EngineConfig& config) {
    return std::make_unique<ModelHarness>(config, device_);
  }
  std::vector<int> windows(const std::string& settings, const std::vector<int>& limits = {}) {
    const TinyModel model(settings);
    EngineConfig config = model.config();
    config.kv_cache.max_attention_window = limits;
    const auto harness = load(config);
    // One entry per layer: a layer's part of a page is 16 tokens of 2 x 2 x 16 floats.
    std::vector<int> windows;
    for (const StateKind& kind : harness->state().kinds()) {
      windows.insert(windows.end(), kind.page_bytes / (16 * 256), kind.window);
    }
    return windows;
  }

  HookedDevice device_;
};

TEST_F(Loading, DescribesTheModel) {
  const TinyModel model(R"({"model_type": "qwen3", "eos_token_id": [5, 3], "dtype": "float16",
      "rope_scaling": {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 1024}})");
  const ModelInfo info = load(model.config())->info();
  EXPECT_EQ(info.architecture, "Qwen3ForCausalLM");
  EXPECT_EQ(info.vocab_size, TinyModel::kVocabSize);
  EXPECT_EQ(info.layers, 2);
  EXPECT_EQ(info.max_positions, 4096);
  EXPECT_EQ(info.end_tokens, (std::vector<Token>{3, 5}));
  EXPECT_EQ(info.dtype, DType::kF16);
  EXPECT_EQ(info.kv_dtype, DType::kF16);
  EXPECT_EQ(info.quantization, "");
}

TEST_F(Loading, WindowsFollowTheConfigAndTheCallersLimits) {
  using Windows = std::vector<int>;
  EXPECT_EQ(windows(R"({"sliding_window": 9})"), (Windows{0, 0}));
  EXPECT_EQ(windows(R"({"model_type": "mistral", "sliding_window": 9})"), (Windows{9, 9}));
  EXPECT_EQ(windows(R"({"model_type": "mistral", "sliding_window": null})"), (Windows{0, 0}));
  EXPECT_EQ(windows(R"({"model_type": "mistral", "max_position_embeddings": 9000})"),
            (Windows{4096, 4096}));
  const std::string qwen = R"({"model_type": "qwen2", "sliding_window": 9, "max_window_layers": 1)";
  EXPECT_EQ(windows(qwen + "}"), (Windows{0, 0}));
  EXPECT_EQ(windows(qwen + R"(, "use_sliding_window": true})"), (Windows{0, 9}));
  EXPECT_EQ(windows(qwen + R"(, "use_sliding_window": true})", {20}), (Windows{20, 9}));
  EXPECT_EQ(windows(R"({"num_hidden_layers": 3})", {7, 2048}), (Windows{0, 7, 7}));
  EXPECT_TRUE(refuses<InvalidArgument>("max_attention_window", [&] { windows("{}", {0}); }));
}

TEST_F(Loading, SlidingAndChunkedLayersHoldOnlyTheirWindow) {
  using Windows = std::vector<int>;
  for (const char* type :
       {"gemma2", "gemma3_text", "gemma4_unified_text", "gpt_oss", "olmo3", "cohere2", "exaone4"}) {
    EXPECT_EQ(windows(text(R"({{"model_type": "{}", "sliding_window": 9, "global_head_dim": 16,
        "layer_types": ["sliding_attention", "full_attention"], "num_local_experts": 2,
        "num_experts_per_tok": 1}})",
                           type)),
              (Windows{0, 9}))
        << type;
  }
  EXPECT_EQ(windows(R"({"model_type": "llama4_text", "attention_chunk_size": 32,
      "intermediate_size_mlp": 8, "no_rope_layers": [1, 0], "num_local_experts": 2, "num_experts_per_tok": 1})"),
            (Windows{0, 32}));
}

TEST_F(Loading, RefusesByNameWhatItCannotCompute) {
  const std::pair<const char*, const char*> cases[] = {
      {R"("architectures": ["OtherForCausalLM"])", "OtherForCausalLM\"; of the family llama"},
      {R"("architectures": ["LlamaForQuestionAnswering"])", "QuestionAnswering"},
      {R"("model_type": "t5")", "model_type is \"t5\""},
      {R"("draft_vocab_size": 100)", "Eagle3"},
      {R"("hidden_act": "mish")", "hidden_act is \"mish\""},
      {R"("is_causal": false)", "is_causal"},
      {R"("per_layer_config": {"1": {"intermediate_size": 8}})", "per_layer_config"},
      {R"("partial_rotary_factor": 0.5)", "partial_rotary_factor is 0.5"},
      {R"("rope_parameters": {"partial_rotary_factor": 0.5})", "partial_rotary_factor is 0.5"},
      {R"("rope_parameters": {"full_attention": {}})", "rope_parameters.full_attention"},
      {R"("rope_scaling": {"type": "axial", "factor": 2})", "rope_scaling.type is \"axial\""},
      {R"("rope_scaling": {"factor": 2})", "rope_scaling.type is missing"},
      {R"("rope_scaling": {"rope_type": "llama3", "factor": 2})", "low_freq_factor is missing"},
      {R"("layer_types": ["full_attention", "linear_attention"])", "layer_types[1]"},
      {R"("layer_types": ["full_attention"])", "all 2 layers"},
      {R"("head_dim": 22)", "multiples of 4"},
      {R"("hidden_size": 100)", "hidden_size is 100"},
      {R"("num_key_value_heads": 4)", "divide the 6"},
      {R"("vocab_size": null)", "vocab_size is null"},
      {R"("dtype": "float64")", "dtype is \"float64\""},
      {R"("quantization_config": {"quant_method": "hqq", "bits": 4})", "\"hqq\""},
      {R"("quantization_config": {"bits": 4})", "quant_method is missing"},
      {R"("quantization_config": {"quant_algo": "W4A8_AWQ"})", "W4A8_AWQ"},
      {R"("quantization_config": {"quant_algo": "MIXED_PRECISION",
           "quantized_layers": {"lm_head": {"quant_algo": "W4A8_AWQ"}}})",
       "lm_head.quant_algo is"},
      {R"("quantization_config": {"quant_method": "fp8", "weight_block_size": [64, 64]})",
       "[64,64]"},
      {R"("quantization_config": {"quant_method": "compressed-tensors", "format": "int-quantized",
           "config_groups": {"one": {}}})",
       "int-quantized"},
      {R"("quantization": {"bits": 4})", "quantization is"},
  };
  for (const auto& [setting, words] : cases) {
    const TinyModel model(text("{{{}}}", setting));
    EXPECT_TRUE(refuses(words, [&] { load(model.config()); })) << setting;
  }
  EXPECT_TRUE(refuses("is not a folder", [&] { load({.model = "no/such/model"}); }));
  EXPECT_EQ(device_.allocations, 0);
}

TEST_F(Loading, NamesABadTensorBeforeAllocatingAnything) {
  RandomCheckpoint checkpoint(Storage::kFp8Tensor, 1, 16);
  const TestTensors good = checkpoint.tensors;
  const auto with = [&](const std::string& name, const TestTensor& tensor) {
    checkpoint.tensors = good;
    checkpoint.tensors[name] = tensor;
    if (tensor.values.empty()) checkpoint.tensors.erase(name);
    checkpoint.save();
    return [&] { load({.model = checkpoint.stored.path()}); };
  };
  const std::string down = "model.layers.1.mlp.down_proj.";
  for (const std::string& name : {down + "weight", down + "bias", down + "weight_scale",
                                  down + "input_scale", std::string("lm_head.weight")}) {
    EXPECT_TRUE(refuses("has no tensor " + name, with(name, {})));
  }
  const TestTensor pair{{2}, DType::kF32, {1, 1}};
  EXPECT_TRUE(
      refuses("has shape [2], and the config implies [144]", with("model.norm.weight", pair)));
  EXPECT_TRUE(refuses("weight_scale has shape [2]", with(down + "weight_scale", pair)));
  EXPECT_TRUE(refuses("input_scale has shape [2]", with(down + "input_scale", pair)));
  EXPECT_TRUE(refuses("must be positive", with(down + "input_scale", {{}, DType::kF32, {0}})));
  EXPECT_TRUE(refuses("holds the scale -1", with(down + "weight_scale", {{}, DType::kF32, {-1}})));
  EXPECT_TRUE(refuses("is FP8", with("model.norm.weight", {{2}, DType::kFp8, {1, 1}})));
  EXPECT_TRUE(refuses("how it was quantised", [&] {
    with("extra", pair);
    load({.model = checkpoint.stored.path(),
          .config_overrides = R"({"quantization_config": null})"});
  }));
  EXPECT_EQ(device_.allocations, 0);
}

TEST_F(Loading, AModelThatDoesNotFitIsRefusedWithBothSizes) {
  const TinyModel model;
  const std::int64_t bytes = load(model.config())->info().weight_bytes;
  EXPECT_LE(device_.allocations, 2);
  device_.allocations = 0;
  device_.free = 1024;
  EXPECT_TRUE(refuses<OutOfMemory>("need " + byte_size(bytes), [&] { load(model.config()); }));
  EXPECT_TRUE(refuses<OutOfMemory>("1.00 KiB free", [&] { load(model.config()); }));
  EXPECT_EQ(device_.allocations, 0);
}

TEST_F(Loading, ATiedHeadThatIsStoredTwiceIsHeldOnce) {
  RandomCheckpoint checkpoint(Storage::kWide, 1, 16);
  const EngineConfig config{.model = checkpoint.stored.path(),
                            .config_overrides = R"({"tie_word_embeddings": true})"};
  const std::int64_t distinct = load(config)->info().weight_bytes;
  const TestTensor& table = checkpoint.tensors["model.embed_tokens.weight"];
  checkpoint.tensors["lm_head.weight"] = table;
  checkpoint.save();
  EXPECT_EQ(load(config)->info().weight_bytes,
            distinct - round_up(4 * std::ssize(table.values), 256));
}

// Every expert is taken, so that rounding cannot change a route.
TEST_F(Loading, NeighbouringModulesRunInAnyPairOfFormats) {
  const std::string shape = R"("model_type": "qwen3_moe", "hidden_size": 128, "head_dim": 128,
      "num_attention_heads": 2, "intermediate_size": 128, "moe_intermediate_size": 128,
      "num_experts": 2, "num_experts_per_tok": 2, "mlp_only_layers": [0])";
  HookedDevice fp8(true);
  const std::vector<Token> tokens = random_tokens(9, 1);
  ModelHarness wide(TinyModel("{" + shape + "}").config(), fp8);
  const std::array algorithms{"FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO"};
  for (int pair = 0; pair < 9; ++pair) {
    const TinyModel model(text(R"({{{0}, "quantization_config": {{"quant_algo": "MIXED_PRECISION",
        "quantized_layers": {{"mlp": {{"quant_algo": "{1}"}}, "0.mlp.down_proj": {{"quant_algo": "{2}"}},
        "mlp.experts.0.down_proj": {{"quant_algo": "{2}"}},
        "mlp.experts.1.down_proj": {{"quant_algo": "{2}"}}}}}}}})",
                               shape, algorithms[pair / 3], algorithms[pair % 3]));
    ModelHarness mixed(model.config(), fp8);
    EXPECT_LT(relative_error(mixed.logits(tokens), wide.logits(tokens)), 0.1) << pair;
    const std::int64_t narrowed = 9 * 128 * 128;  // from FP32, less their scales
    EXPECT_LT(mixed.info().weight_bytes, wide.info().weight_bytes - 2.9 * narrowed) << pair;
  }
}

TEST_F(Loading, ExpertsApplyTheirActivationWithOrWithoutAGate) {
  static constexpr int kSize = 128;
  HookedDevice fp8(true);
  const std::unique_ptr<Stream> stream = fp8.make_stream();
  const auto check = [&](Storage storage, Activation activation, bool gated) {
    const TinyModel model(text("{{{}}}", quantization_config(storage)));
    WeightLoader weights(ModelConfig(model.path(), ""), {.dummy = true}, fp8);
    StateLayout state(16);
    SingleRank rank;
    BuildContext context{weights, state, rank, DType::kF32};
    const auto build = [&] {  // Dummy weights follow from their names.
      const auto dense = [&](const std::string& name) {
        return Linear({{{"experts.0." + name, Slice::whole(kSize)}}, Slice::whole(kSize)},
                      Scope(context), "");
      };
      return std::tuple(RoutedExperts(Scope(context), {1, kSize, kSize, activation, gated}),
                        dense("gate_proj"), dense("up_proj"), dense("down_proj"));
    };
    build();
    weights.reserve();
    const auto [experts, gate, up, down] = build();
    const Buffer memory = weights.finish(*stream);
    std::vector<std::byte> arena(1 << 16);
    Step step({*stream, rank}, {}, {arena.data(), std::ssize(arena)});
    const auto row = [](std::vector<float>& values) {
      return Matrix{values.data(), DType::kF32, 1, kSize};
    };
    std::vector<float> x = random_values(kSize, 1), gates(kSize), ups(kSize), expected(kSize);
    gate(step, row(x), row(gates));
    up(step, row(x), row(ups));
    for (int i = 0; i < kSize; ++i) {
      ups[i] = gated ? activate(activation, gates[i], ups[i]) : activate(activation, ups[i]);
    }
    down(step, row(ups), row(expected));
    ExpertTile tile{.places = 1};
    std::int32_t source = 0;
    const Routes routes{.rows = 1,
                        .choices = 1,
                        .experts = 1,
                        .held_experts = 1,
                        .tiles = &tile,
                        .sources = &source};
    std::vector<float> out(kSize);
    experts(step, routes, {row(x)}, row(out));
    EXPECT_LT(relative_error(out, expected), 1e-5);
  };
  for (const Storage storage :
       {Storage::kWide, Storage::kFp8Tensor, Storage::kFp8Channel, Storage::kFp8Block}) {
    for (const Activation activation :
         {Activation{}, {Activation::kGelu}, {.alpha = 1.7F, .limit = 1, .up_offset = 1}}) {
      for (const bool gated : {false, true}) check(storage, activation, gated);
    }
  }
}

TEST_F(Loading, FuzzedConfigsAreRefusedOrLoad) {
  const TinyModel model(text(R"({{"model_type": "qwen3", "use_sliding_window": true,
      "sliding_window": 9, "max_window_layers": 1, "eos_token_id": [1, 2], "rms_norm_eps": 0.001,
      "vocab_size": 9, "hidden_size": 16, "intermediate_size": 16,
      "rope_parameters": {{"rope_type": "yarn", "rope_theta": 100, "factor": 4, "beta_fast": 8,
      "original_max_position_embeddings": 64}}, {}}})",
                             quantization_config(Storage::kFp8Channel)));
  const File file(model.path() + "/config.json");
  const std::string config = file.read(0, file.size());
  device_.free = 1 << 20;
  std::mt19937 random(1);
  int loaded = 0;
  int refused = 0;
  testing::internal::CaptureStderr();  // each load warns that its FP8 layers are dequantised
  for (int round = 0; round < 600; ++round) {
    model.write("config.json", mutated(config, config.size(), random));
    try {
      load(model.config())->logits({0, 0});
      ++loaded;
    } catch (const Error&) {
      ++refused;
    }
  }
  testing::internal::GetCapturedStderr();
  EXPECT_GT(loaded, 30);
  EXPECT_GT(refused, 300);
}

}  // namespace
}  // namespace tokenmill

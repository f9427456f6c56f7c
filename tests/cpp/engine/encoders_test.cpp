// Encoders in the engine. Their equations are compared with transformers' in the Python tests.
#include <gmock/gmock.h>

#include <numeric>
#include <random>

#include "engine_fixture.h"
#include "mix_models.h"
#include "ranks/protocol.h"
#include "ranks/sizes.h"
#include "support/bad_input.h"
#include "tokenmill/engine.h"

namespace tokenmill {
namespace {

constexpr const char* kTinyBert = R"({"model_type": "bert"})";

struct EncoderCase {
  std::string overrides;  // members of a JSON object
  EncoderConfig encoder{};
};

// One for each way from final states to an output, and each kind of state.
std::vector<EncoderCase> encoder_cases() {
  using enum Pooling;
  const auto as = [](const char* kind) {
    return text(R"(, "num_labels": 3, "architectures": ["TinyFor{}Classification"])", kind);
  };
  return {{R"("model_type": "bert")"},
          {R"("model_type": "llama")", {.pooling = {kMean, kCls, kMax}}},
          {R"("model_type": "roberta")" + as("Sequence")},
          {mix_overrides(MixModel::kGemma3, true), {.score_tokens = {4, 9}}},
          {R"("model_type": "modernbert", "local_attention": 8)" + as("Token")},
          {mix_overrides(MixModel::kGdn, true), {.pooling = {kWeightedMean}}},
          {R"("model_type": "mpnet")", {.pooling = {kLastToken}}},
          {mix_overrides(MixModel::kMoe, false) + as("Token")},
          {mix_overrides(MixModel::kMla, false) + as("Sequence") + R"(, "pad_token_id": 2)"}};
}

Response await_encoding(EngineCore& engine, RequestId request) {
  const std::vector<Response> responses = engine.mailbox().await(request, kDeadline);
  require<Error>(responses.size() == 1 && responses[0].is_final, "no single final response");
  return responses[0];
}

class EncoderTest : public EngineFixture {
 protected:
  static constexpr Token kSpoiled = kTinyVocab - 1;

  int between(int least, int most) {
    return least + static_cast<int>(random_() % (most - least + 1));
  }
  std::vector<Request> random_inputs(const ModelInfo& model, bool spoils);
  void turn_on_speed_features(EngineConfig& config, TestHooks& hooks, const EncoderInfo& encoder);
  void run_round(int round, const EncoderCase& model);

  std::mt19937 random_{1};
  Statistics seen_;
  int chunked_ = 0;
  int cancelled_ = 0;
  int compared_ = 0;
  int failed_for_nan_ = 0;
};
TM_TEST_ON_EACH_DEVICE(EncoderTest);

std::vector<Request> EncoderTest::random_inputs(const ModelInfo& model, bool spoils) {
  const EncoderInfo& encoder = model.encoder.value();
  const std::vector<AdapterRef> adapters = mix_adapters(model);
  std::vector<Request> requests(12);
  for (int i = 0; i < std::ssize(requests); ++i) {
    Request& request = requests[i];
    request.prompt = tiny_prompt(between(1, 36), between(0, 1));
    for (int more = between(0, 4); more > 0; --more) request.prompt.push_back(between(0, 5));
    std::ranges::replace(request.prompt, kSpoiled, 0);
    if (spoils && i % 4 == 2) request.prompt.back() = kSpoiled;
    request.priority = static_cast<float>(between(0, 2)) / 2;
    if (i % 3 == 0) request.adapter = adapters[i / 3 % 2];
    EncodingParams& params = request.encoding.emplace();
    for (std::size_t k = 0; encoder.token_types > 0 && k < request.prompt.size(); ++k) {
      params.token_types.push_back(between(0, 1));
    }
    if (encoder.classifies) continue;
    params.normalize = i % 2 == 0;
    params.dimensions = between(40, encoder.width);
  }
  return requests;
}

void EncoderTest::turn_on_speed_features(EngineConfig& config, TestHooks& hooks,
                                         const EncoderInfo& encoder) {
  config.steps_in_flight = between(1, 4);
  config.max_batch_size = between(3, 9);
  config.max_num_tokens = encoder.bidirectional ? between(40, 100) : between(5, 50);
  config.graphs = {.max_tokens = between(16, 64)};
  config.scheduler.capacity = static_cast<CapacityPolicy>(between(0, 2));
  config.kv_cache.tokens_per_block = 4 << between(0, 2);
  config.kv_cache.max_tokens = between(64, 160);
  config.lora.max_device_adapters = between(1, 2);
  if (!encoder.bidirectional) {
    config.scheduler.chunking = static_cast<ChunkingPolicy>(between(0, 2));
    config.kv_cache.host_cache_bytes = between(0, 1) * 200 * 1024;
  }
  hooks.after_commit = audited().after_commit;
  hooks.graphs_on_cpu = hooks.warms_up_on_cpu = hooks.poison = true;
  hooks.deliver_plan = [](const StepPlan& plan) { return from_wire<StepPlan>(to_wire(plan)); };
}

void EncoderTest::run_round(int round, const EncoderCase& model) {
  SCOPED_TRACE(text("round {}: {}", round, model.overrides));
  EngineConfig config = small_config();
  TestHooks hooks;
  const bool exact = !on_gpu() || (round % 2 == 0 && device().profile().wgmma);
  const bool spoils = round % 5 < 2;
  if (spoils) spoil_token(hooks, kSpoiled);
  config.deterministic = exact;
  config.encoder = model.encoder;
  config.scheduler.queue = QueuePolicy::kPriority;
  config.config_overrides =
      "{" + model.overrides + (round % 7 == 4 ? mix_q4_overrides(round) : "") + "}";
  if (exact && round % 7 == 2) {
    config.quantization = Quantization::kFp8;
    if (!on_gpu()) hooks.open_device = [] { return open_cpu_device(1, {.fp8 = true}); };
  }
  if (exact && round % 4 == 2) config.dtype = Precision::kBFloat16;
  if (!on_gpu() && round % 4 == 1) config.parallel.tensor = 2;
  const ModelInfo about = dry_load_whole_model(config);
  const std::vector<Request> requests = random_inputs(about, spoils);

  EngineConfig plain = config;
  plain.max_batch_size = 1;
  plain.graphs.enabled = plain.kv_cache.block_reuse = false;
  ThreadedEngine cold(plain, hooks);
  turn_on_speed_features(config, hooks, about.encoder.value());
  if (!on_gpu() && round % 4 < 2) config.parallel.pipeline = 2;
  ThreadedEngine ranks(config, hooks);
  EngineCore& engine = ranks.core();

  const std::vector<RequestId> ids = engine.submit(requests);
  engine.mailbox().cancel({ids.back()});
  for (std::size_t i = 0; i < requests.size(); ++i) {
    const Response alone = await_encoding(cold.core(), cold.core().submit({requests[i]}).front());
    const Response mixed = await_encoding(engine, ids[i]);
    if (ids[i] == ids.back() && mixed.encoding.empty()) {
      ++cancelled_;
    } else if (requests[i].prompt.back() == kSpoiled) {
      EXPECT_THAT(mixed.error.value_or(""), testing::HasSubstr("output holds NaN"));
      EXPECT_THAT(mixed.encoding, testing::IsEmpty());
      ++failed_for_nan_;
    } else {
      ASSERT_EQ(mixed.error, std::nullopt);
      const std::size_t rows = about.encoder->is_per_token() ? requests[i].prompt.size() : 1;
      ASSERT_EQ(mixed.encoding.size(),
                rows * requests[i].encoding->dimensions.value_or(about.encoder->width));
      EXPECT_LE(relative_error(mixed.encoding, alone.encoding), exact ? 0 : 0.03) << "input " << i;
      chunked_ += std::ssize(requests[i].prompt) > config.max_num_tokens ? 1 : 0;
      ++compared_;
    }
  }
  engine.audit();
  const Statistics stats = engine.mailbox().statistics();
  EXPECT_EQ(stats.generated_tokens, 0);
  EXPECT_TRUE(!about.encoder->bidirectional ||
              (stats.cached_tokens == 0 && stats.steps < std::ssize(requests)));
  seen_.steps += stats.steps;
  seen_.graph_steps += stats.graph_steps;
  seen_.cached_tokens += stats.cached_tokens;
}

TEST_P(EncoderTest, EachInputEqualsItsRunAloneUnderEveryFeature) {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
  constexpr int kRounds = 2;
#else
  constexpr int kRounds = 27;
#endif
  const std::vector<EncoderCase> cases = encoder_cases();
  for (int round = 0; round < kRounds && !HasFailure(); ++round) {
    run_round(round, cases[round % cases.size()]);
  }
  EXPECT_GE(compared_, 8 * kRounds);
  EXPECT_GT(failed_for_nan_, 0);
  EXPECT_GT(seen_.cached_tokens, 0);
  if (kRounds < std::ssize(cases)) return;
  EXPECT_GT(cancelled_, 0);
  EXPECT_GT(chunked_, 0);
  EXPECT_GT(seen_.graph_steps, 0);
  EXPECT_LT(seen_.graph_steps, seen_.steps);
}

TEST_P(EncoderTest, ThePublicApiEmbedsAndRefusesWhatOnlyGenerationHas) {
  config_.config_overrides = kTinyBert;
  config_.max_num_tokens = 20;  // which limits an input
  ASSERT_EQ(encoder_info(config_).value().width, 96);
  Engine engine(config_);
  EXPECT_EQ(engine.info().kv_cache_bytes, 0);
  const Request good{.prompt = tiny_prompt(20), .encoding = EncodingParams{.normalize = true}};
  const std::vector<float> values = engine.await_responses(engine.submit(good)).front().encoding;
  EXPECT_NEAR(std::inner_product(values.begin(), values.end(), values.begin(), 0.0), 1, 1e-6);

  const auto refused = [&](const char* words, const std::function<void(Request&)>& change) {
    Request request = good;
    change(request);
    EXPECT_TRUE(refuses<InvalidArgument>(words, [&] { engine.submit(request); }));
  };
  const auto refused_params = [&](const char* words, const EncodingParams& params) {
    refused(words, [&](Request& request) { request.encoding = params; });
  };
  refused("cannot generate", [](Request& request) { request.encoding.reset(); });
  refused("is empty", [](Request& request) { request.prompt.clear(); });
  refused("max_seq_len is 20", [](Request& request) { request.prompt.push_back(1); });
  refused("token id 211", [](Request& request) { request.prompt[3] = kTinyVocab; });
  refused("top_k is for generation", [](Request& request) { request.sampling.top_k = 3; });
  refused("max_tokens is for", [](Request& request) { request.stop.max_tokens = 3; });
  refused("logprobs is for", [](Request& request) { request.output.logprobs = 0; });
  refused("n is for", [](Request& request) { request.n = 2; });
  refused_params("20 tokens and 2 token types", {.token_types = {0, 1}});
  refused_params("token type 2", {.token_types = std::vector(20, 2)});
  refused_params("token_types is -1", {.token_types = std::vector(20, -1)});
  refused_params("prompt_tokens is -1", {.prompt_tokens = -1});
  refused_params("dimensions is 0", {.dimensions = 0});
  refused_params("embeddings have 96", {.dimensions = 97});
  engine.audit();
}

TEST_P(EncoderTest, SettingsThatWouldHaveNoEffectAreRefused) {
  EXPECT_EQ(encoder_info(config_), std::nullopt);
  EXPECT_TRUE(refuses<InvalidArgument>("cannot encode", [&] {
    Engine(config_).submit({.prompt = {1}, .encoding = EncodingParams{}});
  }));
  const auto refused = [&](const char* words, const std::function<void(EngineConfig&)>& change) {
    EngineConfig config = config_;
    change(config);
    EXPECT_TRUE(refuses<InvalidArgument>(words, [&] { check_model(config); }));
  };
  using enum Pooling;
  refused("token id 211", [](EngineConfig& c) { c.encoder.score_tokens = {1, kTinyVocab}; });
  refused("one or two", [](EngineConfig& c) { c.encoder.score_tokens = {1, 2, 3}; });
  refused("leave out pooling", [](EngineConfig& c) { c.encoder = {true, {kMean}, {1}}; });
  refused("turned off", [](EngineConfig& c) { c.encoder = {false, {kMean}}; });
  config_.config_overrides = kTinyBert;
  refused("cannot generate", [](EngineConfig& c) { c.encoder.enabled = false; });
  refused("causal language model", [](EngineConfig& c) { c.encoder.score_tokens = {1}; });
  refused("none alone", [](EngineConfig& c) { c.encoder.pooling = {kMean, kNone}; });
  refused("speculative", [](EngineConfig& c) { c.speculation.method = DraftMethod::kNGram; });
  refused("cache's dtype", [](EngineConfig& c) { c.kv_cache.dtype = KvCacheType::kFp8; });
  refused("host cache", [](EngineConfig& c) { c.kv_cache.host_cache_bytes = 1 << 20; });
  refused("max_attention_window", [](EngineConfig& c) { c.kv_cache.max_attention_window = {8}; });
}

}  // namespace
}  // namespace tokenmill

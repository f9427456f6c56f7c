// Random workloads over random combinations of every feature. Each request must equal its run alone
// on a cold engine with every speed feature off: exactly on the CPU and when deterministic, and
// otherwise by its log-probabilities under teacher forcing.
#include <gmock/gmock.h>

#include <array>
#include <cmath>
#include <map>
#include <random>
#include <set>

#include "engine_fixture.h"
#include "mix_models.h"
#include "ranks/protocol.h"
#include "ranks/sizes.h"
#include "stand_in_ops.h"

namespace tokenmill {
namespace {

// FP16 rounding moves the tiny model's log-probabilities by thousandths; a wrong context, by
// tenths.
constexpr float kGpuBound = 0.03F;
constexpr int kAddedTokens = 3;  // by the last adapter
constexpr int kRequests = 16;    // in a round, before any second turns

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
constexpr bool kSanitized = true;
#else
constexpr bool kSanitized = false;
#endif

class Dice {
 public:
  explicit Dice(int seed) : random_(seed) {}
  int between(int least, int most) {
    return least + static_cast<int>(random_() % (most - least + 1));
  }
  bool one_in(int count) { return between(1, count) == 1; }

 private:
  std::mt19937 random_;
};

Request random_request(Dice& dice) {
  Request request{.prompt = tiny_prompt(dice.between(1, 40), dice.between(0, 2))};
  for (int i = dice.between(0, 6); i > 0; --i) request.prompt.push_back(dice.between(0, 5));
  request.stop.max_tokens = dice.between(1, 24);
  request.output = {.streaming = dice.one_in(2), .logprobs = dice.between(0, 3)};
  request.priority = static_cast<float>(dice.between(0, 2)) / 2;
  if (dice.one_in(6)) request.cache.salt = "another user";
  SamplingParams& sampling = request.sampling;
  if (dice.one_in(2)) {
    sampling = {.temperature = 0.9F, .top_k = dice.between(0, 1) * 20, .seed = dice.between(0, 99)};
    if (dice.one_in(3)) sampling.top_p = sampling.top_p_decay = 0.9F;
    if (dice.one_in(4)) sampling.min_p = 0.05F;
    if (dice.one_in(3)) request.n = dice.between(2, 3);
  }
  if (dice.one_in(4)) {
    sampling.repetition_penalty = 1.3F;
    sampling.presence_penalty = sampling.frequency_penalty = 0.4F;
  }
  if (dice.one_in(6)) sampling.no_repeat_ngram_size = 1;
  if (dice.one_in(6)) sampling.bias = {{7, 4.0F}, {9, 3.0F}};
  if (dice.one_in(6)) sampling.bad_sequences = {{7, 7}, {11}};
  if (dice.one_in(3)) {
    request.stop.stop_tokens = tiny_prompt(20, dice.between(5, 9));
    request.stop.min_tokens = dice.between(0, request.stop.max_tokens / 2);
  }
  if (dice.one_in(6)) request.stop.stop_sequences = {{7, 9}, {dice.between(0, kTinyVocab - 1)}};
  if (dice.one_in(7)) request.output.prompt_logprobs = 1;
  if (dice.one_in(10)) request.output.context_logits = true;
  if (dice.one_in(10)) request.output.generation_logits = true;
  if (dice.one_in(7)) {
    request.make_constraint = [independent = request.prompt.size() % 3 != 0] {
      return std::make_unique<ThirdsConstraint>(independent);
    };
    if (request.prompt.size() % 4 == 0) {
      request.make_constraint = [] { return std::make_unique<SlowConstraint>(); };
    }
  }
  if (dice.one_in(12)) {
    request.logits_processor = [](const LogitsView& view) {
      view.logits[(view.tokens.back() + view.tokens.size()) % kTinyVocab] += 3;
    };
  }
  return request;
}

constexpr Token kSpoiledToken = kTinyVocab - 1;

// A request that reads that token, in its prompt or as its first output, or else never does.
void set_spoiling(Request& request, bool spoils, Dice& dice) {
  std::ranges::replace(request.prompt, kSpoiledToken, 0);
  if (!spoils) return request.sampling.bad_sequences.push_back({kSpoiledToken});
  if (dice.one_in(2)) {
    // Within the narrowest window of the last token.
    const int last = static_cast<int>(request.prompt.size()) - 1;
    request.prompt[std::max(last - dice.between(0, 2), 0)] = kSpoiledToken;
    return;
  }
  request.sampling.bias = {{kSpoiledToken, 100.0F}};
  request.stop = {.max_tokens = 9};
  request.make_constraint = nullptr;
}

void turn_on_speed_features(EngineConfig& config, TestHooks& hooks, int round, Dice& dice) {
  config.steps_in_flight = 1 + round % 4;
  config.max_batch_size = dice.between(2, 9);
  config.max_num_tokens = dice.between(5, 70);
  config.stream_interval = dice.between(1, 3);
  config.force_async_readback = dice.one_in(3);
  config.graphs = {.enabled = !dice.one_in(4), .max_tokens = dice.between(4, 64)};
  config.scheduler = {.capacity = static_cast<CapacityPolicy>(round % 5 % 3),
                      .chunking = static_cast<ChunkingPolicy>(dice.between(0, 2)),
                      .queue = QueuePolicy::kPriority};
  KvCacheConfig& cache = config.kv_cache;
  cache.tokens_per_block = 4 << dice.between(0, 2);
  cache.max_tokens = dice.between(80, 160);
  cache.block_reuse = !dice.one_in(6);
  cache.partial_reuse = !dice.one_in(4);
  if (cache.block_reuse && dice.one_in(2)) cache.host_cache_bytes = dice.between(40, 400) * 1024;
  hooks.adjust_profile = [round](DeviceProfile& profile) {
    profile.tile_rows = 2 + round % 3;
    profile.wave_rows = 8;
  };
  config.scheduler.pacing = round % 3 == 2;
  hooks.graphs_on_cpu = true;
  hooks.poison = true;
  hooks.deliver_plan = [](const StepPlan& plan) { return from_wire<StepPlan>(to_wire(plan)); };
}

std::vector<float> flatten(const std::vector<PositionLogprobs>& positions) {
  std::vector<float> numbers;
  for (const PositionLogprobs& position : positions) {
    numbers.insert(numbers.end(),
                   {position.chosen.logprob, static_cast<float>(position.chosen.rank)});
    for (const TokenLogprob& top : position.top) {
      numbers.insert(numbers.end(), {top.logprob, static_cast<float>(top.token)});
    }
  }
  return numbers;
}

template <class T>
void expect_same(const std::vector<T>& actual, std::vector<T> expected, bool cut_short) {
  if (cut_short && actual.size() < expected.size()) expected.resize(actual.size());
  EXPECT_EQ(actual, expected);
}

void expect_exact(const Answer& actual, const Answer& alone) {
  for (const auto& [index, choice] : actual.choices) {
    const ChoiceOutput& expected = alone.choices.at(index);
    const bool cancelled = choice.finish_reason == FinishReason::kCancelled;
    expect_same(choice.tokens, expected.tokens, cancelled);
    expect_same(flatten(choice.logprobs), flatten(expected.logprobs), cancelled);
    expect_same(choice.logits, expected.logits, cancelled);
    expect_same(choice.routed_experts, expected.routed_experts, cancelled);
    expect_same(choice.layer_outputs, expected.layer_outputs, cancelled);
    EXPECT_TRUE(cancelled || choice.finish_reason == expected.finish_reason);
  }
  const bool unanswered = actual.tokens().empty();
  expect_same(flatten(actual.prompt_logprobs), flatten(alone.prompt_logprobs), unanswered);
  expect_same(actual.context_logits, alone.context_logits, unanswered);
}

// Returns how many tokens it checked.
int expect_close(const Answer& actual, const Request& request, EngineCore& cold) {
  int checked = 0;
  for (const auto& [index, choice] : actual.choices) {
    if (choice.tokens.empty()) continue;
    Request forced{.prompt = request.prompt,
                   .stop = {.max_tokens = 1},
                   .output = {.prompt_logprobs = 0, .context_logits = true},
                   .adapter = request.adapter};
    forced.prompt.insert(forced.prompt.end(), choice.tokens.begin(), choice.tokens.end());
    const Answer teacher = answer_of(cold, forced);
    for (std::size_t i = 0; i < actual.prompt_logprobs.size(); ++i) {
      EXPECT_NEAR(actual.prompt_logprobs[i].chosen.logprob,
                  teacher.prompt_logprobs[i].chosen.logprob, kGpuBound);
    }
    for (std::size_t i = 0; i < choice.tokens.size(); ++i, ++checked) {
      const std::size_t position = request.prompt.size() + i;
      const std::ptrdiff_t vocab = std::ssize(teacher.context_logits) / std::ssize(forced.prompt);
      const auto row = teacher.context_logits.begin() + std::ptrdiff_t(position - 1) * vocab;
      std::vector<float> logits(row, row + vocab);
      if (request.logits_processor) {
        request.logits_processor({0, index, std::span(forced.prompt).first(position), logits});
      }
      double mass = 0;
      for (const float logit : logits) mass += std::exp(logit);
      EXPECT_NEAR(choice.logprobs[i].chosen.logprob, logits[choice.tokens[i]] - std::log(mass),
                  kGpuBound);
    }
  }
  return checked;
}

class MixTest : public EngineFixture {
 protected:
  void SetUp() override {
    EngineFixture::SetUp();
    if (IsSkipped() || !on_gpu()) return;
    try {
      open_cuda_device(/*deterministic=*/true);
    } catch (const InvalidArgument&) {
      can_be_exact_ = false;
    }
  }

  // Without a method, half the rounds have the scripted drafter.
  void run_round(int round, DraftMethod method = DraftMethod::kNone, bool adapted = false) {
    if (on_gpu() && (variant_ == nullptr || !variant_->only_exact))
      run_round_as(/*exact=*/false, round, method, adapted);
    if (can_be_exact_) run_round_as(/*exact=*/true, round, method, adapted);
  }
  void run_round_as(bool exact, int round, DraftMethod method, bool adapted);
  SpeculationConfig random_speculation(DraftMethod method, const std::vector<Token>& script,
                                       Dice& dice) const;

  TinyModel head_{R"({"num_hidden_layers": 1, "draft_vocab_size": 150})"};
  bool can_be_exact_ = true;
  ParallelConfig sizes_;                 // of the next round
  const MixVariant* variant_ = nullptr;  // likewise; otherwise the round's number picks the model
  bool spoils_ = false;                  // every fourth request meets NaN
  bool q4_ = false;                      // the model has 4-bit weights
  std::set<std::string> q4_formats_;
  int failed_for_nan_ = 0;
  Statistics seen_;
  Statistics hybrids_[2];               // Mamba-2, then GDN
  std::atomic<int> policies_used_ = 0;  // a bit for each of `Scheduler::PolicyCounts`
  std::set<MixModel> fp8_models_;       // that have multiplied in FP8
  int cancelled_ = 0;
  int resumed_replies_ = 0;
  int adapted_after_a_hit_ = 0;
  int adapted_preemptions_ = 0;
  int adapted_drafts_ = 0;  // accepted
  int adapters_brought_back_ = 0;
  std::int64_t added_tokens_ = 0;  // generated
  int read_trainable_rows_ = 0;
  int tokens_checked_ = 0;
  int layers_after_a_hit_ = 0;
  int routed_after_a_hit_ = 0;
  int routed_after_a_preemption_ = 0;
  int choices_ = 0;
  int choices_as_alone_ = 0;
};
TM_TEST_ON_EACH_DEVICE(MixTest);

// Random heads guess right only now and then, through the noise that they share with the target.
SpeculationConfig MixTest::random_speculation(DraftMethod method, const std::vector<Token>& script,
                                              Dice& dice) const {
  SpeculationConfig config{.method = method, .max_drafts = dice.between(1, 5)};
  if (!dice.one_in(5)) config.schedule = {{3, config.max_drafts}, {dice.between(4, 9), 1}};
  config.ngram = {.max_size = dice.between(1, 4), .oldest = dice.one_in(2)};
  if (method == DraftMethod::kDraftModel) config.model = small_config().model;
  if (method == DraftMethod::kEagle3) {
    config.model = head_.path();
    config.eagle3_layers = {0, dice.between(0, 1)};
  }
  if (method != DraftMethod::kUser) return config;
  config.drafter = [script](std::span<DraftView> views) {
    for (DraftView& view : views) {
      Token token = view.tokens.back();
      for (int i = 0; i < view.max_drafts && token >= 0; ++i) {
        token = script[FollowScript::entry(static_cast<int>(view.tokens.size()) - 1 + i, token)];
        if (token >= 0) view.drafts.push_back(token);
      }
    }
  };
  return config;
}

void MixTest::run_round_as(bool exact, int round, DraftMethod method, bool adapted) {
  SCOPED_TRACE(exact ? "exact" : "close");
  Dice dice(round);
  EngineConfig config = small_config();
  TestHooks hooks;
  config.deterministic = exact;
  if (exact && dice.one_in(4)) config.dtype = Precision::kBFloat16;
  if (dice.one_in(3)) config.kv_cache.max_attention_window = {dice.between(3, 20)};
  if (dice.one_in(4)) config.kv_cache.max_attention_window = {2048, dice.between(3, 20)};
  if (round % 3 == 0) add_recurrent_layer(hooks);
  if (spoils_) spoil_token(hooks, kSpoiledToken);
  MixModel model = mix_model(round, method == DraftMethod::kMtp);
  if (variant_ != nullptr) {
    model = variant_->choices_key != nullptr ? MixModel::kMoe : MixModel::kLlama;
    config.model_spec = variant_->model_spec;
    config.record_layers = exact && round % 3 == 1;
  }
  const bool experts = model >= MixModel::kMoe;
  const bool hybrid = model == MixModel::kMamba2 || model == MixModel::kGdn;
  if (hybrid && exact && round % 4 == 0) config.kv_cache.recurrent_dtype = Precision::kBFloat16;
  std::string overrides =
      variant_ != nullptr ? variant_->all_overrides(exact) : mix_overrides(model, exact);
  const bool fp8 = exact && !q4_ && (round % 7 == 3 || round % 5 == 1 || round % 10 == 3);
  if (fp8) {
    if (!on_gpu()) hooks.open_device = [] { return open_cpu_device(1, {.fp8 = true}); };
    config.kv_cache.dtype = KvCacheType::kFp8;
    config.quantization = Quantization::kFp8;  // by rows, unless it has static scales
    if (round % 3 == 2)
      overrides += R"(, "quantization_config": {"quant_method": "modelopt", "quant_algo": "FP8"})";
  }
  if (q4_) {
    overrides += mix_q4_overrides(round);
  }
  config.scheduler.queue = QueuePolicy::kPriority;
  config.parallel = sizes_;
  if (!experts) config.parallel.experts.reset();
  if (model <= MixModel::kStableLm && sizes_.pipeline == 3) {
    overrides += R"(, "num_hidden_layers": 3)";
  } else {
    config.parallel.pipeline = std::min(sizes_.pipeline, 2);
  }
  config.config_overrides = "{" + overrides + "}";
  // Sharing a layer changes the order of its sums, and a pipeline changes nothing.
  EngineConfig plain = config;
  plain.parallel.pipeline = 1;
  plain.max_batch_size = 1;
  plain.steps_in_flight = 1;
  plain.graphs.enabled = false;
  plain.kv_cache.block_reuse = false;
  ThreadedEngine cold_ranks(plain, hooks);
  EngineCore& cold = cold_ranks.core();
  // A dry run is on a plain CPU, which dequantises.
  if (fp8 && cold.info().weight_bytes < dry_load_whole_model(plain).weight_bytes)
    fp8_models_.insert(model);
  if (q4_) {
    EngineConfig wide = plain;
    wide.config_overrides.insert(wide.config_overrides.size() - 1,
                                 R"(, "quantization_config": null)");
    EXPECT_LT(dry_load_whole_model(plain).weight_bytes, dry_load_whole_model(wide).weight_bytes);
    q4_formats_.insert(cold.info().quantization);
  }

  std::vector<AdapterRef> adapters;
  if (adapted) {
    const ModelInfo about = dry_load_whole_model(plain);
    adapters = variant_ != nullptr ? mix_adapters(about) : mix_adapters(model);
    adapters[0].weights = with_trainable_rows(*adapters[0].weights, about);
    adapters[2].weights = with_own_tables(*adapters[2].weights, about, kAddedTokens);
  }
  std::vector<Request> requests;
  std::vector<Answer> alone;
  std::vector<Token> script;
  for (int i = 0; i < kRequests; ++i) {
    Request& request = requests.emplace_back(random_request(dice));
    if (adapted) request.stop.max_tokens = 24;  // long enough to outgrow the pool
    if (adapted && i % 4 != 1) request.adapter = adapters[i / 4 % 3];
    if (request.adapter && i / 4 == 2) {
      request.prompt.push_back(kTinyVocab + i % kAddedTokens);
      request.sampling.bias.emplace_back(kTinyVocab + 1, 3.0F);
    }
    if (method == DraftMethod::kNGram && i >= 11 && !spoils_)
      request = requests[i - 11];  // for its pool
    request.output.routed_experts = experts && i % 4 != 0;
    if (spoils_) set_spoiling(request, i % 4 == 2, dice);
    add_to_script(script, request.prompt, alone.emplace_back(answer_of(cold, request)).tokens(), 4);
  }
  turn_on_speed_features(config, hooks, round, dice);
  if (variant_ != nullptr) {  // it has too few rounds to leave these to chance
    config.kv_cache.block_reuse = config.graphs.enabled = true;
    if (!adapted) config.kv_cache.max_tokens = 800;
  }
  hooks.after_commit = [this, paces = config.scheduler.pacing](const Scheduler& scheduler) {
    scheduler.audit();
    const auto [under_load, beside_streams, trimmed] = scheduler.policy_counts();
    EXPECT_TRUE(paces || under_load + beside_streams == 0);
    policies_used_ |=
        (under_load > 0 ? 1 : 0) | (beside_streams > 0 ? 2 : 0) | (trimmed > 0 ? 4 : 0);
  };
  if (method != DraftMethod::kNone) {
    config.speculation = random_speculation(method, script, dice);
  } else if (dice.one_in(2) || (hybrid && round < 14)) {
    add_scripted_drafter(hooks, script, dice.between(1, 5), dice.between(0, 1));
  }
  if (adapted) config.lora.max_device_adapters = round % 3 == 0 ? 1 : 2;
  // Few sequences share so few adapters, so only a small pool makes them preempt each other.
  if (adapted && round % 5 != 0) {
    config.scheduler.capacity = CapacityPolicy::kMaxUtilization;
    config.max_batch_size = 8;
    config.kv_cache.max_tokens = 80;
  }
  ThreadedEngine ranks(config, hooks);
  EngineCore& engine = ranks.core();

  std::vector<Answer> answers(requests.size());
  const bool recurrent = hybrid || round % 3 == 0;
  std::map<std::size_t, int> reply_ends;  // by second turn
  std::size_t submitted = 0;
  for (std::size_t ended = 0; ended < requests.size();) {
    if (submitted < requests.size() && (submitted == ended || dice.one_in(2))) {
      const std::size_t last = std::min(submitted + dice.between(1, 6), requests.size());
      engine.submit({&requests[submitted], &requests[last - 1] + 1});
      submitted = last;
      if (dice.one_in(2)) engine.mailbox().cancel({RequestId(dice.between(1, int(submitted)))});
    }
    const std::vector<Response> responses = engine.mailbox().await(std::nullopt, kDeadline);
    ASSERT_FALSE(responses.empty());
    for (const Response& response : responses) {
      answers[response.request - 1].add(response);
      if (!response.is_final) continue;
      ++ended;
      // Some chats go on, with the reply kept, while the others still run.
      Request turn = requests[response.request - 1];
      const std::vector<Token> reply = answers[response.request - 1].tokens();
      if (!recurrent || submitted < kRequests || requests.size() == kRequests + 4) continue;
      if (alone[response.request - 1].error) continue;
      if (reply.empty() || turn.prompt.size() + reply.size() > 52) continue;
      turn.prompt.insert(turn.prompt.end(), reply.begin(), reply.end());
      reply_ends.emplace(requests.size(), static_cast<int>(turn.prompt.size()) - 1);
      turn.prompt.insert(turn.prompt.end(), {1, 2, 3});
      alone.push_back(answer_of(cold, requests.emplace_back(std::move(turn))));
      answers.emplace_back();
    }
  }

  for (std::size_t i = 0; i < requests.size(); ++i) {
    SCOPED_TRACE(testing::Message() << "request " << i);
    if (spoils_ && i < kRequests && i % 4 == 2) {
      EXPECT_THAT(alone[i].error.value_or(""), testing::HasSubstr("logits hold NaN"));
      if (answers[i].error) {  // unless it was cancelled first
        EXPECT_EQ(answers[i].error, alone[i].error);
        ++failed_for_nan_;
      }
      for (const auto& [index, choice] : answers[i].choices) {
        EXPECT_EQ(choice.finish_reason, FinishReason::kCancelled);
        EXPECT_LE(choice.tokens.size(), 1);
      }
      continue;
    }
    ASSERT_EQ(answers[i].error, std::nullopt);
    ASSERT_EQ(answers[i].choices.size(), requests[i].n);
    if (!exact) {
      tokens_checked_ += expect_close(answers[i], requests[i], cold);
    } else {
      expect_exact(answers[i], alone[i]);
      tokens_checked_ += answers[i].metrics.generated_tokens;
    }
    if (requests[i].adapter) {
      adapted_after_a_hit_ += answers[i].metrics.cached_tokens > 0 ? 1 : 0;
      adapted_preemptions_ += answers[i].metrics.preemptions;
      adapted_drafts_ += answers[i].metrics.accepted_drafts;
      const bool trainable = requests[i].adapter->id == adapters[0].id;
      read_trainable_rows_ += trainable && std::ranges::min(requests[i].prompt) < 6 ? 1 : 0;
    }
    for (const auto& [index, choice] : answers[i].choices) {
      ++(choice.finish_reason == FinishReason::kCancelled ? cancelled_ : choices_);
      if (choice.tokens == alone[i].tokens(index)) ++choices_as_alone_;
      const auto added =
          std::ranges::count_if(choice.tokens, [](Token t) { return t >= kTinyVocab; });
      EXPECT_TRUE(added == 0 || (requests[i].adapter && requests[i].adapter->id == adapters[2].id));
      added_tokens_ += added;
      layers_after_a_hit_ +=
          !choice.layer_outputs.empty() && answers[i].metrics.cached_tokens > 0 ? 1 : 0;
      if (!requests[i].output.routed_experts || choice.tokens.empty()) continue;
      EXPECT_EQ(choice.routed_experts.size(),
                (requests[i].prompt.size() + choice.tokens.size() - 1) *
                    engine.info().expert_layers * engine.info().experts_per_token);
      routed_after_a_hit_ += answers[i].metrics.cached_tokens > 0 ? 1 : 0;
      routed_after_a_preemption_ += answers[i].metrics.preemptions;
    }
  }
  for (const auto& [turn, position] : reply_ends) {
    resumed_replies_ += hybrid && answers[turn].metrics.cached_tokens == position ? 1 : 0;
  }
  engine.audit();
  for (const AdapterStatus& adapter : engine.adapters()) {
    adapters_brought_back_ += adapter.uploads > 1 ? 1 : 0;
  }
  const Statistics stats = engine.mailbox().statistics();
  seen_.steps += stats.steps;
  seen_.graph_steps += stats.graph_steps;
  seen_.cached_tokens += stats.cached_tokens;
  seen_.preemptions += stats.preemptions;
  seen_.drafted_tokens += stats.drafted_tokens;
  seen_.accepted_drafts += stats.accepted_drafts;
  seen_.kv_cache.evicted_blocks += stats.kv_cache.evicted_blocks;
  seen_.kv_cache.onboarded_blocks += stats.kv_cache.onboarded_blocks;
  if (!hybrid) return;
  Statistics& own = hybrids_[model == MixModel::kGdn ? 1 : 0];
  own.cached_tokens += stats.cached_tokens;
  own.accepted_drafts += stats.accepted_drafts;
}

TEST_P(MixTest, EachRequestEqualsItsRunAlone) {
  for (int round = 0; round < 30 && !HasFailure(); ++round) {
    SCOPED_TRACE(testing::Message() << "round " << round);
    run_round(round);
  }
  EXPECT_GT(tokens_checked_, 3000);
  // Log-probabilities cannot show a wrong draw. On a GPU a near-tie may change a few.
  EXPECT_GE(choices_as_alone_, choices_ * 9 / 10);
  EXPECT_GT(cancelled_, 0);
  EXPECT_GT(seen_.graph_steps, 0);
  EXPECT_LT(seen_.graph_steps, seen_.steps);
  EXPECT_GT(seen_.cached_tokens, 0);
  EXPECT_GT(seen_.preemptions, 0);
  EXPECT_EQ(policies_used_, 7);
  if (can_be_exact_) {
    using enum MixModel;
    EXPECT_THAT(fp8_models_, testing::IsSupersetOf({kLlama, kMamba2, kGdn, kMoe, kMla}));
  }
  EXPECT_GT(resumed_replies_, 0);
  EXPECT_GT(routed_after_a_hit_, 0);
  EXPECT_GT(routed_after_a_preemption_, 0);
  EXPECT_GT(seen_.accepted_drafts, 0);
  EXPECT_LT(seen_.accepted_drafts, seen_.drafted_tokens);
  EXPECT_GT(seen_.kv_cache.evicted_blocks, 0);
  EXPECT_GT(seen_.kv_cache.onboarded_blocks, 0);
  for (const Statistics& hybrid : hybrids_) {
    EXPECT_GT(hybrid.cached_tokens, 0);
    EXPECT_GT(hybrid.accepted_drafts, 0);
  }
}

TEST_P(MixTest, NoDrafterChangesAnAnswer) {
  for (const DraftMethod method : {DraftMethod::kNGram, DraftMethod::kEagle3, DraftMethod::kMtp,
                                   DraftMethod::kDraftModel, DraftMethod::kUser}) {
    SCOPED_TRACE(testing::Message() << "method " << static_cast<int>(method));
    seen_ = {.preemptions = seen_.preemptions};  // too few rounds have any to expect them of each
    const int first = 100 * static_cast<int>(method);
    for (int round = first; round < first + 5 && !HasFailure(); ++round) {
      SCOPED_TRACE(testing::Message() << "round " << round);
      run_round(round, method);
    }
    EXPECT_GT(seen_.accepted_drafts, 0);
    EXPECT_LT(seen_.accepted_drafts, seen_.drafted_tokens);
    EXPECT_GT(seen_.cached_tokens, 0);
    EXPECT_GT(seen_.graph_steps, 0);
  }
  EXPECT_GT(seen_.preemptions, 0);
  EXPECT_GE(choices_as_alone_, choices_ * 9 / 10);
}

TEST_P(MixTest, EachRequestKeepsItsAdapterWithRoomForOneOrTwo) {
  constexpr std::array kMethods{DraftMethod::kNone, DraftMethod::kNGram,      DraftMethod::kEagle3,
                                DraftMethod::kMtp,  DraftMethod::kDraftModel, DraftMethod::kUser};
  for (int round = 200; round < 218 && !HasFailure(); ++round) {
    SCOPED_TRACE(testing::Message() << "round " << round);
    run_round(round, kMethods[round % kMethods.size()], /*adapted=*/true);
  }
  EXPECT_GT(cancelled_, 0);
  EXPECT_GT(seen_.graph_steps, 0);
  EXPECT_GT(adapted_after_a_hit_, 0);
  EXPECT_GT(adapted_preemptions_, 0);
  EXPECT_GT(adapted_drafts_, 0);
  EXPECT_GT(adapters_brought_back_, 0);
  EXPECT_GT(added_tokens_, 0);
  EXPECT_GT(read_trainable_rows_, 0);
}

TEST_P(MixTest, EachVariantOfALayerTakesEveryFeature) {
#ifdef __SANITIZE_THREAD__
  GTEST_SKIP() << "the variants start no threads of their own, and would take minutes";
#endif
  constexpr std::array kMethods{DraftMethod::kNGram, DraftMethod::kEagle3,
                                DraftMethod::kDraftModel};
  int round = 800;
  for (const MixVariant& variant : kMixVariants) {
    SCOPED_TRACE(variant.overrides);
    if (variant.only_exact && !can_be_exact_) continue;
    variant_ = &variant;
    seen_ = {};
    // A sanitizer gets only the first of a variant's rounds.
    for (const int first = round; round < first + (kSanitized ? 1 : 3) && !HasFailure(); ++round) {
      SCOPED_TRACE(testing::Message() << "round " << round);
      const int turn = round - first;
      sizes_ =
          turn == 2 && !on_gpu() ? ParallelConfig{.tensor = 2, .pipeline = 2} : ParallelConfig{};
      run_round(round, turn == 1 ? kMethods[first / 3 % 3] : DraftMethod::kUser,
                /*adapted=*/turn != 1);
    }
    if (kSanitized) continue;
    EXPECT_GT(seen_.cached_tokens, 0);
    EXPECT_GT(seen_.graph_steps, 0);
    EXPECT_GT(seen_.accepted_drafts, 0);
  }
  if (kSanitized) return;
  EXPECT_GT(adapted_after_a_hit_, 0);
  EXPECT_GT(adapted_preemptions_, 0);
  EXPECT_TRUE(!can_be_exact_ || layers_after_a_hit_ > 0);
}

TEST_P(MixTest, NanEndsItsOwnRequestAndHarmsNoOther) {
  constexpr std::array kMethods{DraftMethod::kNone, DraftMethod::kNGram,      DraftMethod::kEagle3,
                                DraftMethod::kMtp,  DraftMethod::kDraftModel, DraftMethod::kUser};
  spoils_ = true;
  for (int round = 300; round < (kSanitized ? 301 : 307) && !HasFailure(); ++round) {
    SCOPED_TRACE(testing::Message() << "round " << round);
    sizes_.pipeline = round == 305 && !on_gpu() ? 2 : 1;
    run_round(round, kMethods[round % kMethods.size()], /*adapted=*/round % 4 == 0);
  }
  if (kSanitized) return;
  EXPECT_GT(failed_for_nan_, 4);
  EXPECT_GT(tokens_checked_, 100);
  EXPECT_GT(seen_.cached_tokens, 0);
}

TEST_P(MixTest, FourBitWeightsGoWithEveryFeature) {
  constexpr std::array kMethods{DraftMethod::kNone, DraftMethod::kNGram, DraftMethod::kEagle3,
                                DraftMethod::kDraftModel, DraftMethod::kMtp};
  q4_ = true;
  for (int round = 800; round < (kSanitized ? 801 : 808) && !HasFailure(); ++round) {
    SCOPED_TRACE(testing::Message() << "round " << round);
    sizes_ = {};
    if (round % 3 == 0 && !on_gpu()) sizes_ = {.tensor = 2, .pipeline = 1 + round % 2};
    run_round(round, kMethods[round % kMethods.size()], /*adapted=*/round % 3 != 1);
  }
  if (kSanitized) return;
  EXPECT_THAT(q4_formats_, testing::ElementsAre("awq", "gptq", "mxfp4", "nvfp4"));
  EXPECT_GT(seen_.graph_steps, 0);
  EXPECT_GT(seen_.accepted_drafts, 0);
  EXPECT_GT(adapted_after_a_hit_, 0);
  EXPECT_GT(routed_after_a_hit_, 0);
}

TEST_P(MixTest, RanksChangeNoAnswer) {
  if (on_gpu()) GTEST_SKIP() << "on a GPU each rank is a process: see test_parallel.py";
  constexpr std::array kMethods{DraftMethod::kNone,  DraftMethod::kMtp,
                                DraftMethod::kUser,  DraftMethod::kEagle3,
                                DraftMethod::kNGram, DraftMethod::kDraftModel};
  const std::array<ParallelConfig, 5> sizes{{{.pipeline = 3},
                                             {.tensor = 2},
                                             {.pipeline = 2},
                                             {.tensor = 2, .pipeline = 2, .experts = 2},
                                             {.tensor = 2, .pipeline = 3}}};
  // A sanitizer makes a round twenty times as slow, so it gets two, both with four ranks.
  for (int round = kSanitized ? 708 : 700; round < 710 && !HasFailure(); ++round) {
    SCOPED_TRACE(testing::Message() << "round " << round);
    sizes_ = sizes[round % sizes.size()];
    run_round(round, kMethods[round % kMethods.size()], /*adapted=*/round % 4 != 3);
  }
  if (kSanitized) return;
  // Those rounds all have drafts or a pipeline, beside which no batch is trimmed.
  sizes_ = {.tensor = 2};
  run_round(726, DraftMethod::kNone, /*adapted=*/true);
  EXPECT_GT(cancelled_, 0);
  EXPECT_GT(seen_.graph_steps, 0);
  EXPECT_GT(seen_.kv_cache.onboarded_blocks, 0);
  EXPECT_GT(routed_after_a_hit_, 0);
  EXPECT_GT(adapted_after_a_hit_, 0);
  EXPECT_GT(adapted_preemptions_, 0);
  EXPECT_GT(adapted_drafts_, 0);
  EXPECT_GT(adapters_brought_back_, 0);
  EXPECT_GT(added_tokens_, 0);
  EXPECT_GT(read_trainable_rows_, 0);
}

}  // namespace
}  // namespace tokenmill

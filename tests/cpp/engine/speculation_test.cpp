#include <algorithm>

#include "engine_fixture.h"
#include "scheduler/policies/draft_policy.h"

namespace tokenmill {
namespace {

class SpeculationTest : public EngineFixture {
 protected:
  // Always `drafts` of them, and a record of each.
  EngineConfig drafting(DraftMethod method, int drafts) const {
    EngineConfig config = small_config();
    config.speculation = {.method = method, .max_drafts = drafts, .schedule = {{8, drafts}}};
    config.iteration_stats_size = 4096;
    config.request_stats = true;
    return config;
  }

  // The drafts in the first step after a prompt, whose first output is made to be `first`.
  static std::vector<Token> first_drafts(EngineCore& engine, std::vector<Token> prompt, Token first,
                                         const char* salt = "") {
    engine.mailbox().take_iteration_stats(Timeout(0));
    answer_of(engine, {.prompt = std::move(prompt),
                       .sampling = {.bias = {{first, 100.0F}}},
                       .stop = {.max_tokens = 8},
                       .cache = {.salt = salt}});
    for (const IterationStats& step : engine.mailbox().take_iteration_stats(Timeout(0))) {
      if (step.generating_sequences > 0) return step.requests.at(0).drafts;
    }
    ADD_FAILURE() << "it never generated";
    return {};
  }
};
TM_TEST_ON_EACH_DEVICE(SpeculationTest);

using Drafts = std::vector<Token>;

TEST_P(SpeculationTest, NGramFollowsTheLongestMatch) {
  const std::vector<Token> prompt{9, 10, 11, 12, 2, 9, 20, 21, 22, 1, 2,
                                  9, 30, 31, 32, 2, 9, 40, 41, 42, 1, 2};
  const auto drafts_under = [&](const NGramConfig& ngram) {
    EngineConfig config = drafting(DraftMethod::kNGram, 3);
    config.speculation.ngram = ngram;
    EngineCore engine(config);
    return first_drafts(engine, prompt, 9);
  };
  EXPECT_EQ(drafts_under({.max_size = 1}), (Drafts{10, 11, 12}));
  EXPECT_EQ(drafts_under({.max_size = 2}), (Drafts{20, 21, 22}));
  EXPECT_EQ(drafts_under({.max_size = 2, .oldest = false}), (Drafts{40, 41, 42}));
  EXPECT_EQ(drafts_under({.max_size = 32}), (Drafts{30, 31, 32}));

  EngineCore engine(drafting(DraftMethod::kNGram, 5));
  EXPECT_EQ(first_drafts(engine, {3, 4, 5}, 6), Drafts{});
  EXPECT_EQ(first_drafts(engine, {7, 8}, 7), (Drafts{8, 7, 8, 7, 8}));
}

TEST_P(SpeculationTest, ThePoolNeverCrossesASalt) {
  EngineConfig config = drafting(DraftMethod::kNGram, 3);
  EngineCore engine(config);
  first_drafts(engine, {50, 51, 52, 53, 54}, 55, "p");
  EXPECT_EQ(first_drafts(engine, {50}, 51, "q"), Drafts{});
  EXPECT_EQ(first_drafts(engine, {50}, 51), Drafts{});
  EXPECT_EQ(first_drafts(engine, {50}, 51, "p"), (Drafts{52, 53, 54}));

  config.speculation.ngram.shared = false;
  EngineCore alone(config);
  first_drafts(alone, {50, 51, 52, 53, 54}, 55);
  EXPECT_EQ(first_drafts(alone, {50}, 51), Drafts{});
}

TEST_P(SpeculationTest, ThePoolForgetsItsOldestTokens) {
  EngineCore engine(drafting(DraftMethod::kNGram, 3));
  first_drafts(engine, {50, 51, 52, 53, 54}, 55);
  // More than two turns of the ring, from a prompt that is cached after the first time.
  const Request filler{
      .prompt = std::vector<Token>(126, 1), .stop = {.max_tokens = 1}, .cache = {.salt = "filler"}};
  for (const RequestId id : engine.submit(std::vector(2 * PoolEntry::kCapacity / 126, filler))) {
    await_answer(engine, id);
  }
  first_drafts(engine, {60, 61, 62, 63, 64}, 65);
  EXPECT_EQ(first_drafts(engine, {50}, 51), Drafts{});
  EXPECT_EQ(first_drafts(engine, {60}, 61), (Drafts{62, 63, 64}));
}

// Dummy weights depend only on their names, so the draft model is the target. It can be wrong only
// through its cache, its positions or its noise, or on a GPU at a near-tie.
TEST_P(SpeculationTest, AModelThatDraftsForItselfIsRight) {
  EngineConfig config = drafting(DraftMethod::kDraftModel, 4);
  config.speculation.model = config.model;
  config.max_num_tokens = 24;
  EngineCore engine(config);
  int cached = 0;
  for (const float temperature : {0.0F, 1.0F, 0.5F}) {
    const Request request{.prompt = tiny_prompt(45),
                          .sampling = {.temperature = temperature, .seed = 3},
                          .stop = {.max_tokens = 61},
                          .n = 2};
    const RequestMetrics metrics = answer_of(engine, request).metrics;
    EXPECT_GE(metrics.drafted_tokens, 2 * 48);
    EXPECT_GE(metrics.accepted_drafts, metrics.drafted_tokens * (on_gpu() ? 0.85 : 1));
    cached += metrics.cached_tokens;
  }
  EXPECT_GT(cached, 80);
}

TEST_P(SpeculationTest, DraftsStayWithinBothModelsPositions) {
  const TinyModel brief(R"({"max_position_embeddings": 64})");
  EngineConfig config = drafting(DraftMethod::kDraftModel, 4);
  config.speculation.model = brief.path();
  config.max_seq_len = 256;
  EngineCore engine(config, {.poison = true});
  config.speculation = {};
  EngineCore plain(config);
  for (const auto& [length, drafts] : {std::pair{60, 4}, {65, 0}, {254, 0}}) {
    const Request request{.prompt = tiny_prompt(length), .stop = {.max_tokens = 20}};
    const Answer answer = answer_of(engine, request);
    EXPECT_EQ(answer.tokens().size(), std::min(20, 256 - length));
    if (on_gpu()) continue;
    EXPECT_EQ(answer.metrics.drafted_tokens, drafts);
    EXPECT_EQ(answer.tokens(), answer_of(plain, request).tokens());
  }
}

TEST_P(SpeculationTest, ADrafterThatFailsEndsOnlyItsRequests) {
  EngineConfig config = drafting(DraftMethod::kUser, 2);
  config.speculation.drafter = [](std::span<DraftView> views) {
    for (DraftView& view : views) {
      if (view.tokens[0] == 2) throw std::runtime_error("no idea");
      view.drafts.assign(40, view.tokens[0] == 1 ? kTinyVocab : 0);
    }
  };
  EngineCore engine(config);
  const std::vector<RequestId> ids = engine.submit({{.prompt = {1}}, {.prompt = {3}}});
  EXPECT_EQ(
      await_answer(engine, ids[0]).error,
      "the drafter failed: it gave token id 211; the model's vocabulary has ids from 0 to 210");
  EXPECT_EQ(await_answer(engine, ids[1]).tokens().size(), 32);
  EXPECT_EQ(answer_of(engine, {.prompt = {2}}).error, "the drafter failed: no idea");
  EXPECT_EQ(answer_of(engine, {.prompt = {3}}).tokens().size(), 32);
}

TEST(DraftPolicy, FollowsItsSchedule) {
  DraftPolicy policy(4, {.schedule = {{2, 4}, {8, 1}}});
  EXPECT_EQ(policy.next_length(2, 9), 4);
  EXPECT_EQ(policy.next_length(2, 3), 3);
  EXPECT_EQ(policy.next_length(3, 9), 1);
  EXPECT_EQ(policy.next_length(9, 9), 0);
}

TEST(DraftPolicy, FollowsLoadAndAcceptanceDownToZeroAndBack) {
  DraftPolicy policy(3, {.costs = StepCosts{.balance_rows = 200, .draft = 0.06}});
  const auto mean_length = [&](int sequences, bool right) {
    constexpr int kSteps = 2000;
    double sum = 0;
    for (int step = 0; step < kSteps; ++step) {
      const int length = policy.next_length(sequences, 15);
      for (int i = 0; i < sequences; ++i) policy.observe(length, right ? length : 0);
      sum += length;
    }
    return sum / kSteps;
  };
  EXPECT_EQ(mean_length(1, true), 3);
  EXPECT_LT(mean_length(1, false), 0.5);  // which costs 3%
  EXPECT_GT(mean_length(1, true), 2.9);
  EXPECT_LT(mean_length(64, false), 0.1);
  EXPECT_GT(mean_length(64, true), 2.5);
  EXPECT_EQ(mean_length(1024, true), 0);
}

}  // namespace
}  // namespace tokenmill

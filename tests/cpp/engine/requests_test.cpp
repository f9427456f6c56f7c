#include <gmock/gmock.h>

#include <cmath>
#include <set>
#include <thread>

#include "engine_fixture.h"

namespace tokenmill {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

class RequestsTest : public EngineFixture {};
TM_TEST_ON_EACH_DEVICE(RequestsTest);

TEST_P(RequestsTest, ABadRequestIsRefusedByNameBesideALiveOne) {
  EngineConfig config = small_config();
  config.kv_cache.max_tokens = 32;
  EngineCore engine(config);
  const Request good{.prompt = tiny_prompt(5), .stop = {.max_tokens = 20}};
  const RequestId live = engine.submit({good}).front();
  const std::vector<Token> ok{1};
  SamplingParams no_token{.bad_sequences = {{0}}};
  for (Token token = 1; token < kTinyVocab; ++token) no_token.bias.emplace_back(token, -INFINITY);
  const std::vector<std::pair<Request, std::string>> bad = {
      {{}, "empty"},
      {{.prompt = tiny_prompt(40)}, "at most 33"},
      {{.prompt = {1, -1}}, "token id -1 at index 1"},
      {{.prompt = {kTinyVocab}}, "0 to 210"},
      {{.prompt = ok, .sampling = {.temperature = NAN}}, "temperature"},
      {{.prompt = ok, .sampling = {.top_p = 1.5F}}, "top_p"},
      {{.prompt = ok, .sampling = {.repetition_penalty = 0}}, "repetition_penalty"},
      {{.prompt = ok, .sampling = {.bad_sequences = {{}}}}, "bad sequences"},
      {{.prompt = ok, .sampling = {.bias = {{kTinyVocab, 1.0F}}}}, "bias"},
      {{.prompt = ok, .sampling = {.thinking_budget = ThinkingBudget{.tokens = 5}}}, "two tokens"},
      {{.prompt = ok, .sampling = no_token}, "ban all 211 tokens"},
      {{.prompt = ok, .stop = {.max_tokens = 0}}, "max_tokens"},
      {{.prompt = ok, .stop = {.max_tokens = 2, .min_tokens = 3}}, "min_tokens"},
      {{.prompt = ok, .output = {.logprobs = 101}}, "logprobs"},
      {{.prompt = ok, .n = 2, .best_of = 1}, "best_of"},
      {{.prompt = ok, .output = {.streaming = true}, .best_of = 2}, "cannot stream"},
      {{.prompt = ok, .priority = 1}, "queue policy"},
      {{.prompt = ok, .cache = {.salt = std::string(257, 's')}}, "cache_salt"},
      {{.prompt = ok, .use_batched_logits_processor = true}, "batched logits processor"}};
  for (const auto& example : bad) {
    const auto submit = [&] { engine.submit({good, example.first}); };
    EXPECT_THAT(submit, ThrowsMessage<InvalidArgument>(HasSubstr(example.second)));
  }
  EXPECT_EQ(await_answer(engine, live).tokens().size(), 20);
  EXPECT_EQ(engine.mailbox().statistics().finished_requests, 1);
  // The longest that the pool holds runs to its end.
  EXPECT_EQ(answer_of(engine, {.prompt = tiny_prompt(30)}).tokens().size(), 3);
}

TEST_P(RequestsTest, EndTokensStopUnlessIgnoredOrTooEarly) {
  EngineConfig config = small_config();
  config.config_overrides = R"({"eos_token_id": [5, 9]})";
  EngineCore engine(config);
  Request request{.prompt = {1}, .sampling = {.bias = {{9, 100.0F}}}, .stop = {.max_tokens = 6}};
  EXPECT_EQ(answer_of(engine, request).choices[0].finish_reason, FinishReason::kEndToken);
  request.stop.min_tokens = 3;
  const std::vector<Token> late = answer_of(engine, request).tokens();
  EXPECT_EQ(std::ranges::find(late, 9) - late.begin(), 3);
  EXPECT_EQ(late.size(), 4);
  request.stop = {.max_tokens = 6, .ignore_eos = true};
  EXPECT_EQ(answer_of(engine, request).tokens(), std::vector<Token>(6, 9));
  request.stop.stop_tokens = {9};
  EXPECT_EQ(answer_of(engine, request).choices[0].finish_reason, FinishReason::kStopToken);
}

TEST_P(RequestsTest, SeededChoicesDifferAndRepeatAndBestOfKeepsTheLikeliest) {
  EngineConfig config = small_config();
  config.max_batch_size = 1;  // the same arithmetic each time, on a GPU too
  config.kv_cache.block_reuse = false;
  EngineCore engine(config);
  Request request{.prompt = tiny_prompt(20),
                  .sampling = {.temperature = 1, .seed = 3},
                  .stop = {.max_tokens = 8},
                  .output = {.logprobs = 0},
                  .n = 4};
  const Answer all = answer_of(engine, request);
  std::map<double, std::vector<Token>, std::greater<>> by_likelihood;
  for (const auto& [index, choice] : all.choices) {
    by_likelihood[choice.cumulative_logprob.value_or(0)] = choice.tokens;
  }
  ASSERT_EQ(by_likelihood.size(), 4);
  request.n = 2;
  request.best_of = 4;
  const Answer best = answer_of(engine, request);
  ASSERT_EQ(best.choices.size(), 2);
  EXPECT_EQ(best.tokens(0), by_likelihood.begin()->second);
  EXPECT_EQ(best.tokens(1), std::next(by_likelihood.begin())->second);
  request.sampling.seed.reset();
  EXPECT_NE(answer_of(engine, request).tokens(), answer_of(engine, request).tokens());
}

TEST_P(RequestsTest, PromptScoresAreCompleteWithAWarmCache) {
  EngineConfig config = small_config();
  config.max_seq_len = 700;
  config.max_num_tokens = 1024;  // more than the rows of logits that a step has
  EngineCore engine(config);
  Request request{.prompt = tiny_prompt(600), .stop = {.max_tokens = 1}};
  answer_of(engine, request);
  EXPECT_EQ(answer_of(engine, request).metrics.cached_tokens, 599);
  request.output = {.prompt_logprobs = 2, .context_logits = true, .generation_logits = true};
  const Answer answer = answer_of(engine, request);
  ASSERT_EQ(answer.prompt_logprobs.size(), 599);
  ASSERT_EQ(answer.context_logits.size(), 600 * kTinyVocab);
  for (std::size_t i = 0; i < 599; ++i) {
    const auto row = std::span(answer.context_logits).subspan(i * kTinyVocab, kTinyVocab);
    ASSERT_EQ(answer.prompt_logprobs[i].chosen.token, request.prompt[i + 1]);
    ASSERT_EQ(answer.prompt_logprobs[i].top[0].token, std::ranges::max_element(row) - row.begin());
  }
  EXPECT_TRUE(std::ranges::equal(answer.choices.at(0).logits,
                                 std::span(answer.context_logits).last(kTinyVocab)));
}

TEST_P(RequestsTest, PromptScoresComeNoLaterThanAnyChoicesTokens) {
  EngineConfig config = small_config();
  config.scheduler.chunking = ChunkingPolicy::kForceChunk;
  EngineCore engine(config);
  Request request{.prompt = tiny_prompt(41), .stop = {.max_tokens = 2}};
  answer_of(engine, request);  // so that choice 1, which scores nothing, is steps ahead
  request.output = {.streaming = true, .prompt_logprobs = 0};
  request.n = 2;
  const RequestId id = engine.submit({request}).front();
  const Response first = engine.mailbox().await(id, kDeadline).at(0);
  EXPECT_EQ(first.prompt_logprobs.size(), 40);
  EXPECT_EQ(first.choices.back().tokens.size(), 2);
}

TEST_P(RequestsTest, AStreamGetsItsFirstTokenAndThenEveryInterval) {
  EngineConfig config = small_config();
  config.stream_interval = 4;
  EngineCore engine(config);
  Request request{.prompt = {1}, .stop = {.max_tokens = 11}};
  EXPECT_EQ(answer_of(engine, request).responses, 1);
  request.output.streaming = true;
  EXPECT_EQ(answer_of(engine, request).responses, 4);  // 1, 5, 9 and 11 tokens
}

TEST_P(RequestsTest, ProcessorsSeeTheWholeSequenceAndDecideTheToken) {
  EngineConfig config = small_config();
  config.batched_logits_processor = [](std::span<const LogitsView> views) {
    for (const LogitsView& view : views) view.logits[view.tokens.size()] = 2000;
  };
  EngineCore engine(config);
  Request request{.prompt = {4, 8}, .stop = {.max_tokens = 3}};
  request.logits_processor = [](const LogitsView& view) {
    view.logits[view.tokens.back() * 2] = 1000;
  };
  EXPECT_THAT(answer_of(engine, request).tokens(), testing::ElementsAre(16, 32, 64));
  request.use_batched_logits_processor = true;
  EXPECT_THAT(answer_of(engine, request).tokens(), testing::ElementsAre(2, 3, 4));
}

TEST_P(RequestsTest, AConstraintHoldsThroughDrafts) {
  Request request{.prompt = tiny_prompt(5), .stop = {.max_tokens = 30}};
  request.make_constraint = [] { return std::make_unique<ThirdsConstraint>(); };
  std::vector<Token> script;
  EngineCore plain(small_config());
  add_to_script(script, request.prompt, answer_of(plain, request).tokens(), 4);
  TestHooks hooks;
  add_scripted_drafter(hooks, script, 4, 0);
  EngineCore engine(small_config(), hooks);
  const Answer answer = answer_of(engine, request);
  EXPECT_GT(answer.metrics.accepted_drafts, 0);
  int sum = 0;
  for (const Token token : answer.tokens()) {
    EXPECT_TRUE(ThirdsConstraint::allows(sum, token));
    sum += token / 3 + 1;
  }
}

TEST_P(RequestsTest, StatisticsDescribeEachStep) {
  EngineConfig config = small_config();
  config.max_num_tokens = 16;
  config.iteration_stats_size = 3;
  config.request_stats = true;
  config.profile_kernels = true;
  EngineCore engine(config);
  const Answer answer = answer_of(engine, {.prompt = tiny_prompt(40), .stop = {.max_tokens = 3}});
  EXPECT_TRUE(answer.metrics.arrived <= answer.metrics.first_scheduled &&
              answer.metrics.first_scheduled <= answer.metrics.first_token &&
              answer.metrics.first_token <= answer.metrics.last_token);
  const std::vector<IterationStats> steps = engine.mailbox().take_iteration_stats(kDeadline);
  ASSERT_EQ(steps.size(), 3);  // the last of five
  EXPECT_EQ(steps[0].iteration, 2);
  EXPECT_EQ(steps[0].prompt_tokens, 8);
  EXPECT_EQ(steps[0].requests.at(0).computed_tokens, 32);
  EXPECT_EQ(steps[1].generating_sequences, 1);
  EXPECT_EQ(steps[1].generated_tokens, 1);
  EXPECT_EQ(steps[2].totals.kv_cache.used_blocks, 0);
  const std::vector<KernelTime> times = engine.mailbox().take_kernel_times();
  const auto attention = std::ranges::find(times, "attention", &KernelTime::name);
  ASSERT_NE(attention, times.end());
  EXPECT_EQ(attention->calls, 2 * 5 - 2);  // the first two chunks need none in the last layer
}

TEST_P(RequestsTest, ManyThreadsSubmitAwaitAndCancel) {
  Engine engine(small_config());
  std::vector<std::thread> threads;
  threads.reserve(4);
  for (int thread = 0; thread < 4; ++thread) {
    threads.emplace_back([&engine, thread] {
      for (int i = 0; i < 10; ++i) {
        const RequestId id = engine.submit({.prompt = tiny_prompt(9, thread),
                                            .sampling = {.bias = {{thread, 100.0F}}},
                                            .stop = {.max_tokens = 5}});
        if (i % 3 == 0) engine.cancel(id);
        const ChoiceOutput choice = engine.await_responses(id, kDeadline).at(0).choices.at(0);
        const bool cancelled = choice.finish_reason == FinishReason::kCancelled;
        EXPECT_EQ(choice.tokens, std::vector<Token>(cancelled ? choice.tokens.size() : 5, thread));
        EXPECT_THROW(engine.await_responses(id), InvalidArgument);
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  EXPECT_EQ(engine.statistics().finished_requests, 40);
  EXPECT_TRUE(engine.await_responses(std::chrono::milliseconds(0)).empty());
}

}  // namespace
}  // namespace tokenmill

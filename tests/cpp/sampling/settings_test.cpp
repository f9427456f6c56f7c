#include <gmock/gmock.h>

#include <bit>
#include <cmath>
#include <numeric>

#include "sampling/sample_fixture.h"

// Every setting against a calculation by hand.
namespace tokenmill {
namespace {

using testing::Each;
using testing::ElementsAre;

constexpr float kEndless = INFINITY;

// Logits whose probabilities are proportional to `weights`.
std::vector<float> logits_for(std::vector<float> weights) {
  for (float& weight : weights) weight = std::log(weight);
  return weights;
}

auto proportional_to(std::vector<double> weights) {
  const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
  for (double& weight : weights) weight /= total;
  return testing::Pointwise(testing::DoubleNear(1e-6), weights);
}

auto softmax_of(std::vector<double> logits) {
  for (double& logit : logits) logit = std::exp(logit);
  return proportional_to(logits);
}

TEST_P(SampleTest, GreedyTakesTheLowestIdOfTheLargestAndWritesNothingElse) {
  for (const int vocab : {1, 2, 5, 127, 128, 131, 4099, 50257}) {
    std::vector<SampleCase> cases;
    const std::vector<int> winners = {0, vocab / 3, vocab / 4 * 4 % vocab, vocab - 1};
    for (const int winner : winners) {
      SampleCase& one = cases.emplace_back(SampleCase{random_values(vocab, winner)});
      one.logits[winner] = one.logits[(winner + vocab) / 2] = one.logits.back() = 9;
    }
    const std::vector<SampleOutcome> outcomes = sample_all(cases);
    for (int i = 0; i < 4; ++i) EXPECT_THAT(outcomes[i].words, ElementsAre(winners[i], -1, -1));
  }
  EXPECT_EQ(sample_one({{-1, -0.0F, 0.0F, -1, 0.0F}}).token, 1);
}

TEST_P(SampleTest, TemperatureMinPTopKAndTopPApplyInOrder) {
  const auto with = [&](const SamplingSettings& settings) {
    return probabilities({logits_for({1, 8, 2, 5, 4}), settings});
  };
  EXPECT_THAT(with({.temperature = 0.5}), proportional_to({1, 64, 4, 25, 16}));
  EXPECT_THAT(with({.temperature = 1, .top_k = 2}), proportional_to({0, 8, 0, 5, 0}));
  EXPECT_THAT(with({.temperature = 1, .top_k = 9}), proportional_to({1, 8, 2, 5, 4}));
  EXPECT_THAT(with({.temperature = 1, .top_p = 0.66}), proportional_to({0, 8, 0, 5, 4}));
  EXPECT_THAT(with({.temperature = 1, .top_p = 0.64}), proportional_to({0, 8, 0, 5, 0}));
  EXPECT_THAT(with({.temperature = 1, .top_p = 0}), proportional_to({0, 8, 0, 0, 0}));
  EXPECT_THAT(with({.temperature = 1, .min_p = 0.3}), proportional_to({0, 8, 0, 5, 4}));
  EXPECT_THAT(with({.temperature = 1, .min_p = 1}), proportional_to({0, 8, 0, 0, 0}));
  EXPECT_THAT(with({.temperature = 0.5, .min_p = 0.3}), proportional_to({0, 64, 0, 25, 0}));
  // 13 of 17 is enough after top-k or min-p, where 13 of 20 would not be.
  EXPECT_THAT(with({.temperature = 1, .top_k = 3, .top_p = 0.7}), proportional_to({0, 8, 0, 5, 0}));
  EXPECT_THAT(with({.temperature = 1, .top_p = 0.7, .min_p = 0.3}),
              proportional_to({0, 8, 0, 5, 0}));
  EXPECT_THAT(with({.temperature = 0, .top_k = 2, .top_p = 0.1}), proportional_to({1, 8, 2, 5, 4}));
}

TEST_P(SampleTest, TiesWithAThresholdStay) {
  const std::vector<float> logits = logits_for({2, 4, 2, 1, 2});
  EXPECT_THAT(probabilities({logits, {.temperature = 1, .top_k = 2}}),
              proportional_to({2, 4, 2, 0, 2}));
  EXPECT_THAT(probabilities({logits, {.temperature = 1, .top_p = 0.4}}),
              proportional_to({2, 4, 2, 0, 2}));
}

TEST_P(SampleTest, TopPDecaysOverTheOutputAndResets) {
  const auto after = [&](std::vector<int> history, float least) {
    return probabilities({logits_for({4, 3, 2, 1}),
                          {.temperature = 1,
                           .top_p = 0.95,
                           .top_p_decay = 0.8,
                           .top_p_min = least,
                           .top_p_reset_token = 3,
                           .prompt_length = 2},
                          std::move(history)});
  };
  EXPECT_THAT(after({3, 0}, 0), proportional_to({4, 3, 2, 1}));
  EXPECT_THAT(after({3, 0, 0}, 0), proportional_to({4, 3, 2, 0}));           // 0.76
  EXPECT_THAT(after({3, 0, 0, 0, 0, 0}, 0), proportional_to({4, 0, 0, 0}));  // 0.39
  EXPECT_THAT(after({3, 0, 0, 0, 0, 0}, 0.5), proportional_to({4, 3, 0, 0}));
  EXPECT_THAT(after({3, 0, 0, 0, 0, 3}, 0), proportional_to({4, 3, 2, 1}));
  EXPECT_THAT(after({3, 0, 3, 0, 3, 0}, 0), proportional_to({4, 3, 2, 0}));
}

TEST_P(SampleTest, PenaltiesSeeTheirOwnPartsOfTheHistory) {
  const auto with = [&](const SamplingSettings& settings) {
    return probabilities({{2, -1, 1, 3, 0.5}, settings, {0, 1, 1, 2, 1, 2}});
  };
  EXPECT_THAT(with({.repetition_penalty = 2}), softmax_of({1, -2, 0.5, 3, 0.5}));
  EXPECT_THAT(with({.presence_penalty = 0.5}), softmax_of({1.5, -1.5, 0.5, 3, 0.5}));
  EXPECT_THAT(with({.frequency_penalty = -0.5}), softmax_of({2.5, 0.5, 2, 3, 0.5}));
  EXPECT_THAT(with({.presence_penalty = 1, .penalty_start = 5}), softmax_of({2, -1, 0, 3, 0.5}));
  EXPECT_THAT(with({.repetition_penalty = 2,
                    .presence_penalty = 1,
                    .frequency_penalty = 0.25,
                    .penalty_start = 3}),
              softmax_of({1, -3.25, -1, 3, 0.5}));
}

TEST_P(SampleTest, BiasComesBeforePenalties) {
  EXPECT_THAT(probabilities({.logits = {2, -1, 1, 0},
                             .settings = {.repetition_penalty = 2},
                             .history = {1, 0},
                             .bias = {{1, 4}, {2, 1}, {3, -kEndless}}}),
              softmax_of({1, 1.5, 2, -kEndless}));
}

TEST_P(SampleTest, BansAndMasksRemoveTokens) {
  const std::vector<float> even(5);
  EXPECT_THAT(probabilities({even, {.min_length = 3}, {0, 0}, {1, 4}}),
              proportional_to({1, 0, 1, 1, 0}));
  EXPECT_THAT(probabilities({even, {.min_length = 3}, {0, 0, 0}, {1, 4}}),
              proportional_to({1, 1, 1, 1, 1}));
  EXPECT_THAT(probabilities({even, {}, {1, 2}, {}, {{0}, {1, 2, 3}, {1, 4}, {0, 1, 2, 1}}}),
              proportional_to({0, 1, 1, 0, 1}));
  const std::vector<int> history = {1, 2, 3, 0, 2, 0, 1, 2};
  EXPECT_THAT(probabilities({even, {.no_repeat_ngram = 1}, history}),
              proportional_to({0, 0, 0, 0, 1}));
  EXPECT_THAT(probabilities({even, {.no_repeat_ngram = 2}, history}),
              proportional_to({0, 1, 1, 0, 1}));
  EXPECT_THAT(probabilities({even, {.no_repeat_ngram = 3}, history}),
              proportional_to({1, 1, 1, 0, 1}));
  EXPECT_THAT(probabilities({even, {.no_repeat_ngram = 20}, history}),
              proportional_to({1, 1, 1, 1, 1}));
  EXPECT_THAT(probabilities(
                  {.logits = even, .bias = {{0, 9}}, .allowed = {false, true, false, true, true}}),
              proportional_to({0, 1, 0, 1, 1}));
}

TEST_P(SampleTest, RawLogprobsIgnoreEverySetting) {
  const SampleOutcome outcome = sample_one({.logits = logits_for({2, 4, 0, 2, 8}),
                                            .settings = {.temperature = 0.3, .top_k = 1},
                                            .bias = {{3, 9}},
                                            .format = {.top = 6}});
  EXPECT_EQ(outcome.token, 3);
  EXPECT_NEAR(outcome.logprob, std::log(0.125), 1e-6);
  EXPECT_EQ(outcome.rank, 3);
  EXPECT_THAT(outcome.top_tokens, ElementsAre(4, 1, 0, 3, -1, -1));
  EXPECT_NEAR(outcome.top_logprobs[1], std::log(0.25), 1e-6);
  EXPECT_EQ(outcome.top_logprobs[3], outcome.logprob);
}

TEST_P(SampleTest, AGivenTokenIsScoredFromTheRawLogits) {
  const SampleOutcome outcome = sample_one({.logits = logits_for({1, 4, 3}),
                                            .settings = {.temperature = 2, .processed_logprobs = 1},
                                            .bad_sequences = {{2}},
                                            .format = {.top = 0},
                                            .given = 2});
  EXPECT_EQ(outcome.token, 2);
  EXPECT_NEAR(outcome.logprob, std::log(0.375), 1e-6);
  EXPECT_EQ(outcome.rank, 2);
}

TEST_P(SampleTest, ReturnedLogitsAreTheRawBits) {
  const SampleCase one = {.logits = {1, -kEndless, kEndless, -0.0F, 3},
                          .bias = {{0, 1}},
                          .format = {.top = 1, .logits = 1}};
  const SampleOutcome outcome = sample_one(one);
  for (int i = 0; i < 5; ++i) EXPECT_EQ(outcome.words[5 + i], std::bit_cast<int>(one.logits[i]));
}

TEST_P(SampleTest, InertRowsWriteNothing) {
  const std::vector<SampleOutcome> outcomes = sample_all(
      {{.logits = {NAN, 1}, .format = {.top = 2, .logits = 1}, .inert = true}, {{0, 1}}});
  EXPECT_THAT(outcomes[0].words, Each(-1));
  EXPECT_EQ(outcomes[1].token, 1);
}

TEST_P(SampleTest, ExtremeNumbersGiveNoNaN) {
  for (const float temperature : {0.0F, 1e-44F, 1e-30F, 1.0F}) {
    const SamplingSettings settings = {.temperature = temperature, .top_k = 3, .top_p = 0.9};
    EXPECT_THAT(probabilities({{-kEndless, kEndless, -kEndless, 1, kEndless}, settings}),
                proportional_to({0, 1, 0, 0, 1}));
    EXPECT_THAT(probabilities({{-kEndless, -3e38, 3e38, -kEndless, 0}, settings}),
                proportional_to({0, 0, 1, 0, 0}));
  }
  EXPECT_THAT(probabilities({{1, -kEndless, 50}, {.temperature = kEndless, .top_p = 0.99}}),
              proportional_to({1, 0, 1}));
  const SampleOutcome cold =
      sample_one({.logits = {1, 30, 2},
                  .settings = {.temperature = 1e-40F, .processed_logprobs = 1},
                  .format = {.top = 3}});
  EXPECT_THAT(cold.top_tokens, ElementsAre(1, 2, 0));
  for (const float logprob : cold.top_logprobs) EXPECT_TRUE(std::isfinite(logprob));
}

TEST_P(SampleTest, ARowWithNothingAllowedSaysSo) {
  for (const float temperature : {0.0F, 1.0F}) {
    const SampleOutcome banned = sample_one({.logits = logits_for({1, 2, 1}),
                                             .settings = {.temperature = temperature},
                                             .bad_sequences = {{1}},
                                             .allowed = {false, true, false},
                                             .format = {.top = 0}});
    EXPECT_EQ(banned.token, RowFormat::kAllBanned);
  }
}

TEST_P(SampleTest, OneNanAnywhereOrNoNumberSpoilsItsRowAlone) {
  constexpr int kVocab = 9003;
  const std::vector<float> sound = random_values(kVocab, 1);
  std::vector<std::vector<float>> spoiled{std::vector<float>(kVocab, NAN),
                                          std::vector<float>(kVocab, -kEndless)};
  for (const int token : {0, 5001, kVocab - 1}) spoiled.emplace_back(sound)[token] = -NAN;
  const std::vector<SampleCase> kinds{{},
                                      {.settings = {.temperature = 1, .top_p = 0.5}},
                                      {.bad_sequences = {{0}, {5001}, {kVocab - 1}}},
                                      {.format = {.top = 2, .logits = 1}},
                                      {.format = {.top = 0}, .given = 7}};
  for (SampleCase kind : kinds) {
    kind.logits = sound;
    std::vector<SampleCase> cases{kind};
    for (const std::vector<float>& logits : spoiled) cases.emplace_back(kind).logits = logits;
    const std::vector<SampleOutcome> outcomes = sample_all(cases);
    EXPECT_GE(outcomes[0].token, 0);
    EXPECT_EQ(outcomes[0].words, sample_one(kind).words);
    for (std::size_t i = 1; i < cases.size(); ++i) {
      EXPECT_EQ(outcomes[i].token, RowFormat::kBadLogits) << i;
    }
  }
}

}  // namespace
}  // namespace tokenmill

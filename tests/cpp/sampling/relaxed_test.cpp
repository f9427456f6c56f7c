#include <cmath>

#include "sampling/sample_fixture.h"

namespace tokenmill {
namespace {

constexpr int kOpen = 7;
constexpr int kClose = 8;

// Tokens 4000, 1, 2 and 3 have probabilities 0.4, 0.3, 0.2 and 0.1.
SampleCase thinking_with_draft(int draft) {
  SampleCase one{.logits = std::vector<float>(4099, -60), .history = {5, kOpen, 6}, .draft = draft};
  for (const auto& [token, weight] : {std::pair{4000, 4.0F}, {1, 3}, {2, 2}, {3, 1}}) {
    one.logits[token] = std::log(weight);
  }
  return one;
}

TEST_P(SampleTest, ARelaxedDraftNeedsBothItsRankAndItsProbability) {
  const auto kept = [&](int top_k, float delta) {
    std::vector<SampleCase> cases;
    for (const int draft : {1, 2, 3, 4000, -1}) cases.push_back(thinking_with_draft(draft));
    std::vector<int> tokens;
    for (const SampleOutcome& outcome : sample_all(cases, {top_k, delta, kOpen, kClose})) {
      tokens.push_back(outcome.token);
    }
    return tokens;
  };
  EXPECT_EQ(kept(9, 0.31F), (std::vector{1, 2, 3, 4000, 4000}));
  EXPECT_EQ(kept(9, 0.29F), (std::vector{1, 2, 4000, 4000, 4000}));
  EXPECT_EQ(kept(2, 1), (std::vector{1, 4000, 4000, 4000, 4000}));
  EXPECT_EQ(kept(9, 0.09F), std::vector(5, 4000));
  EXPECT_EQ(kept(0, 1), std::vector(5, 4000));
}

TEST_P(SampleTest, AcceptanceIsRelaxedOnlyAfterAnOpeningThatWasNotClosed) {
  const auto token_after = [&](const std::vector<int>& marks, int gap) {
    SampleCase one = thinking_with_draft(2);
    one.history.clear();
    for (const int mark : marks) {
      one.history.push_back(mark);
      one.history.insert(one.history.end(), gap, 5);
    }
    return sample_all({one}, {9, 1, kOpen, kClose})[0].token;
  };
  for (const int gap : {0, 1500}) {
    EXPECT_EQ(token_after({6}, gap), 4000);
    EXPECT_EQ(token_after({kOpen}, gap), 2);
    EXPECT_EQ(token_after({kOpen, kClose}, gap), 4000);
    EXPECT_EQ(token_after({kOpen, kClose, kOpen}, gap), 2);
  }
}

TEST_P(SampleTest, ARelaxedDraftObeysTheRequestAndGetsItsOwnScore) {
  std::vector<SampleCase> cases(6, thinking_with_draft(2));
  cases[0].format.top = 1;
  cases[1].bad_sequences = {{6, 2}};
  cases[2].allowed.assign(4099, true);
  cases[2].allowed[2] = false;
  cases[3].bias = {{2, -1.0F}};
  cases[4].settings = {.temperature = 1, .top_k = 1};
  // The gap is 0.2 at temperature 1, and 0.4 at this one.
  cases[5].settings = {.temperature = 0.5F};
  const std::vector<SampleOutcome> outcomes = sample_all(cases, {9, 0.25F, kOpen, kClose});
  EXPECT_EQ(outcomes[0].token, 2);
  EXPECT_NEAR(outcomes[0].logprob, std::log(0.2), 1e-5);
  EXPECT_EQ(outcomes[0].rank, 3);
  for (int i = 1; i < 5; ++i) EXPECT_EQ(outcomes[i].token, 4000) << i;
  ASSERT_NE(sample_one(cases[5]).token, 2);
  EXPECT_EQ(outcomes[5].token, sample_one(cases[5]).token);
  EXPECT_EQ(sample_all({cases[5]}, {9, 0.41F, kOpen, kClose})[0].token, 2);
}

}  // namespace
}  // namespace tokenmill

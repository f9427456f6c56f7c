#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "kernels/sampling/sample_rules.h"
#include "sampling/sample_fixture.h"

// The draw itself, and whole vocabularies against a reference that sorts.
namespace tokenmill {
namespace {

// The tokens that survive the filters, likeliest first, with their log-probabilities.
std::vector<std::pair<int, double>> sorted_survivors(const SampleCase& one) {
  const SamplingSettings& settings = one.settings;
  std::vector<int> order(one.logits.size());
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(), [&](int a, int b) {
    return one.logits[a] != one.logits[b] ? one.logits[a] > one.logits[b] : a < b;
  });
  const auto scaled = [&](int i) {
    return (double{one.logits[order[i]]} - one.logits[order[0]]) / settings.temperature;
  };
  int kept = static_cast<int>(order.size());
  const auto mass = [&] {
    double total = 0;
    for (int i = 0; i < kept; ++i) total += std::exp(scaled(i));
    return total;
  };
  const auto cut_below = [&](double least) {
    while (scaled(kept - 1) < least) --kept;
  };
  if (settings.min_p > 0) cut_below(std::log(settings.min_p));
  if (settings.top_k > 0 && settings.top_k < kept) cut_below(scaled(settings.top_k - 1));
  if (settings.top_p < 1) {
    int last = 0;
    for (double needed = settings.top_p * mass() - 1; needed > 0;)
      needed -= std::exp(scaled(++last));
    cut_below(scaled(last));
  }
  const double log_total = std::log(mass());
  std::vector<std::pair<int, double>> survivors(kept);
  for (int i = 0; i < kept; ++i) survivors[i] = {order[i], scaled(i) - log_total};
  return survivors;
}

void expect_like_sorting(const SampleCase& one, const SampleOutcome& outcome) {
  const auto survivors = sorted_survivors(one);
  const sampling::Noise noise(one.settings, 0);
  const auto score = [&](const std::pair<int, double>& entry) {
    return entry.second + sampling::Noise::gumbel(noise.bits(entry.first));
  };
  const auto winner = *std::max_element(survivors.begin(), survivors.end(),
                                        [&](auto a, auto b) { return score(a) < score(b); });
  EXPECT_EQ(outcome.token, winner.first);
  EXPECT_NEAR(outcome.logprob, winner.second, 1e-5);
  EXPECT_EQ(outcome.rank, 1 + std::count_if(survivors.begin(), survivors.end(), [&](auto entry) {
                            return entry.second > winner.second;
                          }));
  for (int i = 0; i < one.format.top; ++i) {
    ASSERT_EQ(outcome.top_tokens[i], i < std::ssize(survivors) ? survivors[i].first : -1) << i;
  }
}

SampleCase random_sample_case(int vocab, std::mt19937& random) {
  const auto either = [&]<class T>(std::initializer_list<T> options) {
    return options.begin()[random() % options.size()];
  };
  const auto token = [&] { return static_cast<int>(random() % either({7, vocab})) % vocab; };
  SampleCase one = {random_values(vocab, random(), either({0.01F, 1.0F, 5.0F}))};
  for (int i = 0; i < 7; ++i) one.logits[token()] += either({0.0F, 8.0F, -INFINITY});
  if (random() % 20 == 0) one.logits[token()] = NAN;
  one.settings = {.seed = random(),
                  .temperature = either({0.0F, 0.7F, 1.0F}),
                  .top_k = either({0, 0, 3, 50, 400}),
                  .top_p = either({1.0F, 0.9F, 0.3F}),
                  .min_p = either({0.0F, 0.0F, 0.01F}),
                  .top_p_decay = either({1.0F, 0.999F}),
                  .top_p_reset_token = token(),
                  .processed_logprobs = either({0, 1})};
  one.format.top = static_cast<std::int16_t>(either({-1, -1, 0, 20}));
  one.inert = random() % 10 == 0;
  if (random() % 10 == 0) one.given = token();
  if (random() % 4 == 0) {
    for (int i = 0; i < vocab; ++i) one.allowed.push_back(random() % 3 == 0);
  }
  if (random() % 2 == 0) return one;
  one.history.resize(either({0, 40, 2500}));
  std::generate(one.history.begin(), one.history.end(), token);
  one.settings.repetition_penalty = either({1.0F, 1.3F});
  one.settings.presence_penalty = either({0.0F, 0.5F});
  one.settings.frequency_penalty = either({0.0F, 0.01F, -0.01F});
  one.settings.penalty_start = either({0, 17});
  one.settings.no_repeat_ngram = either({0, 3});
  one.settings.min_length = 100;
  one.stop_tokens = {token()};
  one.bad_sequences = {{token()}, {token(), token()}};
  for (int i = token(); i < vocab; i += either({5, 1000})) one.bias.emplace_back(i, 1.5F);
  return one;
}

TEST_P(SampleTest, WholeVocabulariesMatchSorting) {
  constexpr int kVocab = 20011;
  std::vector<std::vector<float>> shapes = {
      random_values(kVocab, 1),       random_values(kVocab, 2, 4),
      random_values(kVocab, 3, 1e-4), random_values(kVocab, 4, 2, DType::kFp8),
      std::vector<float>(kVocab, 3),  random_values(kVocab, 5)};
  shapes.back()[kVocab - 1] = 90;  // the rest are far below, and still ordered
  const std::vector<SamplingSettings> filters = {
      {.temperature = 1},
      {.temperature = 1, .top_p = 0.9},
      {.temperature = 0.6, .top_k = 50, .top_p = 0.8},
      {.temperature = 1, .top_k = 256},
      {.temperature = 2, .top_k = 1000, .top_p = 0.5},
      {.temperature = 1, .top_k = 9000, .top_p = 0.95, .min_p = 0.001}};
  std::vector<SampleCase> cases;
  for (const std::vector<float>& logits : shapes) {
    for (SamplingSettings settings : filters) {
      settings.seed = cases.size();
      settings.processed_logprobs = 1;
      cases.push_back({.logits = logits, .settings = settings, .format = {kMaxTopLogprobs}});
    }
  }
  const std::vector<SampleOutcome> outcomes = sample_all(cases);
  for (std::size_t i = 0; i < cases.size(); ++i) {
    SCOPED_TRACE(i);
    expect_like_sorting(cases[i], outcomes[i]);
  }
}

TEST_P(SampleTest, ARowGivesTheSameBitsAloneAsInAMixedBatch) {
  std::mt19937 random(1);
  std::vector<SampleCase> cases(300);
  for (SampleCase& one : cases) one = random_sample_case(1003, random);
  const std::vector<SampleOutcome> together = sample_all(cases);
  for (std::size_t i = 0; i < cases.size(); i += 7) {
    EXPECT_EQ(together[i].words, sample_one(cases[i]).words) << i;
  }
}

TEST_P(SampleTest, MixedBatchesMatchOneCpuThread) {
  std::mt19937 random(2);
  for (const auto& [vocab, rows] : {std::pair{3, 50}, {2050, 300}, {128256, on_gpu() ? 48 : 2}}) {
    std::vector<SampleCase> cases(rows);
    for (SampleCase& one : cases) one = random_sample_case(vocab, random);
    const std::vector<SampleOutcome> expected = sample_on_cpu(cases);
    const std::vector<SampleOutcome> actual = sample_all(cases);
    for (int i = 0; i < rows; ++i) {
      SCOPED_TRACE(testing::Message() << "row " << i << " of " << vocab << " tokens");
      EXPECT_EQ(actual[i].token, expected[i].token);
      EXPECT_EQ(actual[i].rank, expected[i].rank);
      EXPECT_EQ(actual[i].top_tokens, expected[i].top_tokens);
      if (std::isfinite(expected[i].logprob)) {
        EXPECT_NEAR(actual[i].logprob, expected[i].logprob, 2e-5);
      } else {
        EXPECT_EQ(actual[i].words[1], expected[i].words[1]);
      }
    }
  }
}

TEST_P(SampleTest, DrawsFollowTheDistributionOverSeedsChoicesAndPositions) {
  constexpr int kDraws = 3000;
  const double expected[] = {0.4, 0.3, 0, 0.2, 0.1};
  const SampleCase base = {{std::log(16.0F), std::log(9.0F), -1, std::log(4.0F), 0},
                           {.temperature = 2, .top_k = 4}};
  for (int varied = 0; varied < 3; ++varied) {
    std::vector<SampleCase> cases(kDraws, base);
    for (int i = 0; i < kDraws; ++i) {
      cases[i].settings.seed = varied == 0 ? i : 7;
      cases[i].settings.choice = varied == 1 ? i : varied == 2 ? i / 100 : 0;
      if (varied == 2) cases[i].history.resize(i % 100);
    }
    double counts[5] = {};
    for (const SampleOutcome& outcome : sample_all(cases)) ++counts[outcome.token];
    EXPECT_EQ(counts[2], 0);
    double chi_square = 0;
    for (const int token : {0, 1, 3, 4}) {
      chi_square +=
          std::pow(counts[token] - kDraws * expected[token], 2) / kDraws / expected[token];
    }
    EXPECT_LT(chi_square, 16.27) << varied;  // three degrees of freedom, p = 0.001
  }
}

TEST(SamplingNoise, ItsTailIsExactAndItsBoundHolds) {
  using sampling::Noise;
  for (int zeros = 0; zeros < 64; ++zeros) {
    const std::uint64_t least = std::uint64_t{1} << (63 - zeros);
    EXPECT_GT(Noise::bound(least), Noise::gumbel(least));
    EXPECT_NEAR(Noise::gumbel(least), -std::log(-std::log1p(-std::ldexp(least | 1, -64))), 1e-5);
  }
  EXPECT_GT(Noise::bound(0), Noise::gumbel(0));
  EXPECT_TRUE(std::isfinite(Noise::gumbel(~std::uint64_t{0})));
}

}  // namespace
}  // namespace tokenmill

#include <gmock/gmock.h>

#include <cmath>

#include "mix_requests.h"
#include "support/bad_input.h"

namespace tokenmill {
namespace {

struct Path {
  std::vector<Token> tokens{};
  double sum = 0;
  double order = 0;
  bool ends = false;
};

// The search as it is defined, with each beam's scores from a request of its own.
class PlainSearch {
 public:
  PlainSearch(EngineCore& engine, const Request& request)
      : engine_(engine), request_(request), params_(request.beam_search.value()) {}

  std::vector<Path> run() {
    const int beams = params_.widths.empty() ? request_.best_of.value() : params_.widths.back();
    std::vector<Path> live{{}};
    std::vector<Path> ended;
    for (int length = 1; length <= request_.stop.max_tokens && !live.empty(); ++length) {
      const int width = length <= std::ssize(params_.widths) ? params_.widths[length - 1] : beams;
      const std::vector<Path> all = continuations(std::exchange(live, {}));
      for (int place = 0; place < std::ssize(all) && std::ssize(live) < width; ++place) {
        const Path& path = all[place];
        if (!path.ends) live.push_back(path);
        if (place < width && (path.ends || length == request_.stop.max_tokens)) {
          ended.push_back({path.tokens, path.sum, score(path, length)});
        }
      }
      std::ranges::stable_sort(ended, std::greater{}, &Path::order);
      if (std::ssize(ended) < beams) continue;
      ended.resize(beams);
      const bool at_most = params_.early_stopping == 2 && params_.length_penalty > 0;
      const auto may_win = [&](const Path& path) {
        return score(path, at_most ? request_.stop.max_tokens : length) > ended.back().order;
      };
      if (params_.early_stopping == 1 || std::ranges::none_of(live, may_win)) break;
    }
    ended.resize(std::min<std::size_t>(ended.size(), request_.n));
    return ended;
  }

 private:
  double score(const Path& path, int length) const {
    return path.sum / std::pow(length, params_.length_penalty);
  }

  std::vector<double> scores_after(const std::vector<Token>& output) {
    Request next{.prompt = request_.prompt,
                 .stop = {.max_tokens = 1},
                 .output = {.generation_logits = true}};
    next.prompt.insert(next.prompt.end(), output.begin(), output.end());
    const std::vector<float> logits = answer_of(engine_, next).choices.at(0).logits;
    double mass = 0;
    for (const double logit : logits) mass += std::exp(logit);
    std::vector<double> scores(logits.size());
    int thirds = 0;
    for (const Token token : output) thirds += token / 3 + 1;
    for (Token token = 0; token < std::ssize(logits); ++token) {
      const bool allowed = !request_.make_constraint || ThirdsConstraint::allows(thirds, token);
      scores[token] = allowed ? logits[token] - std::log(mass) : -HUGE_VAL;
    }
    for (const auto& [token, bias] : request_.sampling.bias) scores[token] += bias;
    for (const Token token : std::set(next.prompt.begin(), next.prompt.end())) {
      const double penalty = request_.sampling.repetition_penalty;
      scores[token] *= scores[token] > 0 ? 1 / penalty : penalty;
    }
    if (std::ssize(output) < request_.stop.min_tokens) {
      for (const Token token : request_.stop.stop_tokens) scores[token] = -HUGE_VAL;
    }
    return scores;
  }

  bool ends(const std::vector<Token>& output) const {
    if (std::ssize(output) <= request_.stop.min_tokens) return false;
    const auto is_last = [&](const std::vector<Token>& ending) {
      return ending.size() <= output.size() &&
             std::ranges::equal(ending, std::span(output).last(ending.size()));
    };
    return std::ranges::count(request_.stop.stop_tokens, output.back()) > 0 ||
           std::ranges::any_of(request_.stop.stop_sequences, is_last);
  }

  std::vector<Path> continuations(const std::vector<Path>& live) {
    std::vector<Path> all;
    for (int rank = 0; rank < std::ssize(live); ++rank) {
      const std::vector<double> scores = scores_after(live[rank].tokens);
      for (Token token = 0; token < std::ssize(scores); ++token) {
        if (std::isinf(scores[token])) continue;
        Path& path = all.emplace_back(live[rank]);
        path.tokens.push_back(token);
        path.sum += scores[token];
        path.order = path.sum + double{params_.diversity_rate} * rank;
        path.ends = ends(path.tokens);
      }
    }
    std::ranges::stable_sort(all, std::greater{}, &Path::order);
    return all;
  }

  EngineCore& engine_;
  const Request& request_;
  const BeamSearchParams& params_;
};

class BeamsTest : public EngineFixture {
 protected:
  BeamsTest() { config_.max_beam_width = 8; }

  static Request search(int beams, int max_tokens, BeamSearchParams params = {}) {
    return {.prompt = tiny_prompt(13),
            .stop = {.max_tokens = max_tokens},
            .output = {.logprobs = 2},
            .n = beams,
            .best_of = beams,
            .beam_search = std::move(params)};
  }

  // Which makes a token's logits the same, whether a beam or a prompt has it.
  bool make_exact() {
    try {
      if (on_gpu()) open_cuda_device(/*deterministic=*/true);
    } catch (const InvalidArgument&) {
      return false;
    }
    return config_.deterministic = true;
  }

  static Answer expect_as_defined(EngineCore& engine, const Request& request) {
    Answer answer = answer_of(engine, request);
    const std::vector<Path> expected = PlainSearch(engine, request).run();
    EXPECT_EQ(answer.error, std::nullopt);
    EXPECT_EQ(answer.responses, 1);
    EXPECT_EQ(answer.choices.size(), expected.size());
    for (const auto& [index, beam] : answer.choices) {
      EXPECT_EQ(beam.tokens, expected.at(index).tokens);
      EXPECT_NEAR(beam.cumulative_logprob.value(), expected.at(index).sum, 2e-4);
    }
    return answer;
  }
};
TM_TEST_ON_EACH_DEVICE(BeamsTest);

TEST_P(BeamsTest, RandomSearchesFollowTheDefinition) {
  if (!make_exact()) GTEST_SKIP() << "this GPU has no deterministic mode";
  // A GPU's kernels take other paths when each thread has several tokens.
  if (on_gpu()) config_.config_overrides = R"({"vocab_size": 9001})";
  config_.kv_cache.tokens_per_block = 4;
  EngineCore engine(config_, audited());
  std::set<FinishReason> reasons;
  for (int round = 0; round < 16 && !HasFailure(); ++round) {
    SCOPED_TRACE(testing::Message() << "round " << round);
    Dice dice(round);
    Request request = search(2, dice.between(1, 12));
    request.prompt = tiny_prompt(dice.between(1, 12), round);
    add_random_beams(request, dice);
    if (round % 4 == 1) request.sampling = {.repetition_penalty = 1.2F, .bias = {{7, 2.0F}}};
    if (round % 5 == 2 && !on_gpu()) {  // it knows only the tiny vocabulary
      request.make_constraint = [] { return std::make_unique<ThirdsConstraint>(); };
    }
    // Stops that the search is sure to meet.
    const std::vector<Token> best = answer_of(engine, request).tokens();
    for (std::size_t i = 1; i < best.size(); i += dice.between(1, 3)) {
      if (round % 3 == 0) request.stop.stop_sequences.push_back({best[i - 1], best[i]});
      if (round % 3 == 1) request.stop.stop_tokens.push_back(best[i]);
    }
    request.stop.min_tokens = std::min(round % 2 * 3, request.stop.max_tokens);
    request.output.streaming = round % 2 == 0;
    for (const auto& [index, beam] : expect_as_defined(engine, request).choices) {
      reasons.insert(beam.finish_reason);
    }
  }
  using enum FinishReason;
  EXPECT_THAT(reasons, testing::ElementsAre(kStopToken, kStopSequence, kLength));
}

TEST_P(BeamsTest, TheWidestSearchFollowsTheDefinition) {
  if (!make_exact()) GTEST_SKIP() << "this GPU has no deterministic mode";
  config_.max_batch_size = config_.max_beam_width = kMaxBeamWidth;
  config_.max_num_tokens = kMaxBeamWidth;
  config_.kv_cache.max_tokens = 4096;
  EngineCore engine(config_, audited());
  Request request = search(kMaxBeamWidth, 2);  // more than the first step has tokens
  request.n = 5;
  expect_as_defined(engine, request);
}

TEST_P(BeamsTest, ABeamHasTheDetailsOfItsOwnTokens) {
  if (!make_exact()) GTEST_SKIP() << "this GPU has no deterministic mode";
  EngineCore engine(config_, audited());
  Request request = search(6, 14);
  request.sampling.repetition_penalty = 1.5F;
  request.output = {.logprobs = 1, .context_logits = true, .generation_logits = true};
  const Answer answer = answer_of(engine, request);
  const std::ptrdiff_t prompt = std::ssize(request.prompt);
  for (const auto& [index, beam] : answer.choices) {
    Request forced{.prompt = request.prompt,
                   .stop = {.max_tokens = 1},
                   .output = {.prompt_logprobs = 1, .context_logits = true}};
    forced.prompt.insert(forced.prompt.end(), beam.tokens.begin(), beam.tokens.end());
    const Answer teacher = answer_of(engine, forced);
    const auto rows = [&](std::ptrdiff_t first, std::ptrdiff_t count) {
      const auto begin = teacher.context_logits.begin() + first * kTinyVocab;
      return std::vector(begin, begin + count * kTinyVocab);
    };
    EXPECT_EQ(answer.context_logits, rows(0, prompt));
    EXPECT_EQ(beam.logits, rows(prompt - 1, 14));
    for (int i = 0; i < 14; ++i) {
      const PositionLogprobs& expected = teacher.prompt_logprobs.at(prompt - 1 + i);
      EXPECT_EQ(beam.logprobs.at(i).chosen.token, beam.tokens[i]);
      EXPECT_EQ(beam.logprobs.at(i).chosen.rank, expected.chosen.rank);
      EXPECT_NEAR(beam.logprobs.at(i).chosen.logprob, expected.chosen.logprob, 1e-5);
      EXPECT_EQ(beam.logprobs.at(i).top.at(0).token, expected.top.at(0).token);
    }
  }
}

TEST_P(BeamsTest, EqualScoresGoToTheBetterParentAndTheLowerToken) {
  config_.config_overrides = R"({"vocab_size": 9001})";
  EngineCore engine(config_, audited());
  Request request = search(3, 2);
  request.logits_processor = [](const LogitsView& view) { std::ranges::fill(view.logits, 1); };
  const Answer answer = answer_of(engine, request);
  for (int i = 0; i < 3; ++i) EXPECT_THAT(answer.tokens(i), testing::ElementsAre(0, i));
}

TEST_P(BeamsTest, BeamsDieAndComeBackWhereFewTokensAreLeft) {
  EngineCore engine(config_, audited());
  Request request = search(4, 12);
  // Three ways, of which only the least likely goes on; then three again.
  request.logits_processor = [](const LogitsView& view) {
    std::ranges::fill(view.logits, -INFINITY);
    const bool opens = view.tokens.size() % 2 == 1;
    for (Token token = 1; token <= 3 && opens; ++token) view.logits[token] = -1.0F * token;
    if (!opens) view.logits[view.tokens.back() == 3 ? 4 : 5] = 0;
  };
  request.sampling.bad_sequences = {{5}};
  const Answer answer = answer_of(engine, request);
  ASSERT_EQ(answer.choices.size(), 1);
  EXPECT_THAT(answer.tokens(), testing::ElementsAre(3, 4, 3, 4, 3, 4, 3, 4, 3, 4, 3, 4));
  request.sampling.bad_sequences = {{4}, {5}};
  EXPECT_THAT(answer_of(engine, request).error.value_or(""), testing::HasSubstr("no token"));
}

TEST_P(BeamsTest, BeamsShareThePromptAndWhatTheyAgreeOn) {
  config_.kv_cache.block_reuse = false;
  std::int64_t most_blocks = 0;
  EngineCore engine(config_, {.after_commit = [&](const Scheduler& scheduler) {
                      scheduler.audit();
                      most_blocks =
                          std::max(most_blocks, scheduler.statistics().kv_cache.used_blocks);
                    }});
  Request request = search(4, 64);
  request.prompt = tiny_prompt(64);
  // The best beam's two best continuations beat all others, so the beams part only at their ends.
  request.logits_processor = [](const LogitsView& view) {
    std::ranges::fill(view.logits, 0);
    view.logits[1] = 50;
    view.logits[2] = view.logits[3] = view.logits[4] =
        0.1F * static_cast<float>(view.tokens.size());
  };
  EXPECT_EQ(answer_of(engine, request).choices.size(), 4);
  engine.audit();
  EXPECT_LE(most_blocks, 128 / 8 + 3 * 2);
}

TEST_P(BeamsTest, ASearchThatCannotRunIsRefusedByName) {
  config_.kv_cache.max_tokens = 128;
  EngineCore engine(config_, audited());
  const auto is_refused = [&](const std::string& words, Request request, const auto& change) {
    change(request);
    return refuses<InvalidArgument>(words, [&] { engine.submit({request}); });
  };
  const auto as_it_is = [](Request&) {};
  EXPECT_TRUE(is_refused("max_beam_width is 8", search(9, 2), as_it_is));
  EXPECT_TRUE(is_refused("holds 4 beams of at most 20 tokens", search(4, 21), as_it_is));
  EXPECT_TRUE(is_refused("falls", search(2, 2, {.widths = {2, 1, 2}}), as_it_is));
  EXPECT_TRUE(is_refused("only 2 beams", search(3, 2, {.widths = {2}}), as_it_is));
  EXPECT_TRUE(is_refused("above best_of", search(3, 2, {.widths = {4}}), as_it_is));
  EXPECT_TRUE(is_refused("early_stopping", search(3, 2, {.early_stopping = 3}), as_it_is));
  EXPECT_TRUE(is_refused("top_k", search(2, 2), [](Request& bad) { bad.sampling.top_k = 5; }));
  // With no limit of its own, it takes what there is.
  EXPECT_EQ(answer_of(engine, search(4, 1000)).tokens(3).size(), 20);
  config_.max_beam_width = 9;
  EXPECT_TRUE(refuses<InvalidArgument>("max_batch_size", [&] { EngineCore{config_}; }));
}

}  // namespace
}  // namespace tokenmill

#include "mix_requests.h"

#include <cmath>

namespace tokenmill {
namespace {

// FP16 rounding moves the tiny model's log-probabilities by thousandths; a wrong context, by
// tenths.
constexpr float kGpuBound = 0.03F;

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

}  // namespace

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

void add_random_beams(Request& request, Dice& dice) {
  SamplingParams& sampling = request.sampling;
  sampling.temperature = sampling.min_p = 0;
  sampling.top_k = 0;
  sampling.top_p = sampling.top_p_decay = 1;
  const int width = dice.between(2, kMixBeams);
  request.best_of = width;
  request.n = dice.between(1, width);
  request.beam_search = {.length_penalty = static_cast<float>(dice.between(-1, 3)) / 2,
                         .early_stopping = dice.between(0, 2),
                         .diversity_rate = dice.one_in(3) ? 0.3F : 0};
  if (dice.one_in(4)) request.beam_search->widths = {1, 1, 2, 2, 2, 2, width};
}

void add_random_segments(Request& request, const EngineInfo& info, Dice& dice) {
  using enum SegmentKind;
  for (const InputSegment& segment :
       {random_segment(info, kEmbeddings, 0, {1, 1, 2}, dice.one_in(4) ? 1 : 2),
        random_segment(info, kPatches, 3, {1, 2, 3}, dice.one_in(4) ? 3 : 4),
        random_segment(info, kFeatures, 9, {1, 3, 2}, dice.between(5, 6)),
        random_segment(info, kPatches, 17, {2, 2, 3}, dice.between(7, 16)),
        random_segment(info, kPatches, 30, {1, 2, 2}, dice.between(17, 18))}) {
    if (segment.end > std::ssize(request.prompt) || dice.one_in(6)) continue;
    request.segments.push_back(segment);
  }
}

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

void expect_exact(const Answer& actual, const Answer& alone) {
  for (const auto& [index, choice] : actual.choices) {
    const ChoiceOutput& expected = alone.choices.at(index);
    const bool cancelled = choice.finish_reason == FinishReason::kCancelled;
    expect_same(choice.tokens, expected.tokens, cancelled);
    expect_same(flatten(choice.logprobs), flatten(expected.logprobs), cancelled);
    EXPECT_TRUE(cancelled || choice.cumulative_logprob == expected.cumulative_logprob);
    expect_same(choice.logits, expected.logits, cancelled);
    expect_same(choice.routed_experts, expected.routed_experts, cancelled);
    expect_same(choice.layer_outputs, expected.layer_outputs, cancelled);
    EXPECT_TRUE(cancelled || choice.finish_reason == expected.finish_reason);
  }
  const bool unanswered = actual.tokens().empty();
  expect_same(flatten(actual.prompt_logprobs), flatten(alone.prompt_logprobs), unanswered);
  expect_same(actual.context_logits, alone.context_logits, unanswered);
}

int expect_close(const Answer& actual, const Request& request, EngineCore& cold) {
  int checked = 0;
  for (const auto& [index, choice] : actual.choices) {
    if (choice.tokens.empty()) continue;
    Request forced{.prompt = request.prompt,
                   .stop = {.max_tokens = 1},
                   .output = {.prompt_logprobs = 0, .context_logits = true},
                   .adapter = request.adapter,
                   .segments = request.segments};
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

}  // namespace tokenmill

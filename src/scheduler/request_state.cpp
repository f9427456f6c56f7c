#include "scheduler/request_state.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <utility>

#include "base/random.h"
#include "fields/fields.h"
#include "scheduler/beam_search.h"

namespace tokenmill {
namespace {

SamplingSettings settings_of(const Request& request, int max_seq_len) {
  const SamplingParams& sampling = request.sampling;
  const auto prompt_length = static_cast<int>(request.prompt.size());
  const int room = max_seq_len - prompt_length;
  SamplingSettings settings{.seed = sampling.seed ? *sampling.seed : random_bits(),
                            .top_p_reset_token = sampling.top_p_reset_token.value_or(-1),
                            .penalty_start = std::min(sampling.prompt_ignore_length, prompt_length),
                            .no_repeat_ngram = sampling.no_repeat_ngram_size,
                            .prompt_length = prompt_length,
                            .min_length = prompt_length + std::min(request.stop.min_tokens, room),
                            .max_length = prompt_length + std::min(request.stop.max_tokens, room),
                            .processed_logprobs = request.output.processed_logprobs ? 1 : 0};
  for_each_field<SamplingParams>([&](const auto& row) {
    if constexpr (requires { row.on_device; }) settings.*row.on_device = sampling.*row.member;
  });
  return settings;
}

std::vector<std::int32_t> lists_of(const Request& request, SamplingSettings& settings) {
  std::vector<std::int32_t> words = request.stop.stop_tokens;
  int taken = 0;
  const auto close_list = [&] {
    const int first = std::exchange(taken, static_cast<int>(words.size()));
    return ListRef{first, taken - first};
  };
  if (!request.stop.ignore_eos) {
    words.insert(words.end(), request.stop.end_tokens.begin(), request.stop.end_tokens.end());
  }
  settings.stop_tokens = close_list();
  for (const std::vector<Token>& bad : request.sampling.bad_sequences) {
    words.push_back(static_cast<int>(bad.size()));
    words.insert(words.end(), bad.begin(), bad.end());
  }
  settings.bad_sequences = close_list();
  std::vector<std::pair<Token, float>> bias = request.sampling.bias;
  if (!std::ranges::is_sorted(bias)) std::ranges::sort(bias);
  for (auto next = bias.begin(); next != bias.end();) {
    const Token token = next->first;
    float sum = 0;
    for (; next != bias.end() && next->first == token; ++next) sum += next->second;
    words.push_back(token);
    words.push_back(std::bit_cast<std::int32_t>(sum));
  }
  settings.bias = close_list();
  return words;
}

PositionLogprobs read_logprobs(const std::int32_t* record, int top) {
  PositionLogprobs logprobs{.chosen = {record[0], std::bit_cast<float>(record[1]), record[2]}};
  const std::int32_t* entry = record + RowFormat::kHeaderWords;
  for (int rank = 1; rank <= top && entry[0] >= 0; ++rank, entry += 2) {
    logprobs.top.push_back({entry[0], std::bit_cast<float>(entry[1]), rank});
    if (entry[0] == logprobs.chosen.token) logprobs.chosen.rank = rank;  // it may tie with others
  }
  return logprobs;
}

void append_logits(std::vector<float>& logits, const std::int32_t* words, int vocab) {
  logits.resize(logits.size() + vocab);
  std::memcpy(&logits[logits.size() - vocab], words, vocab * sizeof(float));
}

bool has_token(const std::vector<Token>& tokens, Token token) {
  return std::ranges::find(tokens, token) != tokens.end();
}

std::uint64_t filter_bit(Token token) { return std::uint64_t{1} << (token & 63); }

}  // namespace

void Sequence::add_outputs(const std::int32_t* record, int first, const StepLimits& limits) {
  for (; outputs_taken < computed; ++outputs_taken) {
    const std::span entry(record + (outputs_taken - first) * limits.output_words,
                          limits.output_words);
    for (const auto& [range, append] : state->outputs) {
      append(news, std::as_bytes(entry).subspan(range.offset, range.bytes));
    }
  }
}

RequestState::RequestState(Request valid, int max_seq_len, std::vector<WantedOutput> wanted)
    : streaming(valid.output.streaming && !valid.beam_search),
      wants_scores(valid.output.prompt_logprobs || valid.output.context_logits),
      request(std::move(valid)),
      settings(settings_of(request, max_seq_len)),
      lists(lists_of(request, settings)),
      outputs(std::move(wanted)),
      sequences(request.beam_search ? 1 : request.best_of.value_or(request.n)),
      open(static_cast<int>(sequences.size())) {
  request.sampling = SamplingParams{};  // all in `settings` and `lists` now
  for (int i = 0; i < settings.stop_tokens.words; ++i) stop_filter |= filter_bit(lists[i]);
  for (const auto& ending : request.stop.stop_sequences) stop_filter |= filter_bit(ending.back());
  const OutputParams& output = request.output;
  const bool sums_logprobs = output.logprobs || open > request.n;
  for (int choice = 0; choice < open; ++choice) {
    Sequence& sequence = sequences[choice];
    sequence.state = this;
    sequence.max_length = settings.max_length;
    sequence.news.index = choice;
    sequence.masked = request.make_constraint != nullptr;
    sequence.processed = request.logits_processor || request.use_batched_logits_processor;
    sequence.format = {static_cast<std::int16_t>(sums_logprobs ? output.logprobs.value_or(0) : -1),
                       static_cast<std::int16_t>(output.generation_logits)};
    if (!outputs.empty()) sequence.output_backlog = 0;
    if (sums_logprobs) sequence.news.cumulative_logprob = 0;
  }
  if (request.beam_search) search = std::make_unique<BeamSearch>(*this);
}

RequestState::~RequestState() = default;

bool RequestState::ends_on(Token token) const {
  return has_token(request.stop.stop_tokens, token) ||
         (!request.stop.ignore_eos && has_token(request.stop.end_tokens, token));
}

bool RequestState::scores(const Sequence& sequence) const {
  return wants_scores && sequence.news.index == 0 && scored < prompt_length() - 1;
}

bool RequestState::awaits_scores() const {
  return wants_scores && sequences[0].status != Sequence::Status::kEnded &&
         std::ssize(sequences[0].tokens) <= prompt_length();
}

RowFormat RequestState::scored_format() const {
  return {static_cast<std::int16_t>(request.output.prompt_logprobs.value_or(-1)),
          static_cast<std::int16_t>(request.output.context_logits)};
}

// The row that gives the first token is also the last row of the prompt's logits.
RowFormat RequestState::first_format(const Sequence& sequence) const {
  RowFormat format = sequence.format;
  if (request.output.context_logits && sequence.news.index == 0) format.logits = 1;
  return format;
}

void RequestState::add_score(const std::int32_t* record) {
  const RowFormat format = scored_format();
  if (format.top >= 0) prompt_logprobs.push_back(read_logprobs(record, format.top));
  if (format.logits != 0) append_logits(context_logits, record + format.logits_offset(), vocab);
  ++scored;
}

void RequestState::add_details(Sequence& sequence, const std::int32_t* record, RowFormat format) {
  ChoiceOutput& news = sequence.news;
  if (news.cumulative_logprob) *news.cumulative_logprob += std::bit_cast<float>(record[1]);
  if (request.output.logprobs) news.logprobs.push_back(read_logprobs(record, format.top));
  const std::int32_t* logits = record + format.logits_offset();
  if (request.output.generation_logits) append_logits(news.logits, logits, vocab);
  if (news.index == 0 && std::ssize(sequence.tokens) == prompt_length() + 1) {
    add_last_context_logits(record, format);
  }
}

void RequestState::add_last_context_logits(const std::int32_t* record, RowFormat format) {
  if (!request.output.context_logits) return;
  append_logits(context_logits, record + format.logits_offset(), vocab);
}

void RequestState::add_beam_details(ChoiceOutput& output, const BeamChoice& choice,
                                    const std::int32_t* record, RowFormat format) const {
  output.cumulative_logprob = choice.sum;
  if (request.output.logprobs) {
    PositionLogprobs& position = output.logprobs.emplace_back(read_logprobs(record, format.top));
    const auto listed = std::ranges::find(position.top, choice.token, &TokenLogprob::token);
    position.chosen = listed != position.top.end()
                          ? *listed
                          : TokenLogprob{choice.token, choice.logprob, choice.token_rank};
  }
  if (request.output.generation_logits) {
    append_logits(output.logits, record + format.logits_offset(), vocab);
  }
}

FinishReason RequestState::stop_reason(std::span<const Token> output, ChoiceOutput& news) const {
  const StopParams& stop = request.stop;
  if (std::ssize(output) <= stop.min_tokens) return FinishReason::kNone;
  if (has_token(stop.stop_tokens, output.back())) return FinishReason::kStopToken;
  if (ends_on(output.back())) return FinishReason::kEndToken;
  for (std::size_t i = 0; i < stop.stop_sequences.size(); ++i) {
    const std::vector<Token>& ending = stop.stop_sequences[i];
    if (ending.size() <= output.size() && std::ranges::equal(ending, output.last(ending.size()))) {
      news.stop_sequence = static_cast<int>(i);
      return FinishReason::kStopSequence;
    }
  }
  return FinishReason::kNone;
}

FinishReason RequestState::add_token(Sequence& sequence, const std::int32_t* record,
                                     RowFormat format) {
  sequence.tokens.push_back(record[0]);
  if (format.top >= 0 || format.logits != 0) add_details(sequence, record, format);
  if ((stop_filter & filter_bit(record[0])) != 0) {
    const FinishReason reason =
        stop_reason(std::span(sequence.tokens).subspan(prompt_length()), sequence.news);
    if (reason != FinishReason::kNone) return reason;
  }
  return std::ssize(sequence.tokens) >= sequence.max_length ? FinishReason::kLength
                                                            : FinishReason::kNone;
}

bool RequestState::finish_encoding(const std::int32_t* record, RowFormat format) {
  append_logits(context_logits, record + format.logits_offset(), vocab);
  if (!std::ranges::all_of(context_logits, [](float value) { return std::isfinite(value); })) {
    context_logits.clear();
    scored = 0;
    return false;
  }
  const EncodingParams& params = request.encoding.value();
  for (std::size_t first = 0; first < context_logits.size(); first += vocab) {
    const auto kept = std::span(context_logits).subspan(first, params.dimensions.value_or(vocab));
    double divisor = 1;
    if (params.normalize.value_or(false)) {
      double squares = 0;
      for (const double value : kept) squares += value * value;
      divisor = std::max(std::sqrt(squares), 1e-12);
    }
    for (const float value : kept) encoding.push_back(static_cast<float>(value / divisor));
  }
  return true;
}

Response RequestState::take_response() {
  Response response{.request = id, .is_final = open == 0, .error = error, .metrics = metrics};
  response.not_ready = not_ready;
  if (search ? search->has_begun() : std::ssize(sequences[0].tokens) > prompt_length()) {
    response.prompt_logprobs = std::exchange(prompt_logprobs, {});
    response.context_logits = std::exchange(context_logits, {});
  }
  response.encoding = std::exchange(encoding, {});
  if (search) {
    response.choices =
        search->take_best(sequences[0].news.finish_reason == FinishReason::kCancelled);
  }
  for (Sequence& sequence : sequences) {
    if (search || (request.encoding && outputs.empty())) break;
    ChoiceOutput& news = sequence.news;
    const int told = prompt_length() + sequence.reported;
    if (told < std::ssize(sequence.tokens)) {
      news.tokens.assign(sequence.tokens.begin() + told, sequence.tokens.end());
      sequence.reported += static_cast<int>(news.tokens.size());
    }
    if (news.tokens.empty() && news.finish_reason == FinishReason::kNone) continue;
    response.choices.push_back(
        std::exchange(news, {.index = news.index, .cumulative_logprob = news.cumulative_logprob}));
  }
  if (std::ssize(response.choices) > request.n) {
    // A choice that was cut short has not earned its high sum.
    std::ranges::stable_sort(response.choices, std::greater{}, [](const ChoiceOutput& choice) {
      return std::pair(choice.finish_reason != FinishReason::kCancelled, choice.cumulative_logprob);
    });
    response.choices.resize(request.n);
    for (int i = 0; i < request.n; ++i) response.choices[i].index = i;
  }
  unreported_steps = 0;
  report_due = false;
  return response;
}

}  // namespace tokenmill

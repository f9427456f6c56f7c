#include "scheduler/beam_search.h"

#include <algorithm>
#include <cmath>

namespace tokenmill {
namespace {

// Makes `to` equal to `from`, which has `rows` rows. The first `kept` are equal already.
template <class T>
void copy_rows_after(std::vector<T>& to, const std::vector<T>& from, int rows, int kept) {
  const std::ptrdiff_t same = rows > 0 ? std::ssize(from) / rows * kept : 0;
  to.resize(same);
  to.insert(to.end(), from.begin() + same, from.end());
}

}  // namespace

BeamSearch::BeamSearch(RequestState& state)
    : state_(state),
      params_(state.request.beam_search.value()),
      leader_(state.sequences.front()),
      followers_(beam_width(state.request) - 1),
      states_(followers_.size() + 1),
      agreed_(state.prompt_length()) {
  states_.front().choice.parent = 0;
  leader_.is_beam = true;
  for (int number = 1; number < beams(); ++number) {
    Sequence& follower = beam(number);
    follower.state = &state;
    follower.is_beam = true;
    follower.masked = leader_.masked;
    follower.processed = leader_.processed;
    follower.news.index = number;
    follower.output_backlog = leader_.output_backlog;
  }
}

int BeamSearch::live_beams() const {
  const auto has_choice = [](const Beam& beam) { return beam.choice.parent >= 0; };
  return static_cast<int>(std::ranges::count_if(states_, has_choice));
}

int BeamSearch::width_at(int position) const {
  const int step = position - state_.prompt_length();
  return step < std::ssize(params_.widths) ? params_.widths[step] : beams();
}

bool BeamSearch::has_endings() const {
  return !state_.request.stop.stop_sequences.empty() || state_.request.beam_endings != nullptr;
}

void BeamSearch::mark_endings(const Sequence& beam, std::span<std::uint32_t> mask) const {
  const Request& request = state_.request;
  const std::span output = std::span(beam.tokens).subspan(state_.prompt_length());
  std::ranges::fill(mask, 0);
  if (std::ssize(output) < request.stop.min_tokens) return;
  std::vector<Token> endings;
  if (request.beam_endings) endings = request.beam_endings(state_.id, output);
  for (const std::span<const Token> ending : request.stop.stop_sequences) {
    const std::size_t before = ending.size() - 1;
    if (before <= output.size() && std::ranges::equal(ending.first(before), output.last(before))) {
      endings.push_back(ending.back());
    }
  }
  for (const Token token : endings) {
    if (token >= 0 && token < state_.vocab) mask[token / 32] |= 1U << token % 32;
  }
}

void BeamSearch::restart() {
  for (int number = 0; number < beams(); ++number) {
    if (is_live(number)) states_[number].choice.parent = 0;
    states_[number].parted = 0;
    beam(number).status = Sequence::Status::kRunning;
    beam(number).adapter = leader_.adapter;
    beam(number).lora_rank_groups = leader_.lora_rank_groups;
    beam(number).long_rope = leader_.long_rope;
  }
  choosing = 0;
}

Beam BeamSearch::give(int number) {
  const Beam given = states_[number];
  if (is_live(number)) states_[number].choice.parent = number;
  return given;
}

int BeamSearch::agree() {
  for (; agreed_ < std::ssize(leader_.tokens); ++agreed_) {
    for (int number = 1; number < beams(); ++number) {
      if (is_live(number) && beam(number).tokens[agreed_] != leader_.tokens[agreed_])
        return agreed_;
    }
  }
  return agreed_;
}

double BeamSearch::score_of(float sum, int length) const {
  return sum == 0 ? 0 : sum / std::pow(length, static_cast<double>(params_.length_penalty));
}

// `otherwise` is its reason, unless a stop token or sequence gives one.
void BeamSearch::offer_ended(const BeamChoice& choice, FinishReason otherwise,
                             const std::int32_t* row, RowFormat format) {
  const Sequence& parent = beam(choice.parent);
  const int prompt = state_.prompt_length();
  const double score = score_of(choice.sum, static_cast<int>(parent.tokens.size()) + 1 - prompt);
  const auto place = std::ranges::upper_bound(ended_, score, std::greater{}, &Ended::score);
  if (place - ended_.begin() >= beams()) return;
  ChoiceOutput& output = ended_.insert(place, {score, parent.news})->output;
  output.tokens.assign(parent.tokens.begin() + prompt, parent.tokens.end());
  output.tokens.push_back(choice.token);
  state_.add_beam_details(output, choice, row, format);
  output.finish_reason = state_.stop_reason(output.tokens, output);
  if (output.finish_reason == FinishReason::kNone) output.finish_reason = otherwise;
  if (std::ssize(ended_) > beams()) ended_.pop_back();
}

void BeamSearch::fork(Sequence& to, Sequence& from, int parted) const {
  const auto length = static_cast<int>(from.tokens.size());
  const int prompt = state_.prompt_length();
  const int generated = std::max(parted - prompt, 0);
  copy_rows_after(to.tokens, from.tokens, length, parted);
  copy_rows_after(to.news.logprobs, from.news.logprobs, length - prompt, generated);
  copy_rows_after(to.news.logits, from.news.logits, length - prompt, generated);
  copy_rows_after(to.news.routed_experts, from.news.routed_experts, length, parted);
  copy_rows_after(to.news.layer_outputs, from.news.layer_outputs, length, parted);
  to.outputs_taken = from.outputs_taken;
  to.constraint.reset();
  to.constrained = 0;
  to.forked_from = &from;
}

bool BeamSearch::follow(const BeamRecord* records, std::span<const std::int32_t* const> rows,
                        RowFormat format) {
  const auto position = static_cast<int>(leader_.tokens.size());
  const bool is_last = position + 1 >= leader_.max_length;
  const int width = width_at(position);
  // In the order of their places, which settles ties.
  std::vector<std::pair<const BeamChoice*, FinishReason>> ending;
  for (const BeamRecord& record : std::span(records, beams())) {
    if (record.ended.parent >= 0) ending.emplace_back(&record.ended, FinishReason::kStopSequence);
    const BeamChoice& going = record.beam.choice;
    if (is_last && going.parent >= 0 && going.place < width) {
      ending.emplace_back(&going, FinishReason::kLength);
    }
  }
  std::ranges::sort(ending, {}, [](const auto& one) { return one.first->place; });
  for (const auto& [choice, reason] : ending)
    offer_ended(*choice, reason, rows[choice->parent], format);

  for (int number = 0; number < beams(); ++number) {
    states_[number] = records[number].beam;
    const int parent = states_[number].choice.parent;
    if (parent >= 0 && parent != number) fork(beam(number), beam(parent), states_[number].parted);
  }
  for (int number = 0; number < beams(); ++number) {
    if (!is_live(number)) continue;
    const BeamChoice& choice = states_[number].choice;
    beam(number).tokens.push_back(choice.token);
    state_.add_beam_details(beam(number).news, choice, rows[choice.parent], format);
  }
  has_begun_ = true;
  return is_last || !is_live(0) || is_over(position + 1 - state_.prompt_length());
}

bool BeamSearch::is_over(int length) const {
  if (std::ssize(ended_) < beams()) return false;
  if (params_.early_stopping == 1) return true;
  if (params_.early_stopping == 2 && params_.length_penalty > 0) {
    length = leader_.max_length - state_.prompt_length();
  }
  return std::ranges::none_of(states_, [&](const Beam& live) {
    return live.choice.parent >= 0 && score_of(live.choice.sum, length) > ended_.back().score;
  });
}

std::vector<ChoiceOutput> BeamSearch::take_best(bool cut_short) {
  const int wanted = state_.request.n;
  std::vector<ChoiceOutput> best;
  for (Ended& one : ended_) best.push_back(std::move(one.output));
  for (int rank = 0; cut_short && std::ssize(best) < wanted; ++rank) {
    ChoiceOutput& output = best.emplace_back();
    for (int number = 0; number < beams() && has_begun_; ++number) {
      if (!is_live(number) || states_[number].rank != rank) continue;
      const std::vector<Token>& tokens = beam(number).tokens;
      output = beam(number).news;
      output.tokens.assign(tokens.begin() + state_.prompt_length(), tokens.end());
    }
    output.finish_reason = FinishReason::kCancelled;
  }
  best.resize(std::min<std::size_t>(best.size(), wanted));
  for (int index = 0; index < std::ssize(best); ++index) best[index].index = index;
  return best;
}

}  // namespace tokenmill

#include "scheduler/step_builder.h"

#include "scheduler/beam_search.h"

namespace tokenmill {
namespace {

int words_to_upload(const RequestState& state) {
  return state.long_lists_uploaded ? 0 : static_cast<int>(state.lists.size());
}

TowerAdapter tower_adapter_of(const Sequence& sequence) {
  if (!sequence.state->adapts_tower) return {};
  return {sequence.adapter, sequence.lora_rank_groups};
}

}  // namespace

// Returns how many positions have pages: at least `positions` if it could get them.
int StepBuilder::reserve(Sequence& sequence, int positions) {
  const int covered = cache_.covered(sequence.slot);
  if (covered >= positions) return covered;
  std::int64_t budget = capacity_.allowance(sequence);
  return cache_.grow(sequence.slot, positions, budget);
}

// Returns the span's `draft_end`. Where pages are short, the drafter stops early.
int StepBuilder::reserve_for_drafter(Sequence& sequence, int span_end) {
  if (sequence.processed || sequence.is_beam) return 0;
  const int wanted = std::min(span_end + draft_reach_, sequence.slot_length - 1);
  return std::min(wanted, reserve(sequence, wanted));
}

bool StepBuilder::must_await_mask(const Sequence& sequence) {
  if (!sequence.awaits_mask()) return false;
  awaits_masks_ = true;
  return true;
}

bool StepBuilder::resume(Sequence& sequence) {
  if (cache_.covered(sequence.slot) > 0) return true;
  std::int64_t budget = capacity_.allowance(sequence);
  const std::size_t copies = plan_.copies.size();
  if (!cache_.resume(sequence.slot, budget, plan_)) return false;
  sequence.in_flight += static_cast<int>(plan_.copies.size() - copies);
  return true;
}

// With pages available, it is only waiting for them to move.
void StepBuilder::note_if_starved(Sequence& sequence) {
  if (cache_.store().available() < cache_.block_cost()) starved_.push_back(&sequence);
}

int StepBuilder::logit_room(RowFormat format) const {
  const int room = limits_.logit_rows - plan_.totals.logit_rows;
  return format.logits != 0 ? std::min(room, limits_.returned_rows - returned_rows_) : room;
}

bool StepBuilder::has_table_room(const Sequence& sequence) const {
  return table_entries_ + cache_.table_entries(sequence.slot) <= limits_.table_entries;
}

void StepBuilder::add_generation(Sequence& sequence, int drafts) {
  // The last token is never computed, and the device keeps a span short of it.
  const int last = sequence.slot_length - 1;
  if (sequence.planned_least >= last || must_await_mask(sequence)) return;
  const RowFormat format = sequence.format;
  const bool takes_drafts = !sequence.processed && !sequence.slow_masks && !sequence.retried;
  int width = std::min({drafts > 0 && takes_drafts ? 1 + drafts : 1, last - sequence.planned_least,
                        rows_left(), logit_room(format)});
  if (width <= 0) return;
  const int covered = reserve(sequence, std::min(sequence.planned_most + width, last));
  if (covered < last) width = std::min(width, covered - sequence.planned_most);
  if (width <= 0) return note_if_starved(sequence);
  const int draft_end =
      draft_reach_ > 0 ? reserve_for_drafter(sequence, sequence.planned_most + width) : 0;
  if (!has_table_room(sequence)) return;
  append(sequence,
         {.tokens = width, .sampled = width, .sampled_format = format, .draft_end = draft_end});
  sequence.planned_least += 1;
}

void StepBuilder::add_chunk(Sequence& sequence, int tokens) {
  if (must_await_mask(sequence)) return;
  if (!resume(sequence)) return note_if_starved(sequence);
  const RequestState& state = *sequence.state;
  if (sequence.needs_setup &&
      std::ssize(plan_.lists) + words_to_upload(state) > limits_.upload_list_words) {
    return;
  }
  if (output_backlog_ + sequence.output_backlog > limits_.output_backlog) return;
  Span span{.start = sequence.planned_least,
            .scored_format = state.scored_format(),
            .sampled_format = state.first_format(sequence)};
  int end = std::min(sequence.fed, span.start + std::min(tokens, rows_left()));
  end = finish_whole_segment(sequence, span.start, end);
  // Only the token-by-token scan replays drafts, and it is slow for a whole prompt.
  if (cache_.replays_at(sequence.slot, span.start)) end = std::min(end, span.start + 1);
  // Rows from here on need logits.
  const bool scores = state.scores(sequence);
  const bool samples = !sequence.is_beam || !state.search->has_begun();
  const int first_logit =
      std::max(span.start, scores ? state.scored : sequence.fed - (samples ? 1 : 0));
  const RowFormat widest{.logits =
                             static_cast<std::int16_t>(span.sampled_format.logits |
                                                       (scores ? span.scored_format.logits : 0))};
  end = std::min(end, first_logit + logit_room(widest));
  const int least_end = limits_.whole_inputs ? sequence.fed : span.start + 1;
  const auto end_by = [&](int most) {
    const PromptSegment* cut = state.segments.cut_at(most);
    return cut != nullptr ? cut->begin : most;
  };
  end = end_by(end);
  if (end < least_end) return;
  end = end_by(std::min(end, reserve(sequence, end)));
  if (end < least_end) return note_if_starved(sequence);
  if (draft_reach_ > 0 && end == sequence.fed) span.draft_end = reserve_for_drafter(sequence, end);
  if (!has_table_room(sequence)) return;
  end = fetch_features(sequence, span.start, end);
  if (end < least_end) return;

  if (const int position = cache_.snapshot_position(sequence.slot, span.start, end)) {
    std::int64_t budget = capacity_.allowance(sequence);
    if (cache_.reserve_snapshot(sequence.slot, position, budget)) span.snapshot_at = position;
    // A span takes one snapshot.
    if (cache_.snapshot_position(sequence.slot, position, end) > 0) end = position;
  }
  span.tokens = end - span.start;
  span.sampled = samples && end == sequence.fed ? 1 : 0;
  span.scored = std::max(end - span.sampled - first_logit, 0);
  span.input = static_cast<int>(plan_.tokens.size());
  plan_.tokens.insert(plan_.tokens.end(), sequence.tokens.begin() + span.start,
                      sequence.tokens.begin() + end + 1 - span.sampled);
  if (const std::optional<EncodingParams>& encoding = state.request.encoding) {
    plan_.tokens.push_back(encoding->prompt_tokens);
    plan_.tokens.insert(plan_.tokens.end(), encoding->token_types.begin() + span.start,
                        encoding->token_types.begin() + end);
  }
  add_segment_rows(sequence, span.start, end);
  if (sequence.is_beam && span.sampled > 0) {
    span.beam = static_cast<int>(plan_.beams.size());
    begin_beam_group(sequence, 1, state.search->width_at(end));
  }
  append(sequence, span);
  sequence.planned_least = end;
}

// Like `reserve`, for all of the beams.
int StepBuilder::reserve_for_beams(Sequence& leader, int positions) {
  positions = std::min(positions, reserve(leader, positions));
  if (positions <= leader.planned_least) return positions;
  BeamPages& pages = cache_.beam_pages(leader.slot);
  std::int64_t budget = 0;
  if (pages.grow(positions, budget)) return positions;
  budget = capacity_.allowance(leader);
  return pages.grow(positions, budget) ? positions : 0;
}

// For the spans that are appended next.
void StepBuilder::begin_beam_group(Sequence& leader, int spans, int width) {
  BeamSearch& search = *leader.state->search;
  StepTotals& totals = plan_.totals;
  const bool given = search.choosing == 0;
  const auto group = static_cast<int>(plan_.beam_groups.size());
  plan_.beam_groups.push_back({.first_beam = static_cast<int>(plan_.beams.size()),
                               .beams = search.beams(),
                               .first_span = static_cast<int>(plan_.spans.size()),
                               .spans = spans,
                               .given = given ? 1 : 0,
                               .position = leader.planned_least,
                               .shared = cache_.beam_pages(leader.slot).shared(),
                               .width = width,
                               .diversity_rate = search.diversity_rate(),
                               .record = totals.result_words});
  const bool has_endings = width > 0 && search.has_endings();
  for (int number = 0; number < search.beams(); ++number) {
    plan_.beams.push_back({.slot = search.beam(number).slot,
                           .group = group,
                           .endings = has_endings && number < spans ? totals.mask_rows++ : -1,
                           .given = given ? search.give(number) : Beam{}});
  }
  if (has_endings) ++totals.host_work;
  if (width == 0) return;
  ++search.choosing;
  totals.result_words += search.beams() * static_cast<int>(sizeof(BeamRecord) / 4);
}

void StepBuilder::add_beams(Sequence& leader) {
  BeamSearch& search = *leader.state->search;
  const int beams = search.beams();
  const int start = leader.planned_least;
  const int behind = static_cast<int>(leader.tokens.size()) - 1 - start;
  const bool chooses = behind <= 0;
  int tokens = std::min(std::max(behind, 1), rows_left() / beams);
  if (tokens == 0 || start >= leader.slot_length - 1) return;
  if (chooses && logit_room(leader.format) < beams) return;
  // Within one block, so that recomputing takes no more pages than searching did.
  tokens = std::min(tokens, cache_.page_tokens() - start % cache_.page_tokens());
  if (reserve_for_beams(leader, start + tokens) < start + tokens) {
    if (cache_.store().available() < cache_.largest_page_cost()) starved_.push_back(&leader);
    return;
  }
  if (table_entries_ + beams * cache_.table_entries(leader.slot) > limits_.table_entries) return;

  const auto first_beam = static_cast<int>(plan_.beams.size());
  begin_beam_group(leader, beams, chooses ? search.width_at(start + 1) : 0);
  for (int number = 0; number < beams; ++number) {
    Sequence& beam = search.beam(number);
    Span span{.tokens = tokens,
              .sampled = chooses ? 1 : 0,
              .sampled_format = leader.format,
              .beam = first_beam + number};
    if (!chooses && search.is_live(number)) {
      span.start = start;
      span.input = static_cast<int>(plan_.tokens.size());
      plan_.tokens.insert(plan_.tokens.end(), beam.tokens.begin() + start,
                          beam.tokens.begin() + start + tokens + 1);
    } else if (!chooses) {
      span.tokens = 1;  // which the device leaves inert
    }
    beam.planned_most = start;
    append(beam, span);
    if (number > 0) cache_.beam_pages(leader.slot).write_tables(number, plan_.spans.back(), plan_);
  }
  leader.planned_least += tokens;
}

// A chunk that starts in such a segment takes all of it if the step has room, whatever its share.
int StepBuilder::finish_whole_segment(const Sequence& sequence, int start, int end) const {
  const PromptSegment* cut = sequence.state->segments.cut_at(end);
  if (cut == nullptr || cut->begin > start || end == start) return end;
  return cut->end - start <= limits_.rows - plan_.totals.rows ? cut->end : end;
}

// Returns how far the chunk can go with the features that there is room for.
int StepBuilder::fetch_features(const Sequence& sequence, int start, int end) {
  const RequestState& state = *sequence.state;
  for (const PromptSegment& segment : state.segments.within(start, end)) {
    if (!segment.content->needs_tower()) continue;
    if (features_.fetch(state.feature_scope, segment, tower_adapter_of(sequence), plan_) ==
        nullptr) {
      return segment.begin;
    }
  }
  return end;
}

// For the chunk that is appended next, whose features have been fetched.
void StepBuilder::add_segment_rows(Sequence& sequence, int start, int end) {
  const RequestState& state = *sequence.state;
  const std::span<const PromptSegment> segments = state.segments.within(start, end);
  if (segments.empty()) return;
  plan_.segments.rows.resize(plan_.totals.rows + end - start);
  const std::span rows = std::span(plan_.segments.rows).last(end - start);
  state.segments.place(start, rows);
  sequence.features.reset();
  std::vector<float>& given = plan_.segments.given;
  for (const PromptSegment& segment : segments) {
    const SegmentContent& content = *segment.content;
    std::shared_ptr<const Features> features;
    if (content.needs_tower()) {
      features = features_.fetch(state.feature_scope, segment, tower_adapter_of(sequence), plan_);
      if (end < segment.end) sequence.features = features;
    }
    const std::int64_t width = std::ssize(content.values) / (segment.end - segment.begin);
    for (int at = std::max(start, segment.begin); at < std::min(end, segment.end); ++at) {
      SegmentRow& row = rows[at - start];
      if (content.kind != SegmentKind::kEmbeddings) row.image_end = segment.end;
      if (features != nullptr) {
        row.source = features->rows.first + at - segment.begin;
        continue;
      }
      row.source = static_cast<int>(std::ssize(given) / limits_.segment_width);
      const auto values = content.values.begin() + (at - segment.begin) * width;
      given.insert(given.end(), values, values + width);
      given.resize(given.size() + limits_.segment_width - width);  // text has no DeepStack parts
    }
  }
}

void StepBuilder::group_by_adapter() {
  if (plan_.totals.lora_rank_groups == 0) return;
  std::ranges::stable_sort(plan_.spans, {}, &Span::adapter);
  int rows = 0;
  int logit_rows = 0;
  for (Span& span : plan_.spans) {
    span.first_row = std::exchange(rows, rows + span.tokens);
    span.first_logit = std::exchange(logit_rows, logit_rows + span.scored + span.sampled);
  }
}

void StepBuilder::set_up(Sequence& sequence, Span& span) {
  RequestState& state = *sequence.state;
  const int first =
      state.has_long_lists() ? state.long_lists.first : sequence.slot * kSlotListWords;
  const int words = words_to_upload(state);
  SlotSetup setup{.settings = state.settings,
                  .uploaded = {static_cast<int>(plan_.lists.size()), words},
                  .heap = {first, words}};
  setup.settings.max_length = sequence.slot_length;
  setup.settings.choice = sequence.news.index;
  for (ListRef* list :
       {&setup.settings.stop_tokens, &setup.settings.bad_sequences, &setup.settings.bias}) {
    list->first += first;
  }
  span.setup = static_cast<int>(plan_.setups.size());
  plan_.setups.push_back(setup);
  plan_.lists.insert(plan_.lists.end(), state.lists.begin(), state.lists.begin() + words);
  state.long_lists_uploaded = state.has_long_lists();
}

void StepBuilder::append(Sequence& sequence, Span span) {
  StepTotals& totals = plan_.totals;
  if (std::exchange(sequence.needs_setup, false)) set_up(sequence, span);
  span.slot = sequence.slot;
  span.adapter = sequence.adapter;
  span.long_rope = sequence.long_rope ? 1 : 0;
  span.rope_offset = sequence.state->segments.rope_offset(sequence.planned_most + span.tokens);
  totals.lora_rank_groups = std::max<int>(totals.lora_rank_groups, sequence.lora_rank_groups);
  span.first_row = std::exchange(totals.rows, totals.rows + span.tokens);
  span.first_logit = totals.logit_rows;
  totals.logit_rows += span.scored + span.sampled;
  span.record = totals.result_words;
  totals.result_words = span.output_record(limits_.vocab);
  if (sequence.output_backlog >= 0) {
    span.output_backlog = std::exchange(sequence.output_backlog, 0);
    output_backlog_ += span.output_backlog;
    totals.result_words += (span.output_backlog + span.tokens) * limits_.output_words;
  }
  if (span.sampled > 0 && sequence.masked) {
    span.first_mask = std::exchange(totals.mask_rows, totals.mask_rows + span.sampled);
  }
  if (span.first_mask >= 0 || (span.sampled > 0 && sequence.processed)) ++totals.host_work;
  returned_rows_ +=
      span.scored * span.scored_format.logits + span.sampled * span.sampled_format.logits;
  const int holder = sequence.is_beam ? sequence.state->sequences.front().slot : span.slot;
  table_entries_ += cache_.table_entries(holder);
  cache_.write_tables(holder, span, plan_);

  totals.max_span_tokens = std::max(totals.max_span_tokens, span.tokens);
  totals.context_tokens += sequence.planned_most + span.tokens;
  totals.attended_pairs +=
      std::int64_t{span.tokens} * (2 * sequence.planned_most + span.tokens + 1) / 2;
  sequence.planned_most += span.tokens;
  ++sequence.in_flight;
  plan_.spans.push_back(span);
}

}  // namespace tokenmill

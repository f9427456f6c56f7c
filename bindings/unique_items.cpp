#include "unique_items.h"

#include <algorithm>
#include <utility>

namespace tokenmill::bindings {
namespace {

constexpr std::size_t kKeptStates = 32;  // more than a step has drafts
constexpr std::size_t kKeptSearches = 4096;
// A search that runs out of either lets its token through. If nothing new can follow after all, the
// request fails at that point, and still no repeat is written.
constexpr int kProbesPerMask = 200'000;
constexpr std::size_t kLongestSearch = 512;

bool has_bit(std::span<const std::uint32_t> mask, std::uint32_t token) {
  return (mask[token / 32] >> token % 32 & 1) != 0;
}

}  // namespace

Spellings::Spellings(std::vector<std::string> spelled) : tokens(std::move(spelled)) {
  of_byte.fill(-1);
  for (std::uint32_t token = 0; token < tokens.size(); ++token) {
    const std::string& text = tokens[token];
    if (text.empty()) continue;
    const auto first = static_cast<unsigned char>(text[0]);
    by_first_byte[first].push_back(token);
    if (text.size() == 1) of_byte[first] = static_cast<int>(token);
    if (text.find_first_of("\",]}") != std::string::npos) closing.push_back(token);
  }
}

UniqueItems::UniqueItems(std::shared_ptr<const std::vector<JsonPlace>> places,
                         std::shared_ptr<const Spellings> spellings)
    : places_(std::move(places)),
      spellings_(std::move(spellings)),
      states_{State{JsonCursor(*places_)}} {}

void UniqueItems::forbid_repeats(std::span<std::uint32_t> mask, const Allows& allows) {
  // Reasoning may come before the JSON, which never holds a raw control character.
  State& state = states_.back();
  const int control = spellings_->of_byte[1];
  state.in_free_text = control >= 0 && has_bit(mask, control);
  if (state.in_free_text) return;

  Search search{allows, {}, kProbesPerMask};
  JsonCursor next = state.cursor;
  const auto check = [&](std::uint32_t token) {
    if (!has_bit(mask, token)) return;
    next = state.cursor;
    search.path = {token};
    if (next.read(spellings_->tokens[token]) && can_differ(next, search)) return;
    mask[token / 32] &= ~(1U << token % 32);
  };
  std::ranges::for_each(spellings_->closing, check);
  if (!state.cursor.may_repeat()) return;
  for (int byte = 0; byte < 256; ++byte) {
    const auto letter = static_cast<char>(byte);
    next = state.cursor;
    if (next.read({&letter, 1}) && !next.may_repeat()) continue;
    std::ranges::for_each(spellings_->by_first_byte[byte], check);
  }
}

bool UniqueItems::can_differ(const JsonCursor& cursor, Search& search) {
  if (!cursor.may_repeat() || search.path.size() > kLongestSearch) return true;
  std::string summary = cursor.summary();
  if (const auto known = searched_.find(summary); known != searched_.end()) return known->second;
  const bool differs = find_difference(cursor, search);
  if (searched_.size() >= kKeptSearches) searched_.clear();
  if (search.probes_left >= 0) searched_.emplace(std::move(summary), differs);
  return differs;
}

// Looks for bytes that the grammar allows after the search's path and that leave all earlier items.
// Those that leave them at once are tried first, which in an unconstrained string takes one probe.
bool UniqueItems::find_difference(const JsonCursor& cursor, Search& search) {
  std::vector<std::pair<std::uint32_t, JsonCursor>> alike;
  // Outside a string, white space changes nothing.
  const auto [first, end] = cursor.in_string() ? std::pair(0x20, 0x100) : std::pair(0x21, 0x7F);
  for (int byte = first; byte < end; ++byte) {
    const int token = spellings_->of_byte[byte];
    if (token < 0) continue;
    if (--search.probes_left < 0) return true;
    search.path.push_back(token);
    const bool allowed = search.allows(search.path);
    search.path.pop_back();
    if (!allowed) continue;
    JsonCursor next = cursor;
    if (!next.read(spellings_->tokens[token])) continue;
    if (!next.may_repeat()) return true;
    alike.emplace_back(token, std::move(next));
  }
  return std::ranges::any_of(alike, [&](const auto& step) {
    search.path.push_back(step.first);
    const bool differs = can_differ(step.second, search);
    search.path.pop_back();
    return differs;
  });
}

void UniqueItems::advance(int token) {
  const State& last = states_.back();
  // The token that ends free text can also begin the JSON.
  State next{last.in_free_text ? JsonCursor(*places_) : last.cursor};
  next.cursor.read(spellings_->tokens[token]);
  states_.push_back(std::move(next));
  if (states_.size() > kKeptStates) states_.pop_front();
}

void UniqueItems::roll_back(int count) { states_.erase(states_.end() - count, states_.end()); }

}  // namespace tokenmill::bindings

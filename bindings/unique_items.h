#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <functional>
#include <span>
#include <unordered_map>

#include "json_cursor.h"

namespace tokenmill::bindings {

// A vocabulary's bytes, indexed for `UniqueItems`.
struct Spellings {
  explicit Spellings(std::vector<std::string> spelled);

  std::vector<std::string> tokens;     // a special token has none
  std::vector<std::uint32_t> closing;  // those that can end an item
  std::array<std::vector<std::uint32_t>, 256> by_first_byte{};
  std::array<int, 256> of_byte{};  // the token that is that byte alone, or -1
};

// Enforces what no context-free grammar can: that an array's items, or an object's keys, differ.
// It takes from the grammar's masks each token that completes a repeat, or after which the grammar
// allows nothing but a repeat.
class UniqueItems {
 public:
  // Whether the grammar allows these tokens next.
  using Allows = std::function<bool(std::span<const std::uint32_t>)>;

  UniqueItems(std::shared_ptr<const std::vector<JsonPlace>> places,
              std::shared_ptr<const Spellings> spellings);

  void forbid_repeats(std::span<std::uint32_t> mask, const Allows& allows);
  void advance(int token);
  void roll_back(int count);

 private:
  struct State {
    JsonCursor cursor;
    bool in_free_text = false;
  };
  struct Search {
    const Allows& allows;
    std::vector<std::uint32_t> path;
    int probes_left;
  };

  bool can_differ(const JsonCursor& cursor, Search& search);
  bool find_difference(const JsonCursor& cursor, Search& search);

  std::shared_ptr<const std::vector<JsonPlace>> places_;
  std::shared_ptr<const Spellings> spellings_;
  std::deque<State> states_;  // the newest last, after those that drafts may roll back to
  std::unordered_map<std::string, bool> searched_;  // by `JsonCursor::summary`
};

}  // namespace tokenmill::bindings

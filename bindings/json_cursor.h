#pragma once

#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace tokenmill::bindings {

// What a schema asks of the values at some paths. Members lead to other places, by index, or to -1
// if nothing below them must be unique.
struct JsonPlace {
  bool unique_items = false;
  bool unique_keys = false;
  std::map<std::string, int, std::less<>> by_key{};
  int other_key = -1;
  std::vector<int> by_index{};
  int later_index = -1;
};

// Follows JSON text that a grammar keeps valid, and notices where an item or a key comes twice.
// Values are compared without white space, and with one spelling for each escape and number.
// Copies are cheap: they share the items that have been seen.
class JsonCursor {
 public:
  // The first place is that of the whole value. They outlive the cursor.
  explicit JsonCursor(const std::vector<JsonPlace>& places) : places_(&places) {}

  // False if the text completes a repeat; the cursor is then of no further use.
  bool read(std::string_view text);
  // Whether an unfinished item or key is, so far, like an earlier one.
  bool may_repeat() const;
  // Equal for cursors that face the same choices until their items end.
  std::string summary() const;
  bool in_string() const { return in_string_; }

 private:
  struct Seen {
    std::string text;
    std::shared_ptr<const Seen> before;
    std::size_t hash;  // of this text and all before
  };
  struct Container {
    const JsonPlace* place = nullptr;
    bool is_array = false;
    bool at_key = false;
    int index = 0;
    int member = -1;  // the place of the value that is being read
    // Where in `text_` the unfinished item or key begins, if it must be unique.
    std::size_t start = std::string::npos;
    std::size_t key_start = 0;
    std::shared_ptr<const Seen> seen{};
  };

  bool read_byte(char byte);
  bool read_in_string(char byte);
  void open(bool is_array);
  void begin_member();
  bool end_number();
  bool end_value();
  bool end_key();
  bool end_unique(Container& container);

  const std::vector<JsonPlace>* places_;
  std::vector<Container> open_;
  std::string text_;  // as much as unfinished items and keys need
  std::string escape_;
  std::string number_;  // or a word, such as true
  bool in_string_ = false;
};

}  // namespace tokenmill::bindings

#include "json_cursor.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <utility>

namespace tokenmill::bindings {
namespace {

constexpr std::size_t kNotUnique = std::string::npos;
// Strings are kept decoded, between bytes that UTF-8 never holds.
constexpr char kQuote = '\xFF';

// Surrogates are written one by one, so a pair differs from the character that it stands for. The
// grammar lets only keys that the schema does not name have either.
void append_escaped(std::string& text, std::string_view escape) {
  constexpr std::string_view kLetters = "bfnrt";
  if (escape[1] != 'u') {
    const std::size_t found = kLetters.find(escape[1]);
    text += found == std::string_view::npos ? escape[1] : "\b\f\n\r\t"[found];
    return;
  }
  unsigned code = 0;
  std::from_chars(escape.data() + 2, escape.data() + escape.size(), code, 16);
  const int more = code < 0x80 ? 0 : (code < 0x800 ? 1 : 2);
  text += static_cast<char>(std::array{0U, 0xC0U, 0xE0U}[more] | code >> 6 * more);
  for (int i = more - 1; i >= 0; --i) text += static_cast<char>(0x80 | (code >> 6 * i & 0x3F));
}

// 1, 1.0 and 1e0 are one number. An integer keeps all its digits.
std::string plain_number(const std::string& written) {
  double value = 0;
  const char* end = written.data() + written.size();
  if (std::from_chars(written.data(), end, value).ec != std::errc()) return written;
  if (value == 0) return "0";
  if (written.find_first_of(".eE") == std::string::npos) return written;
  std::array<char, 400> digits{};  // holds any double without an exponent
  return {digits.data(),
          std::to_chars(digits.begin(), digits.end(), value, std::chars_format::fixed).ptr};
}

}  // namespace

bool JsonCursor::read(std::string_view text) {
  return std::ranges::all_of(text, [&](char byte) { return read_byte(byte); });
}

bool JsonCursor::may_repeat() const {
  for (const Container& container : open_) {
    if (container.start == kNotUnique) continue;
    const std::string_view begun = std::string_view(text_).substr(container.start);
    for (const Seen* seen = container.seen.get(); seen != nullptr; seen = seen->before.get()) {
      const std::string_view text = seen->text;
      if (text.starts_with(begun) && text.substr(begun.size()).starts_with(number_)) return true;
      // More digits may not be allowed, and then the number is what it is now.
      if (!number_.empty() && text.starts_with(std::string(begun) + plain_number(number_))) {
        return true;
      }
    }
  }
  return false;
}

std::string JsonCursor::summary() const {
  std::string summary;
  for (const Container& one : open_) {
    const std::ptrdiff_t place = one.place != nullptr ? one.place - places_->data() : -1;
    summary += std::to_string(place) + ' ' + std::to_string(one.seen ? one.seen->hash : 0) + ' ';
  }
  return summary + text_ + kQuote + number_ + kQuote + escape_;
}

bool JsonCursor::read_byte(char byte) {
  if (in_string_) return read_in_string(byte);
  if (open_.empty() && byte != '[' && byte != '{') return true;
  if (std::string_view(" \t\r\n\"[]{},:").find(byte) == std::string_view::npos) {
    number_ += byte;
    return true;
  }
  if (!number_.empty() && !end_number()) return false;
  switch (byte) {
    case '"':
      in_string_ = true;
      text_ += kQuote;
      return true;
    case '[':
    case '{':
      text_ += byte;
      open(byte == '[');
      return true;
    case ']':
    case '}':
      text_ += byte;
      open_.pop_back();
      return end_value();
    case ',':
      text_ += byte;
      ++open_.back().index;
      begin_member();
      return true;
    default:
      return true;
  }
}

bool JsonCursor::read_in_string(char byte) {
  if (byte == '\\' || !escape_.empty()) {
    escape_ += byte;
    if (escape_.size() == (escape_.starts_with("\\u") ? 6 : 2)) {
      append_escaped(text_, std::exchange(escape_, {}));
    }
    return true;
  }
  text_ += byte == '"' ? kQuote : byte;
  if (byte != '"') return true;
  in_string_ = false;
  return open_.back().at_key ? end_key() : end_value();
}

void JsonCursor::open(bool is_array) {
  const int place = open_.empty() ? 0 : open_.back().member;
  open_.push_back({.place = place < 0 ? nullptr : &(*places_)[place], .is_array = is_array});
  begin_member();
}

void JsonCursor::begin_member() {
  const auto unfinished = [](const Container& one) { return one.start != kNotUnique; };
  if (std::ranges::none_of(open_, unfinished)) text_.clear();
  Container& inner = open_.back();
  inner.at_key = !inner.is_array;
  inner.key_start = text_.size();
  if (inner.place == nullptr) return;
  const JsonPlace& place = *inner.place;
  if (inner.is_array ? place.unique_items : place.unique_keys) inner.start = text_.size();
  const bool listed = inner.index < std::ssize(place.by_index);
  if (inner.is_array) inner.member = listed ? place.by_index[inner.index] : place.later_index;
}

bool JsonCursor::end_number() {
  text_ += plain_number(std::exchange(number_, {}));
  return end_value();
}

bool JsonCursor::end_value() { return open_.empty() || end_unique(open_.back()); }

bool JsonCursor::end_key() {
  Container& inner = open_.back();
  inner.at_key = false;
  if (inner.place == nullptr) return true;
  const std::string_view quoted = std::string_view(text_).substr(inner.key_start);
  const auto found = inner.place->by_key.find(quoted.substr(1, quoted.size() - 2));
  inner.member = found != inner.place->by_key.end() ? found->second : inner.place->other_key;
  return end_unique(inner);
}

bool JsonCursor::end_unique(Container& container) {
  if (container.start == kNotUnique) return true;
  std::string item = text_.substr(std::exchange(container.start, kNotUnique));
  for (const Seen* seen = container.seen.get(); seen != nullptr; seen = seen->before.get()) {
    if (seen->text == item) return false;
  }
  const std::size_t hash =
      std::hash<std::string>()(item) + 31 * (container.seen ? container.seen->hash : 1);
  container.seen = std::make_shared<Seen>(Seen{std::move(item), container.seen, hash});
  return true;
}

}  // namespace tokenmill::bindings

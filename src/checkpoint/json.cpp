#include "checkpoint/json.h"

#include <algorithm>
#include <limits>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "checkpoint/file.h"

namespace tokenmill {
namespace {

std::size_t non_finite_length(std::string_view rest) {
  for (const std::string_view word : {"NaN", "Infinity", "-Infinity"}) {
    if (rest.starts_with(word)) return word.size();
  }
  return 0;
}

// Quotes Python's bare non-finite numbers, and bounds the nesting before anything recurses over it.
std::string strict_json(std::string_view document, const std::string& origin) {
  std::string strict;
  strict.reserve(document.size());
  int depth = 0;
  bool quoted = false;
  for (std::size_t i = 0; i < document.size(); ++i) {
    const char c = document[i];
    if (c == '"') {
      quoted = !quoted;
    } else if (quoted) {
      if (c == '\\' && i + 1 < document.size()) strict += document[i++];
    } else if (c == '{' || c == '[') {
      require<CheckpointError>(++depth <= Json::kMaxDepth, "{} is nested more than {} levels deep",
                               origin, Json::kMaxDepth);
    } else if (c == '}' || c == ']') {
      --depth;
    } else if (const std::size_t length = non_finite_length(document.substr(i)); length > 0) {
      strict += text("\"{}\"", document.substr(i, length));
      i += length - 1;
      continue;
    }
    strict += document[i];
  }
  return strict;
}

void check_json_size(std::int64_t bytes, const std::string& origin) {
  require<CheckpointError>(bytes <= Json::kMaxBytes, "{} holds {} of JSON, and the limit is {}",
                           origin, byte_size(bytes), byte_size(Json::kMaxBytes));
}

}  // namespace

struct Json::Document {
  nlohmann::json root;
  std::string origin;
};

Json Json::parse_any(std::string_view document, const std::string& origin) {
  check_json_size(static_cast<std::int64_t>(document.size()), origin);
  const std::string strict = strict_json(document, origin);
  nlohmann::json root;
  try {
    root = nlohmann::json::parse(strict);
  } catch (const nlohmann::json::parse_error& error) {
    // The parser's own message quotes the input, which need not be text.
    const std::string_view read = std::string_view(strict).substr(0, error.byte - 1);
    fail<CheckpointError>("{} is not valid UTF-8 JSON at line {}; correct or replace it", origin,
                          1 + std::ranges::count(read, '\n'));
  } catch (const nlohmann::json::out_of_range&) {
    fail<CheckpointError>("{} holds a number that is too large; correct or replace it", origin);
  }
  const auto parsed = std::make_shared<const Document>(Document{std::move(root), origin});
  return {parsed, &parsed->root, ""};
}

Json Json::parse(std::string_view document, const std::string& origin) {
  Json root = parse_any(document, origin);
  require<CheckpointError>(root.is_object(), "{} must hold a JSON object", origin);
  return root;
}

Json Json::read_list(const std::string& path) {
  const File file(path);
  check_json_size(file.size(), path);
  Json root = parse_any(file.read(0, file.size()), path);
  require<CheckpointError>(root.is_array(), "{} must hold a JSON array", path);
  return root;
}

Json Json::read(const std::string& path) {
  const File file(path);
  check_json_size(file.size(), path);
  return parse(file.read(0, file.size()), path);
}

bool Json::present() const { return stated() && !value_->is_null(); }
bool Json::is_object() const { return stated() && value_->is_object(); }
bool Json::is_array() const { return stated() && value_->is_array(); }
bool Json::is_string() const { return stated() && value_->is_string(); }
bool Json::is_flag() const { return stated() && value_->is_boolean(); }
bool Json::is_number() const { return stated() && value_->is_number(); }

Json Json::operator[](const std::string& key) const {
  const nlohmann::json* member = nullptr;
  if (present()) {
    if (!is_object()) refuse("it must be an object");
    if (const auto found = value_->find(key); found != value_->end()) member = &*found;
  }
  return {document_, member, key_.empty() ? key : key_ + "." + key};
}

std::vector<std::string> Json::keys() const {
  std::vector<std::string> keys;
  if (!present()) return keys;
  if (!is_object()) refuse("it must be an object");
  for (const auto& member : value_->items()) keys.push_back(member.key());
  return keys;
}

std::vector<Json> Json::items() const {
  constexpr std::size_t kMaxItems = 1 << 18;
  std::vector<Json> items;
  if (!present()) return items;
  if (!is_array()) refuse("it must be a list");
  if (value_->size() > kMaxItems) refuse(text("a list may have {} items at most", kMaxItems));
  for (const nlohmann::json& item : *value_) {
    items.push_back({document_, &item, text("{:.200}[{}]", key_, items.size())});
  }
  return items;
}

std::int64_t Json::integer(std::int64_t least, std::int64_t most) const {
  if (stated() && value_->is_number_integer()) {
    const auto value = value_->get<std::int64_t>();
    const bool wrapped = value_->is_number_unsigned() && value < 0;
    if (!wrapped && value >= least && value <= most) return value;
  }
  refuse(text("it must be a whole number from {} to {}", least, most));
}

double Json::positive() const {
  using Limits = std::numeric_limits<float>;
  if (stated() && value_->is_number()) {
    const auto value = value_->get<double>();
    if (value >= Limits::min() && value <= Limits::max()) return value;
  }
  refuse("it must be a positive number");
}

double Json::bound() const {
  if (is_object()) return (*this)["__float__"].bound();
  if (is_string() && string() == "Infinity") return std::numeric_limits<double>::infinity();
  if (stated() && value_->is_number() && value_->get<double>() >= 0) return value_->get<double>();
  refuse("it must be zero, a positive number or Infinity");
}

double Json::number() const {
  if (!is_number()) refuse("it must be a number");
  return value_->get<double>();
}

std::string Json::dump() const { return stated() ? value_->dump() : "null"; }

std::string Json::string() const {
  if (!is_string()) refuse("it must be a string");
  return value_->get<std::string>();
}

int Json::integer_or(int fallback, int least, int most) const {
  return present() ? static_cast<int>(integer(least, most)) : fallback;
}

double Json::positive_or(double fallback) const { return present() ? positive() : fallback; }

bool Json::flag_or(bool fallback) const {
  if (!present()) return fallback;
  if (!value_->is_boolean()) refuse("it must be true or false");
  return value_->get<bool>();
}

std::string Json::string_or(const std::string& fallback) const {
  return present() ? string() : fallback;
}

void Json::refuse(const std::string& advice) const {
  constexpr std::size_t kShown = 100;
  std::string value = stated() ? value_->dump(-1, ' ', /*ensure_ascii=*/true) : "missing";
  if (value.size() > kShown) value = value.substr(0, kShown) + "...";
  fail<CheckpointError>("{}: {:.200} is {}; {}", document_->origin, key_, value, advice);
}

}  // namespace tokenmill

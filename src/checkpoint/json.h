#pragma once

#include <cstdint>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <vector>

namespace tokenmill {

// A value in a JSON document, which may be missing. It knows where it came from, so every accessor
// throws a `CheckpointError` that names the file, the key and what was expected.
class Json {
 public:
  static constexpr std::int64_t kMaxBytes = 64 << 20;
  static constexpr int kMaxDepth = 32;

  // The document must be an object. A BOM is skipped; Python's bare NaN and Infinity read as
  // strings. `origin` names it in errors.
  static Json parse(std::string_view document, const std::string& origin);
  static Json read(const std::string& path);
  static Json read_list(const std::string& path);  // a file that holds an array instead

  bool stated() const { return value_ != nullptr; }  // even as null
  bool present() const;                              // stated, and not null
  bool is_object() const;
  bool is_array() const;
  bool is_string() const;
  bool is_flag() const;
  bool is_number() const;

  // Members of a value that is not present are missing, and it has no keys and no items.
  Json operator[](const std::string& key) const;
  std::vector<std::string> keys() const;
  std::vector<Json> items() const;

  std::int64_t integer(std::int64_t least, std::int64_t most) const;
  double positive() const;  // within FP32's range
  double bound() const;     // zero, positive, or infinity as Python or transformers writes it
  double number() const;
  std::string string() const;
  std::string dump() const;  // as JSON; "null" if it is missing

  // These give `fallback` for a value that is not present.
  int integer_or(int fallback, int least, int most) const;
  double positive_or(double fallback) const;
  bool flag_or(bool fallback) const;
  std::string string_or(const std::string& fallback) const;

  // Throws "<origin>: <key> is <value>; <advice>".
  [[noreturn]] void refuse(const std::string& advice) const;

 private:
  struct Document;

  static Json parse_any(std::string_view document, const std::string& origin);
  Json(std::shared_ptr<const Document> document, const nlohmann::json* value, std::string key)
      : document_(std::move(document)), value_(value), key_(std::move(key)) {}

  std::shared_ptr<const Document> document_;
  const nlohmann::json* value_;
  std::string key_;
};

}  // namespace tokenmill

#include "models/spec_file/formula.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cmath>

#include "base/error.h"

namespace tokenmill {
namespace {

constexpr std::size_t kLongestFormula = 300;  // which bounds the recursion

bool is_word_letter(char c) { return std::isalnum(static_cast<unsigned char>(c)) != 0 || c == '_'; }

// What a formula has without a key is passed on, because an `else` may still replace it.
struct Term {
  Json value;
  std::string lacks{};  // the key that is missing, or whose null cannot be computed with
};

// By recursive descent, from the operators that bind least. They bind as Python's do.
class FormulaParser {
 public:
  FormulaParser(const Json& formula, const FormulaInputs& inputs)
      : formula_(formula), inputs_(inputs), source_(formula.string()), rest_(source_) {}

  Json run() {
    if (source_.size() > kLongestFormula) {
      formula_.refuse(text("a formula may have {} characters at most", kLongestFormula));
    }
    const Term result = fallback();
    skip_spaces();
    if (!rest_.empty()) refuse_syntax();
    if (!result.value.stated()) formula_.refuse(text("config.json gives no {}", result.lacks));
    return result.value;
  }

 private:
  Term fallback() {
    Term left = logic("or");
    while (take("else")) {
      Term right = logic("or");
      if (!left.value.present()) left = std::move(right);
    }
    return left;
  }

  Term logic(std::string_view word) {
    const bool any = word == "or";
    const auto operand = [&] { return any ? logic("and") : negation(); };
    Term left = operand();
    while (take(word)) {
      const Term right = operand();
      if (!left.value.present() || flag(left) != any) {
        left = lacking(left, right).value_or(right);
        if (left.value.present()) flag(left);
      }
    }
    return left;
  }

  Term negation() {
    if (!take("not")) return comparison();
    const Term term = negation();
    return term.value.present() ? truth(!flag(term)) : absent(term);
  }

  Term comparison() {
    Term left = sum();
    const std::string_view sign = take_any({"==", "!=", "<=", ">=", "<", ">", "in"});
    if (sign.empty()) return left;
    const Term right = sum();
    if (sign == "==" || sign == "!=") {
      if (!left.value.stated() || !right.value.stated()) return left.value.stated() ? right : left;
      return truth(same_value(left.value, right.value) == (sign == "=="));
    }
    if (auto lack = lacking(left, right)) return *lack;
    if (sign == "in") {
      if (!right.value.is_array()) refuse_type(right, "a list");
      const auto is_left = [&](const Json& item) { return same_value(item, left.value); };
      return truth(std::ranges::any_of(right.value.items(), is_left));
    }
    const double excess = number(left) - number(right);
    return truth(excess == 0 ? sign.size() == 2 : (excess < 0) == (sign[0] == '<'));
  }

  Term sum() {
    Term left = product();
    for (std::string_view sign; !(sign = take_any({"+", "-"})).empty();) {
      left = compute(left, sign, product());
    }
    return left;
  }

  Term product() {
    Term left = power();
    for (std::string_view sign; !(sign = take_any({"*", "//", "/", "%"})).empty();) {
      left = compute(left, sign, power());
    }
    return left;
  }

  Term power() {
    if (take("-")) return compute(of_number(0), "-", power());
    const Term base = indexed();
    return take("**") ? compute(base, "**", power()) : base;
  }

  Term indexed() {
    Term term = atom();
    while (take("[")) {
      const Term index = fallback();
      if (!take("]")) refuse_syntax();
      if (auto lack = lacking(term, index)) {
        term = *lack;
        continue;
      }
      if (!term.value.is_array()) refuse_type(term, "a list");
      const std::vector<Json> items = term.value.items();
      const double at = number(index);
      if (at < 0 || at >= static_cast<double>(items.size()) || at != std::floor(at)) {
        formula_.refuse(text("the list has {} items, and none at {}", items.size(), at));
      }
      term.value = items[static_cast<std::size_t>(at)];
    }
    return term;
  }

  Term atom() {
    if (take("(")) {
      Term inner = fallback();
      if (!take(")")) refuse_syntax();
      return inner;
    }
    if (take("$")) return key();
    if (take("layer")) {
      if (!inputs_.layer) formula_.refuse("only the options under layers can use \"layer\"");
      return of_number(*inputs_.layer);
    }
    if (const std::string_view word = take_any({"true", "false", "null"}); !word.empty()) {
      return {json_value(std::string(word)), "value in place of null"};
    }
    if (const std::string_view quote = take_any({"'", "\""}); !quote.empty()) {
      const std::size_t end = rest_.find(quote);
      if (end == std::string_view::npos) refuse_syntax();
      const std::string raw(rest_.substr(0, end));
      rest_.remove_prefix(end + 1);
      return {json_value(json_quoted(raw))};
    }
    double value = 0;
    const auto [end, error] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), value);
    if (error != std::errc{}) refuse_syntax();
    rest_.remove_prefix(end - rest_.data());
    return of_number(value);
  }

  Term key() {
    std::string path = word();
    Json value = inputs_.config[path];
    while (rest_.starts_with('.')) {
      rest_.remove_prefix(1);
      const std::string member = word();
      value = value[member];
      path += "." + member;
    }
    return {value, path};
  }

  std::string word() {
    std::string found(rest_.begin(), std::ranges::find_if_not(rest_, is_word_letter));
    if (found.empty()) refuse_syntax();
    rest_.remove_prefix(found.size());
    return found;
  }

  Term compute(const Term& left, std::string_view sign, const Term& right) const {
    if (auto lack = lacking(left, right)) return *lack;
    const double a = number(left);
    const double b = number(right);
    if (sign == "+") return of_number(a + b);
    if (sign == "-") return of_number(a - b);
    if (sign == "*") return of_number(a * b);
    if (sign == "/") return of_number(a / b);
    if (sign == "//") return of_number(std::floor(a / b));
    return of_number(sign == "%" ? a - b * std::floor(a / b) : std::pow(a, b));
  }

  static Term absent(const Term& term) { return {json_value("{}")["none"], term.lacks}; }
  static std::optional<Term> lacking(const Term& one, const Term& other) {
    if (one.value.present() && other.value.present()) return std::nullopt;
    return absent(one.value.present() ? other : one);
  }
  static Term truth(bool holds) { return {json_value(holds ? "true" : "false")}; }
  Term of_number(double value) const {
    if (!std::isfinite(value)) formula_.refuse("it does not give a finite number");
    return {json_value(text("{}", value))};
  }
  double number(const Term& term) const {
    if (!term.value.is_number()) refuse_type(term, "a number");
    return term.value.number();
  }
  bool flag(const Term& term) const {
    if (!term.value.is_flag()) refuse_type(term, "true or false");
    return term.value.flag_or(false);
  }

  void skip_spaces() {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\n"), rest_.size()));
  }
  bool take(std::string_view token) {
    skip_spaces();
    if (!rest_.starts_with(token)) return false;
    const bool goes_on = rest_.size() > token.size() && is_word_letter(rest_[token.size()]);
    if (is_word_letter(token[0]) && goes_on) return false;
    rest_.remove_prefix(token.size());
    return true;
  }
  // Empty if none comes next.
  std::string_view take_any(std::initializer_list<std::string_view> tokens) {
    for (const std::string_view token : tokens) {
      if (take(token)) return token;
    }
    return {};
  }
  [[noreturn]] void refuse_syntax() const {
    formula_.refuse(
        text("it is not a value or a formula: look at character {}. A key of config.json is "
             "written as $name",
             source_.size() - rest_.size() + 1));
  }
  [[noreturn]] void refuse_type(const Term& term, const char* wanted) const {
    formula_.refuse(text("it has {:.60} where it needs {}", term.value.dump(), wanted));
  }

  const Json& formula_;
  const FormulaInputs& inputs_;
  std::string source_;
  std::string_view rest_;
};

}  // namespace

bool names_keys(const Json& value) {
  return value.is_string() && value.string().find('$') != std::string::npos;
}

Json evaluate(const Json& formula, const FormulaInputs& inputs) {
  return FormulaParser(formula, inputs).run();
}

std::string with_keys_filled_in(const Json& value, const FormulaInputs& inputs) {
  std::vector<std::string> parts;
  if (value.is_object()) {
    for (const std::string& key : value.keys()) {
      parts.push_back(json_quoted(key) + ":" + with_keys_filled_in(value[key], inputs));
    }
    return "{" + comma_list(parts) + "}";
  }
  if (!value.is_array()) return (names_keys(value) ? evaluate(value, inputs) : value).dump();
  for (const Json& item : value.items()) parts.push_back(with_keys_filled_in(item, inputs));
  return "[" + comma_list(parts) + "]";
}

void collect_named_keys(const Json& value, std::set<std::string>& keys) {
  if (value.is_object()) {
    for (const std::string& key : value.keys()) collect_named_keys(value[key], keys);
  } else if (value.is_array()) {
    for (const Json& item : value.items()) collect_named_keys(item, keys);
  } else if (value.is_string()) {
    const std::string source = value.string();
    for (auto at = source.begin(); (at = std::find(at, source.end(), '$')) != source.end();) {
      ++at;
      keys.emplace(at, std::find_if(at, source.end(),
                                    [](char c) { return !is_word_letter(c) && c != '.'; }));
    }
  }
}

bool same_value(const Json& one, const Json& other) {
  return one.is_number() && other.is_number() ? one.number() == other.number()
                                              : one.dump() == other.dump();
}

Json json_value(const std::string& json) {
  return Json::parse("{\"its value\":" + json + "}", "model_spec")["its value"];
}

std::string json_quoted(const std::string& raw) {
  std::string quoted = "\"";
  for (const char c : raw) {
    const bool plain = static_cast<unsigned char>(c) >= ' ' && c != '"' && c != '\\';
    quoted += plain ? std::string(1, c) : text("\\u{:04x}", int{c});
  }
  return quoted + '"';
}

}  // namespace tokenmill

#include "models/spec_file/options.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/spelling.h"

namespace tokenmill {
namespace {

constexpr std::size_t kLongestPath = 500;

template <class Number>
std::string range_in_words(const OptionRange<Number>& range) {
  const std::string kind = range.multiple > 1            ? text("a multiple of {}", range.multiple)
                           : std::is_same_v<Number, int> ? "a whole number"
                                                         : "a number";
  return text("{} from {} to {}{}", kind, range.least, range.most,
              range.or_none ? ", or null" : "");
}

}  // namespace

std::optional<Json> Options::given(const char* name) const {
  if (!mapping_) return std::nullopt;
  if (!mapping_->is_object()) return name == std::string_view("name") ? mapping_ : std::nullopt;
  const Json value = (*mapping_)[name];
  return value.stated() ? std::optional(value) : std::nullopt;
}

std::optional<Json> Options::raw(const char* name, const std::string& type, const char* meaning,
                                 const Tables& tables) {
  if (!lists()) return given(name);
  const auto is_this = [&](const OptionRow& row) {
    return row.table == table_ && row.name == name;
  };
  if (std::ranges::none_of(*edit_.rows, is_this)) {
    edit_.rows->push_back({table_, name, type, meaning, tables});
  }
  return std::nullopt;
}

std::optional<Json> Options::any(const char* name, const std::string& type, const char* meaning) {
  std::optional<Json> value = raw(name, type, meaning);
  if (!value) return value;
  const FormulaInputs inputs{*edit_.checkpoint, edit_.layer};
  if (names_keys(*value)) return evaluate(*value, inputs);
  if (value->dump().find('$') == std::string::npos) return value;
  const std::string filled = with_keys_filled_in(*value, inputs);
  return Json::parse(text("{{\"{}\":{}}}", name, filled), "model_spec")[name];
}

std::optional<Json> Options::computed(const char* name, const std::string& type,
                                      const char* meaning) {
  std::optional<Json> value = raw(name, type, meaning);
  if (!value || !value->is_string()) return value;
  return evaluate(*value, {*edit_.checkpoint, edit_.layer});
}

void Options::refuse(const char* name, const Json& value, const std::string& wanted) const {
  const Json written = given(name).value_or(value);
  const std::string where = edit_.layer ? text(" in layer {}", *edit_.layer) : "";
  const bool is_formula = written.is_string() && written.dump() != value.dump();
  written.refuse((is_formula ? text("that gives {:.60}{}, and ", value.dump(), where) : "") +
                 "it must be " + wanted);
}

void Options::flag(const char* name, bool& member, const char* meaning) {
  const std::optional<Json> value = computed(name, "true or false", meaning);
  if (!value) return;
  if (!value->is_flag()) refuse(name, *value, "true or false");
  member = value->flag_or(false);
}

template <class Number>
std::optional<double> Options::number(const char* name, const OptionRange<Number>& range,
                                      const char* meaning) {
  const std::optional<Json> value = computed(name, range_in_words(range), meaning);
  if (!value) return std::nullopt;
  if (range.or_none && (!value->present() || (value->is_number() && value->number() == 0)))
    return 0;
  const double number = value->is_number() ? value->number() : NAN;
  const bool divides = !std::is_same_v<Number, int> || std::fmod(number, range.multiple) == 0;
  if (!(number >= range.least && number <= range.most && divides)) {
    refuse(name, *value, range_in_words(range));
  }
  return number;
}

void Options::integer(const char* name, int& member, const OptionRange<int>& range,
                      const char* meaning) {
  if (const auto value = number(name, range, meaning)) member = static_cast<int>(*value);
}

void Options::real(const char* name, float& member, const OptionRange<double>& range,
                   const char* meaning) {
  if (const auto value = number(name, range, meaning)) member = static_cast<float>(*value);
}

void Options::reals(const char* name, std::vector<float>& member, const char* meaning) {
  const char* type = "a list of numbers from -1000 to 1000";
  const std::optional<Json> list = any(name, type, meaning);
  if (!list) return;
  if (!list->is_array()) refuse(name, *list, type);
  member.clear();
  for (const Json& item : list->items()) {
    if (!item.is_number() || std::abs(item.number()) > 1000) refuse(name, *list, type);
    member.push_back(static_cast<float>(item.number()));
  }
}

void Options::path(const char* name, std::string& member, const char* meaning, bool may_be_empty) {
  const char* type = may_be_empty ? "a name, or null" : "a name";
  const std::optional<Json> value = any(name, type, meaning);
  if (!value) return;
  if (value->present() && !value->is_string()) refuse(name, *value, type);
  member = value->string_or("");
  if ((member.empty() && !may_be_empty) || member.size() > kLongestPath) refuse(name, *value, type);
}

void Options::flagged_path(const char* name, bool& flag, std::string& member, const char* meaning) {
  std::string stated;
  path(name, stated, meaning, /*may_be_empty=*/true);
  if (given(name)) flag = !stated.empty();
  if (!stated.empty()) member = stated;
}

std::optional<int> Options::chosen(const char* name, const std::vector<const char*>& names,
                                   const char* meaning) {
  const std::string type = "one of " + comma_list(names);
  const std::optional<Json> value = any(name, type, meaning);
  if (!value) return std::nullopt;
  const auto found = std::ranges::find(names, value->is_string() ? value->string() : "");
  if (found == names.end()) refuse(name, *value, type);
  return static_cast<int>(found - names.begin());
}

void Options::section(const char* name, const Tables& tables, const char* meaning, const Fill& fill,
                      const std::function<void()>& remove) {
  const char* type = remove ? "a mapping, true or null" : "a mapping";
  std::optional<Json> value = raw(name, type, meaning, tables);
  if (!value && !lists()) return;
  if (value && !value->is_object() && !(value->is_string() && !names_keys(*value))) {
    const Json on =
        names_keys(*value) ? evaluate(*value, {*edit_.checkpoint, edit_.layer}) : *value;
    if (!remove || (on.present() && !on.is_flag())) refuse(name, on, type);
    if (!on.flag_or(false)) return remove();
    value.reset();
  }
  Options own(edit_, tables.front(), value);
  fill(own);
}

void check_option_names(const Json& mapping, const Options::Tables& tables,
                        const std::vector<OptionRow>& rows) {
  std::map<std::string, const OptionRow*> known;
  std::vector<std::string> names;
  for (const OptionRow& row : rows) {
    if (std::ranges::count(tables, row.table) == 0) continue;
    known[row.name] = &row;
    names.push_back(row.name);
  }
  if (mapping.is_string() && !names_keys(mapping) && !known.contains("name")) {
    mapping.refuse("it must be a mapping");
  }
  if (!mapping.is_object()) return;
  for (const std::string& key : mapping.keys()) {
    const Json value = mapping[key];
    const auto row = known.find(key);
    if (row == known.end()) {
      const std::string nearest = nearest_name(key, names);
      value.refuse(nearest.empty()
                       ? "there is no such option. These can go here: " + comma_list(names)
                       : text("there is no such option; did you mean {}?", nearest));
    }
    if (row->second->tables.empty()) continue;
    for (const Json& item : value.is_array() ? value.items() : std::vector{value}) {
      check_option_names(item, row->second->tables, rows);
    }
  }
}

}  // namespace tokenmill

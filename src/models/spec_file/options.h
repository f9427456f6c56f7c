#pragma once

#include <functional>

#include "models/spec.h"
#include "models/spec_file/formula.h"
#include "models/spec_file/option_rows.h"

namespace tokenmill {

// What the options of one spec file act on.
struct SpecEdit {
  ModelSpec& spec;
  const ModelConfig* checkpoint = nullptr;  // for formulas
  const ModelConfig* config = nullptr;      // as the base reads it
  std::optional<int> layer{};
  std::set<std::string> found_ops{};  // by the current rule, in any layer
  // If these are set, options are listed and not read.
  std::vector<OptionRow>* rows = nullptr;
  std::vector<std::string>* incomplete_tables = nullptr;
};

template <class Number>
struct OptionRange {
  Number least;
  Number most;
  bool or_none = false;  // null or 0, either of which gives 0
  int multiple = 1;
};

// One mapping of a spec file. A table of options is a function that calls this once for each, so
// that one function reads the options and lists them. An absent option changes nothing. Users store
// these names: add to them, and never change one.
class Options {
 public:
  using Fill = std::function<void(Options&)>;
  using Tables = std::vector<std::string>;
  template <class Value>
  using Choices = std::vector<std::pair<const char*, Value>>;

  Options(SpecEdit& edit, std::string table, std::optional<Json> mapping = std::nullopt)
      : edit_(edit), table_(std::move(table)), mapping_(std::move(mapping)) {}

  SpecEdit& edit() const { return edit_; }
  bool lists() const { return edit_.rows != nullptr; }
  // As it is written, if it is.
  std::optional<Json> given(const char* name) const;
  // The same, and lists it.
  std::optional<Json> raw(const char* name, const std::string& type, const char* meaning,
                          const Tables& tables = {});
  // With its formulas evaluated.
  std::optional<Json> any(const char* name, const std::string& type, const char* meaning);
  // For a number or a flag, of which any text is a formula.
  std::optional<Json> computed(const char* name, const std::string& type, const char* meaning);

  void flag(const char* name, bool& member, const char* meaning);
  void integer(const char* name, int& member, const OptionRange<int>& range, const char* meaning);
  void real(const char* name, float& member, const OptionRange<double>& range, const char* meaning);
  void reals(const char* name, std::vector<float>& member, const char* meaning);
  // Of a module or a tensor. If it may be empty, null is too.
  void path(const char* name, std::string& member, const char* meaning, bool may_be_empty = false);
  // The same, for a name that is used only if a flag is set.
  void flagged_path(const char* name, bool& flag, std::string& member, const char* meaning);
  template <class Value>
  void choice(const char* name, Value& member, const Choices<Value>& choices, const char* meaning) {
    std::vector<const char*> names;
    names.reserve(choices.size());
    for (const auto& one : choices) names.push_back(one.first);
    if (const std::optional<int> at = chosen(name, names, meaning)) member = choices[*at].second;
  }

  // A mapping, or just its `name`. With `remove`, it may also be true, false or null.
  void section(const char* name, const Tables& tables, const char* meaning, const Fill& fill,
               const std::function<void()>& remove = {});
  template <class Part>
  void optional(const char* name, const char* table, const char* meaning, std::optional<Part>& part,
                const Part& fresh, void (*fill)(Options&, Part&)) {
    section(
        name, {table}, meaning,
        [&](Options& own) { fill(own, part ? *part : part.emplace(fresh)); },
        [&] { part.reset(); });
  }
  // The same mapping, for options that are listed in another table.
  Options under(const char* table) const { return {edit_, table, mapping_}; }

  // Says how many members of the struct the table accounts for. A test fails once it has more.
  template <class Struct>
  void covers(const Struct& /*part*/, int members) const {
    if (lists() && members != member_count<Struct>()) edit_.incomplete_tables->push_back(table_);
  }

  // `value` is what the option `name` came to.
  [[noreturn]] void refuse(const char* name, const Json& value, const std::string& wanted) const;

 private:
  struct AnyMember {
    template <class T>
    operator T() const;  // NOLINT(google-explicit-constructor): it stands for any member
  };
  template <class Struct, class... Members>
  static constexpr int member_count() {
    if constexpr (requires { Struct{Members{}..., {}}; }) {
      return member_count<Struct, Members..., AnyMember>();
    }
    return sizeof...(Members);
  }

  std::optional<int> chosen(const char* name, const std::vector<const char*>& names,
                            const char* meaning);
  template <class Number>
  std::optional<double> number(const char* name, const OptionRange<Number>& range,
                               const char* meaning);

  SpecEdit& edit_;
  std::string table_;
  std::optional<Json> mapping_;
};

// Refuses a name that is in none of the tables, at any depth, and suggests the nearest.
void check_option_names(const Json& mapping, const Options::Tables& tables,
                        const std::vector<OptionRow>& rows);

}  // namespace tokenmill

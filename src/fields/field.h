#pragma once

// What a table of fields is. The tables are in fields.h.

#include <cstdint>
#include <limits>
#include <optional>
#include <string_view>
#include <tuple>
#include <type_traits>

namespace tokenmill {

// Of a number, or of each in a list. NaN is in no range.
struct Range {
  static constexpr std::int64_t kInt32Max = std::numeric_limits<std::int32_t>::max();
  static constexpr std::int64_t kInt64Max = std::numeric_limits<std::int64_t>::max();
  std::int64_t least = -kInt32Max;
  std::int64_t most = kInt32Max;
  bool above = false;  // `least` itself is outside
};

template <class Of, class Value>
struct Field {
  std::string_view name;
  Value Of::*member;
  const char* meaning = "";  // for docs/arguments.md, if a Python argument points here
  std::optional<Range> range{};
};

// NOLINTNEXTLINE(bugprone-macro-parentheses): `name` is a member
#define TM_FIELD(name, ...) (Field<Of, decltype(Of::name)>{#name, &Of::name, __VA_ARGS__})

// A struct's rows, in the order of its members. A table costs nothing to compile until it is used.
template <class Of>
inline constexpr std::tuple<> kFields{};

template <class T>
concept HasFields = std::tuple_size_v<decltype(kFields<T>)> >
0;

template <class Of, class... Rows>
constexpr bool lists_each_member_once(const Rows&... rows) {
  const auto count = [&](std::string_view name) { return (int{rows.name == name} + ...); };
  constexpr bool fills = requires(Of of) { Of{of.*rows.member...}; };
  constexpr bool leaves_one = requires(Of of) { Of{of.*rows.member..., {}}; };
  return fills && !leaves_one && ((count(rows.name) == 1) && ...);
}

// Calls `use` with all the rows at once.
template <class Of, class Use>
auto with_fields(Use use) {
  constexpr auto check = [](const auto&... rows) { return lists_each_member_once<Of>(rows...); };
  static_assert(std::apply(check, kFields<Of>), "give each member one row, in the struct's order");
  return std::apply(use, kFields<Of>);
}

template <class Of, class Visit>
void for_each_field(Visit visit) {
  with_fields<Of>([&](const auto&... rows) { (visit(rows), ...); });
}

}  // namespace tokenmill

#pragma once

#ifdef __CUDACC__  // fmt 9 takes nvcc for a compiler without constexpr, and then needs it
#define FMT_USE_CONSTEXPR 1
#endif
#include <fmt/core.h>

#include <cstdint>
#include <string>

namespace tokenmill {

// fmt's implementation is compiled once, behind this function: other files stay quick to build and
// the library needs no libfmt at run time. Use `text`, never `fmt::format`.
std::string vtext(fmt::string_view pattern, fmt::format_args args);

template <class... Args>
std::string text(fmt::format_string<const Args&...> pattern, const Args&... args) {
  return vtext(pattern, fmt::make_format_args(args...));
}

// Such as "1, 2, 4".
template <class Values>
std::string comma_list(const Values& values) {
  std::string list;
  for (const auto& value : values) list += text("{}{}", list.empty() ? "" : ", ", value);
  return list;
}

// Such as "1.50 GiB".
std::string byte_size(std::int64_t bytes);

}  // namespace tokenmill

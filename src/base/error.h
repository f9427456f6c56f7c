#pragma once

#include "base/format.h"
#include "tokenmill/error.h"

namespace tokenmill {

// A message names the value that is wrong and, where there is one, the way out.
template <class E = InvalidArgument, class... Args>
[[noreturn]] void fail(fmt::format_string<const Args&...> pattern, const Args&... args) {
  throw E(vtext(pattern, fmt::make_format_args(args...)));
}

template <class E = InvalidArgument, class... Args>
void require(bool condition, fmt::format_string<const Args&...> pattern, const Args&... args) {
  if (!condition) [[unlikely]]
    fail<E, Args...>(pattern, args...);
}

}  // namespace tokenmill

#define FMT_HEADER_ONLY
#include "base/format.h"

#include <fmt/format.h>

namespace tokenmill {

std::string vtext(fmt::string_view pattern, fmt::format_args args) {
  return fmt::vformat(pattern, args);
}

std::string byte_size(std::int64_t bytes) {
  if (bytes < 1024) return text("{} B", bytes);
  auto size = static_cast<double>(bytes) / 1024;
  for (const char* unit : {"KiB", "MiB", "GiB"}) {
    if (size < 1024) return text("{:.2f} {}", size, unit);
    size /= 1024;
  }
  return text("{:.2f} TiB", size);
}

}  // namespace tokenmill

#pragma once

#include <atomic>

#include "base/format.h"

namespace tokenmill {

enum class Severity { kDebug, kInfo, kWarning, kError, kOff };

std::atomic<Severity>& least_severity();  // that is written
void write_log(Severity severity, const std::string& message);

template <class... Args>
void log_line(Severity severity, fmt::format_string<const Args&...> pattern, const Args&... args) {
  write_log(severity, vtext(pattern, fmt::make_format_args(args...)));
}

// Whether an environment variable is set to anything but "" or "0".
bool environment_flag(const char* name);

}  // namespace tokenmill

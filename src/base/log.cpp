#include "base/log.h"

#include <strings.h>

#include <array>
#include <cstdio>
#include <cstdlib>
#include <string_view>

namespace tokenmill {
namespace {

constexpr std::array kSeverityNames = {"debug", "info", "warning", "error", "off"};

Severity severity_from_environment() {
  const char* value = std::getenv("TOKENMILL_LOG_LEVEL");
  if (value == nullptr || *value == '\0') return Severity::kInfo;
  for (std::size_t i = 0; i < kSeverityNames.size(); ++i) {
    if (strcasecmp(value, kSeverityNames[i]) == 0) return static_cast<Severity>(i);
  }
  std::fprintf(stderr,
               "[tokenmill] warning: TOKENMILL_LOG_LEVEL=%s is none of debug, info, warning, "
               "error, off\n",
               value);
  return Severity::kInfo;
}

}  // namespace

std::atomic<Severity>& least_severity() {
  static std::atomic<Severity> severity = severity_from_environment();
  return severity;
}

void write_log(Severity severity, const std::string& message) {
  if (severity < least_severity()) return;
  std::fprintf(stderr, "[tokenmill] %s: %s\n", kSeverityNames[static_cast<int>(severity)],
               message.c_str());
}

bool environment_flag(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr && *value != '\0' && std::string_view(value) != "0";
}

}  // namespace tokenmill

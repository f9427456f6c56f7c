#pragma once

#include "checkpoint/json.h"

struct pcre2_real_code_8;

namespace tokenmill {

// A Python regular expression from a file that is not trusted. Any thread may match it.
class Regex {
 public:
  Regex(const std::string& pattern, Json origin);

  // As `re.match`. Refuses `origin` if the pattern is invalid, or too costly to match.
  bool matches(const std::string& name) const;

 private:
  std::shared_ptr<pcre2_real_code_8> code_;  // null if it will be refused
  Json origin_;
};

}  // namespace tokenmill

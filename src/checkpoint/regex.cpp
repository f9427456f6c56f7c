#include "checkpoint/regex.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <array>

namespace tokenmill {

Regex::Regex(const std::string& pattern, Json origin) : origin_(std::move(origin)) {
  if (pattern.find("{,") != std::string::npos) return;  // before 10.43, PCRE2 reads {,n} as text
  int error = 0;
  std::size_t place = 0;
  code_ = {pcre2_compile(reinterpret_cast<PCRE2_SPTR>(pattern.data()), pattern.size(),
                         PCRE2_ANCHORED, &error, &place, nullptr),
           pcre2_code_free};
  std::size_t bytes = 0;
  pcre2_pattern_info(code_.get(), PCRE2_INFO_SIZE, &bytes);
  if (bytes > 4096 + 64 * pattern.size()) code_.reset();  // a count copies the group before it
}

bool Regex::matches(const std::string& name) const {
  constexpr int kMostSteps = 100'000;
  constexpr int kMostHeapKibibytes = 4096;
  constexpr int kDfaWorkspace = 8192;
  const auto* subject = reinterpret_cast<PCRE2_SPTR>(name.data());
  const std::shared_ptr<pcre2_match_data> data(pcre2_match_data_create(1, nullptr),
                                               pcre2_match_data_free);
  const std::shared_ptr<pcre2_match_context> limits(pcre2_match_context_create(nullptr),
                                                    pcre2_match_context_free);
  pcre2_set_heap_limit(limits.get(), kMostHeapKibibytes);
  // The DFA never backtracks. One step keeps it from look-around, for which it would recurse.
  pcre2_set_match_limit(limits.get(), 1);
  std::array<int, kDfaWorkspace> states;
  int found = pcre2_dfa_match(code_.get(), subject, name.size(), 0, PCRE2_DFA_SHORTEST, data.get(),
                              limits.get(), states.data(), states.size());
  if (found < PCRE2_ERROR_NOMATCH) {
    pcre2_set_match_limit(limits.get(), kMostSteps);
    found = pcre2_match(code_.get(), subject, name.size(), 0, 0, data.get(), limits.get());
  }
  if (found >= PCRE2_ERROR_NOMATCH) return found >= 0;
  origin_.refuse("that regular expression is invalid or too complex, so name the modules");
}

}  // namespace tokenmill

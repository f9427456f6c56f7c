#pragma once

#include <gtest/gtest.h>

#include <array>
#include <random>
#include <string>

#include "tokenmill/error.h"

namespace tokenmill {

// Whether `body` throws an `E` whose message holds `words`.
template <class E = CheckpointError, class Body>
testing::AssertionResult refuses(const std::string& words, const Body& body) {
  try {
    body();
  } catch (const E& error) {
    if (std::string(error.what()).find(words) != std::string::npos) {
      return testing::AssertionSuccess();
    }
    return testing::AssertionFailure() << "expected \"" << words << "\" in: " << error.what();
  }
  return testing::AssertionFailure() << "nothing was thrown; expected \"" << words << "\"";
}

// A few edits within the first `reach` bytes. Most replace a number, which keeps JSON well formed.
inline std::string mutated(std::string bytes, std::size_t reach, std::mt19937& random) {
  constexpr std::array kValues{
      "0",    "-1",     "1",   "7",          "64",    "2147483648",
      "null", "true",   "[]",  "{}",         "\"x\"", "1e-320",
      "0.5",  "1e9999", "NaN", "[[1], 2.5]", "3e38",  "18446744073709551615"};
  for (auto edits = 1 + random() % 2; edits > 0 && !bytes.empty(); --edits) {
    const std::size_t at = random() % std::min(reach, bytes.size());
    const auto kind = random() % 8;
    const std::size_t number = bytes.find_first_of("0123456789", at);
    if (kind == 0) {
      bytes[at] = static_cast<char>(random());
    } else if (kind == 1) {
      bytes.erase(at, 1 + random() % 9);
    } else if (number < reach) {
      bytes.replace(number, bytes.find_first_not_of("0123456789.", number) - number,
                    kValues[random() % kValues.size()]);
    }
  }
  return bytes;
}

}  // namespace tokenmill

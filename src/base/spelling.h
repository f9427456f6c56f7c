#pragma once

#include <algorithm>
#include <cctype>
#include <numeric>
#include <string>
#include <string_view>
#include <vector>

namespace tokenmill {

// From 0 to 1, by the edit distance between the first 64 characters, whatever their case.
inline double likeness(std::string_view one, std::string_view other) {
  constexpr std::size_t kCompared = 64;
  one = one.substr(0, kCompared);
  other = other.substr(0, kCompared);
  std::vector<int> distances(other.size() + 1);
  std::iota(distances.begin(), distances.end(), 0);
  for (const unsigned char letter : one) {
    int diagonal = distances[0]++;
    for (std::size_t i = 0; i < other.size(); ++i) {
      const bool same = std::tolower(letter) == std::tolower(static_cast<unsigned char>(other[i]));
      const int best =
          std::min({diagonal + (same ? 0 : 1), distances[i] + 1, distances[i + 1] + 1});
      diagonal = distances[i + 1];
      distances[i + 1] = best;
    }
  }
  return 1 - distances.back() / static_cast<double>(std::max({one.size(), other.size(), 1UL}));
}

// Empty if none of the names is near.
template <class Names>
std::string nearest_name(std::string_view wrong, const Names& names) {
  std::string nearest;
  double best = 0.5;
  for (const auto& name : names) {
    if (const double score = likeness(wrong, name); score > best) {
      best = score;
      nearest = name;
    }
  }
  return nearest;
}

}  // namespace tokenmill

#pragma once

#include <map>
#include <optional>

#include "plan/sampling_settings.h"

namespace tokenmill {

// Hands out runs of the device's list heap, or of another range, first fit.
class ListHeap {
 public:
  ListHeap(int first, int end) : free_{{first, end - first}} {}

  std::optional<ListRef> allocate(int words) {
    for (auto run = free_.begin(); run != free_.end(); ++run) {
      const auto [first, size] = *run;
      if (size < words) continue;
      free_.erase(run);
      if (size > words) free_.emplace(first + words, size - words);
      return ListRef{first, words};
    }
    return std::nullopt;
  }

  void free(ListRef list) {
    const auto run = free_.emplace(list.first, list.words).first;
    join_with_next(run);
    if (run != free_.begin()) join_with_next(std::prev(run));
  }

  int free_words() const {
    int words = 0;
    for (const auto& [first, size] : free_) words += size;
    return words;
  }

 private:
  void join_with_next(std::map<int, int>::iterator run) {
    const auto next = std::next(run);
    if (next == free_.end() || run->first + run->second != next->first) return;
    run->second += next->second;
    free_.erase(next);
  }

  std::map<int, int> free_;  // first word -> words
};

}  // namespace tokenmill

#include "device/profiler.h"

#include <algorithm>

namespace tokenmill {

void Profiler::mark(const char* label, double bytes, double flops) {
  if (spare_.empty()) spare_.push_back(device_.make_event(/*timed=*/true));
  stream_.record(*spare_.back());
  marks_.push_back({std::move(spare_.back()), label, bytes, flops});
  spare_.pop_back();
}

void Profiler::collect(std::vector<KernelTime>& times) {
  while (marks_.size() > 1 && marks_[1].event->reached()) {
    const Mark& mark = marks_[1];
    if (mark.label != nullptr) {
      auto entry = std::ranges::find(times, mark.label, &KernelTime::name);
      if (entry == times.end()) entry = times.insert(entry, {.name = mark.label});
      ++entry->calls;
      entry->seconds += mark.event->seconds_since(*marks_[0].event);
      entry->bytes += mark.bytes;
      entry->flops += mark.flops;
    }
    spare_.push_back(std::move(marks_[0].event));
    marks_.pop_front();
  }
}

}  // namespace tokenmill

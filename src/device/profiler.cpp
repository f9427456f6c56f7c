#include "device/profiler.h"

#include <algorithm>

namespace tokenmill {

void add_kernel_time(std::vector<KernelTime>& times, const KernelTime& time) {
  auto entry = std::ranges::find(times, time.name, &KernelTime::name);
  if (entry == times.end()) entry = times.insert(entry, {.name = time.name});
  entry->calls += time.calls;
  entry->seconds += time.seconds;
  entry->bytes += time.bytes;
  entry->flops += time.flops;
}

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
      const double seconds = mark.event->seconds_since(*marks_[0].event);
      add_kernel_time(times, {mark.label, 1, seconds, mark.bytes, mark.flops});
    }
    spare_.push_back(std::move(marks_[0].event));
    marks_.pop_front();
  }
}

}  // namespace tokenmill

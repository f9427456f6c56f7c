#include "ranks/sleeping_weights.h"

namespace tokenmill {
namespace {

std::vector<std::span<std::byte>> untrained_ranges(const WeightRecipe& recipe) {
  std::map<std::byte*, std::int64_t> trained;
  for (const auto& [name, transfers] : recipe.transfers) {
    const auto tensor = recipe.tensors.find(name);
    if (tensor == recipe.tensors.end() || !tensor->second.trained) continue;
    for (const Transfer& transfer : transfers) {
      const Matrix& out = transfer.out.values;
      if (out.stride == out.cols) trained[out.at<std::byte>(0)] = out.bytes();
    }
  }
  trained[recipe.memory.data() + recipe.memory.size()] = 0;
  std::vector<std::span<std::byte>> ranges;
  std::byte* next = recipe.memory.data();
  for (const auto& [start, bytes] : trained) {
    if (next < start) ranges.emplace_back(next, start);
    next = std::max(next, start + bytes);
  }
  return ranges;
}

}  // namespace

SleepingWeights::SleepingWeights(const WeightRecipe& recipe, bool discard, Device& device,
                                 Stream& stream)
    : device_(&device) {
  if (!discard && device.kind() == DeviceKind::kCpu) return;  // they are on the host
  memory_ = recipe.memory;
  kept_ = discard ? untrained_ranges(recipe) : std::vector{memory_};
  std::int64_t bytes = 0;
  for (const std::span<std::byte> range : kept_) bytes += std::ssize(range);
  copy_ = device.allocate_host(bytes, "the weights during sleep");
  std::byte* to = copy_.data();
  for (const std::span<std::byte> range : kept_) {
    stream.copy(to, range.data(), std::ssize(range));
    to += range.size();
  }
  stream.synchronize();
}

void SleepingWeights::release() { device_->release(memory_); }

void SleepingWeights::restore(Stream& stream) {
  device_->restore(memory_);
  const std::byte* from = copy_.data();
  for (const std::span<std::byte> range : kept_) {
    stream.copy(range.data(), from, std::ssize(range));
    from += range.size();
  }
  stream.synchronize();
}

}  // namespace tokenmill

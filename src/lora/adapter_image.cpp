#include "lora/adapter_image.h"

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "base/error.h"
#include "base/random.h"

namespace tokenmill {
namespace {

// The key is secret, so no one can make two adapters collide.
std::string digest_of_image(const AdapterImage& image) {
  static const std::array<std::uint64_t, 2> kKey{random_bits(), random_bits()};
  std::array<std::uint64_t, 2> lanes = kKey;
  const auto add = [&](std::uint64_t word) {
    lanes = {mix_bits(lanes[0] ^ word), mix_bits(lanes[1] + word)};
  };
  for (const AdapterImage::Entry& one : image.entries) {
    add(std::uint64_t{std::bit_cast<std::uint32_t>(one.entry.scale)} << 32 | one.entry.gains);
    add(static_cast<std::uint64_t>(one.target) << 32 | one.groups.size());
    add(one.expert);
  }
  for (std::int64_t at = 0; at < image.pages.bytes(); at += 8) {
    std::uint64_t word = 0;
    std::memcpy(&word, image.pages.data() + at, 8);
    add(word);
  }
  return text("adapter {:016x}{:016x} ", lanes[0], lanes[1]);
}

// Beside a GPU, half the cores still leave the engine's threads theirs. On the CPU all are
// decoding.
int dora_threads(const Stream& stream) {
  constexpr int kMost = 8;
  if (stream.kind() == DeviceKind::kCpu) return 1;
  return std::clamp(ThreadPool::available_cores() / 2, 1, kMost);
}

}  // namespace

AdapterImage make_adapter_image(const AdapterLayout& layout, const PeftFiles& files, Stream& stream,
                                const std::atomic<bool>& stop, const SumRowSquares& sum) {
  const AdapterPlan plan = layout.plan(files);
  AdapterImage image;
  image.size = plan.size;
  // Mapped memory starts as zeros, so the gaps between pieces do not disturb the digest.
  image.pages = map_host_memory(plan.size.pages * layout.page_bytes(), "an adapter");
  madvise(image.pages.data(), image.pages.bytes(), MADV_HUGEPAGE);  // a hint: all of it is touched
  ThreadPool pool(files.config.dora() ? dora_threads(stream) : 1);
  UpdatePacker packer(layout, files.origin, image.pages.data());
  for (const std::vector<TargetUpdate>* updates : {&plan.unchanged, &plan.updates}) {
    for (const TargetUpdate& update : *updates) {
      require<EngineStopped>(!stop, "the engine has stopped");
      if (update.base != nullptr) packer.require_same_base(update, stream);
      if (update.rank == 0) continue;
      if (update.table_bytes == 0) packer.write_factors(update);
      if (update.magnitudes != nullptr) packer.measure_rows(update, stream, pool);
      image.entries.push_back(
          {update.target, update.expert, update.entry, update.groups, update.table_bytes});
    }
  }
  if (sum) sum(packer.split_squares());
  for (const TargetUpdate& update : plan.updates) {
    if (update.magnitudes != nullptr) packer.write_gains(update);
  }
  image.digest = digest_of_image(image);
  return image;
}

}  // namespace tokenmill

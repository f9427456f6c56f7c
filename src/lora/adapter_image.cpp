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

class ImageDigest {
 public:
  void add(std::uint64_t word) {
    lanes_[0] = mix_bits(lanes_[0] ^ word);
    lanes_[1] = mix_bits(lanes_[1] + word);
  }
  std::string words() const { return text("adapter {:016x}{:016x} ", lanes_[0], lanes_[1]); }

 private:
  static std::array<std::uint64_t, 2> key() {
    static const std::array<std::uint64_t, 2> kKey{random_bits(), random_bits()};
    return kKey;
  }

  std::array<std::uint64_t, 2> lanes_ = key();
};

std::string digest_of_image(const AdapterImage& image) {
  ImageDigest digest;
  for (const AdapterImage::Entry& one : image.entries) {
    digest.add(std::uint64_t{std::bit_cast<std::uint32_t>(one.entry.scale)} << 32 |
               one.entry.gains);
    digest.add(static_cast<std::uint64_t>(one.target) << 32 | one.groups.size());
    digest.add(one.expert);
  }
  for (std::int64_t at = 0; at < image.pages.bytes(); at += 8) {
    std::uint64_t word = 0;
    std::memcpy(&word, image.pages.data() + at, 8);
    digest.add(word);
  }
  return digest.words();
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
  // Mapped memory starts as zeros, so the gaps between pieces do not disturb the digest.
  AdapterImage image{map_host_memory(plan.pages * layout.page_bytes(), "an adapter")};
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

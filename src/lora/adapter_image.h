#pragma once

#include "device/device.h"
#include "lora/adapter_layout.h"

namespace tokenmill {

// An adapter in host memory, page for page as the device will hold it. Its digest is of the pages
// and entries, under a key that is random for each process.
struct AdapterImage final : StoredAdapter {
  // As in `TargetUpdate`. Tables of experts hold addresses, so `pages` leaves them blank.
  struct Entry {
    int target = 0;
    int expert = -1;
    AdapterEntry entry{};  // offsets count from the start of `pages`
    std::vector<AdapterEntry::RankGroup> groups{};
    std::int64_t table_bytes = 0;
  };

  Buffer pages{};
  std::vector<Entry> entries{};
};

// DoRA needs the norms of whole rows. Where ranks split a target's inputs, each has a part of the
// rows' sums of squares, under a key that is the same for all that have parts of those rows.
using RowSquares = std::map<std::int64_t, std::vector<double>>;
// Adds the other ranks' parts.
using SumRowSquares = std::function<void(RowSquares&)>;

// Reads all the values, and calls `sum` once, if it is given. `stream` fetches the model's weights
// where DoRA needs their norms, or a saved copy must equal them. Throws `CheckpointError`, or
// `EngineStopped` once `stop` is set.
AdapterImage make_adapter_image(const AdapterLayout& layout, const PeftFiles& files, Stream& stream,
                                const std::atomic<bool>& stop, const SumRowSquares& sum);

}  // namespace tokenmill

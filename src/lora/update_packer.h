#pragma once

#include <functional>
#include <map>

#include "device/stream.h"
#include "device/thread_pool.h"
#include "lora/adapter_layout.h"

namespace tokenmill {

// DoRA needs the norms of whole rows. Where ranks split a target's inputs, each has a part of the
// rows' sums of squares, under a key that is the same for all that have parts of those rows.
using RowSquares = std::map<std::int64_t, std::vector<double>>;
// Adds the other ranks' parts.
using SumRowSquares = std::function<void(RowSquares&)>;

// Writes an adapter's updates to the pages of its image. It keeps the last tensors
// that it read, which may hold all experts' factors. Faults in the values throw `CheckpointError`.
class UpdatePacker {
 public:
  // `origin` names the adapter in errors. All three must outlive the packer.
  UpdatePacker(const AdapterLayout& layout, const std::string& origin, std::byte* pages)
      : layout_(layout), origin_(origin), pages_(pages) {}

  void write_factors(const TargetUpdate& update);

  // DoRA: each magnitude over the norm of its row of the weight, with the update added. The rows
  // have been measured, and `split_squares` completed.
  void write_gains(const TargetUpdate& update);
  RowSquares& split_squares() { return split_squares_; }

  // These two fetch the model's weight through `stream`.
  void measure_rows(const TargetUpdate& update, Stream& stream, ThreadPool& pool);
  // PEFT saves the whole embedding or head beside their adapters, changed or not.
  void require_same_base(const TargetUpdate& update, Stream& stream) const;

 private:
  struct Kept {
    const PeftTensor* tensor = nullptr;
    std::vector<float> values{};

    const float* of(const Factor& factor);
  };

  std::vector<double>& squares_of(const TargetUpdate& update);
  void store(const PeftTensor& source, DType dtype, std::uint32_t offset);

  const AdapterLayout& layout_;
  const std::string& origin_;
  std::byte* pages_;
  RowSquares whole_squares_;
  RowSquares split_squares_;
  Kept down_;
  Kept up_;
  std::vector<float> piece_;  // what `store` writes
};

}  // namespace tokenmill

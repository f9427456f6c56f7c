#pragma once

#include "lora/adapter_image.h"

namespace tokenmill {

// This rank's part of each adapter, and the device's memory for them: pages, and a directory with a
// slot for each. The device and the targets' weights outlive it.
class LocalAdapters final : public AdapterStore {
 public:
  LocalAdapters(const LoraConfig& config, std::vector<AdapterTarget> targets, DType dtype,
                Device& device);

  // Its addresses are set once, by `open` or before the first `upload` returns.
  const AdapterTables& tables() const { return tables_; }
  // Of those; empty until then.
  std::span<std::byte> memory() const { return memory_.span(); }

  AdapterRoom room() const override { return room_; }
  void open(const AdapterCapacity& capacity) override;
  int vocab_of(const AdapterRef& ref) override;
  AdapterSize describe(const AdapterRef& ref, const std::atomic<bool>& stop) override;
  std::shared_ptr<const StoredAdapter> read(const AdapterRef& ref,
                                            const std::atomic<bool>& stop) override {
    return read_part(ref, stop, nullptr);
  }
  void upload(const StoredAdapter& adapter, const AdapterPlace& place) override;

  std::shared_ptr<const StoredAdapter> read_part(const AdapterRef& ref,
                                                 const std::atomic<bool>& stop,
                                                 const SumRowSquares& sum);

 private:
  std::int64_t slot_bytes() const {
    return std::int64_t{tables_.targets} * AdapterEntry::bytes(tables_.max_groups);
  }
  void allocate();

  const AdapterLayout layout_;
  Device& device_;
  bool reserve_;  // otherwise the first upload takes the memory
  AdapterRoom room_;
  AdapterCapacity capacity_;
  AdapterTables tables_;
  Buffer memory_;
  std::unique_ptr<Stream> stream_;
};

}  // namespace tokenmill

#pragma once

#include <optional>

#include "lora/adapter_pool.h"

namespace tokenmill {

// This rank's part of each adapter. The device and the targets' weights outlive it.
class LocalAdapters final : public AdapterStore {
 public:
  LocalAdapters(const LoraConfig& config, std::vector<AdapterTarget> targets, DType dtype,
                Device& device);

  // Once it is open.
  const AdapterTables& tables() const { return pool_->tables(); }

  AdapterRoom room() const override { return room_; }
  void open(const AdapterCapacity& capacity) override;
  AdapterSize describe(const AdapterRef& ref) override;
  std::shared_ptr<const StoredAdapter> read(const AdapterRef& ref,
                                            const std::atomic<bool>& stop) override {
    return read_part(ref, stop, nullptr);
  }
  void upload(const StoredAdapter& adapter, const AdapterPlace& place) override;

  std::shared_ptr<const StoredAdapter> read_part(const AdapterRef& ref,
                                                 const std::atomic<bool>& stop,
                                                 const SumRowSquares& sum);

 private:
  const AdapterLayout layout_;
  Device& device_;
  bool reserve_;
  AdapterRoom room_;
  std::optional<AdapterPool> pool_;
};

}  // namespace tokenmill

#pragma once

#include <atomic>
#include <memory>
#include <string>

#include "lora/adapter_places.h"

namespace tokenmill {

// What an adapter does to the vision tower. Text never depends on that.
enum class TowerChange : std::uint8_t { kNone, kApplied, kUnsupported };

struct AdapterSize {
  int rank = 0;
  std::int64_t pages = 0;  // on the rank that needs the most
  int vocab = 0;
  bool experts = false;      // it changes routed ones
  bool many_rows = false;    // of its own, more than `max_device_adapters` has room for
  bool reads_model = false;  // what is stored of it depends on the model's weights
  TowerChange tower = TowerChange::kNone;
};

// An adapter in the host memory of every rank, for as long as this lives.
struct StoredAdapter {
  virtual ~StoredAdapter() = default;
  AdapterSize size{};
  std::string digest{};  // of its values
};

// Where adapters' bytes are: with this process's device, or with ranks elsewhere. `AdapterCache`
// decides what goes where. An `AdapterRef` here has a path or weights, and failures throw.
class AdapterStore {
 public:
  virtual ~AdapterStore() = default;

  virtual AdapterRoom room() const = 0;
  // Once, before all below.
  virtual void open(const AdapterCapacity& capacity) = 0;

  // These three are for any thread, and may give up once `stop` is set. The first is quick. The
  // second checks its config and shapes, and compares a saved embedding or head with the model's.
  virtual int vocab_of(const AdapterRef& ref) = 0;
  virtual AdapterSize describe(const AdapterRef& ref, const std::atomic<bool>& stop) = 0;
  virtual std::shared_ptr<const StoredAdapter> read(const AdapterRef& ref,
                                                    const std::atomic<bool>& stop) = 0;
  // For one thread at a time.
  virtual void upload(const StoredAdapter& adapter, const AdapterPlace& place) = 0;
};

}  // namespace tokenmill

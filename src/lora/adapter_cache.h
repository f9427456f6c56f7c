#pragma once

#include <algorithm>
#include <map>
#include <optional>
#include <shared_mutex>

#include "base/task_threads.h"
#include "lora/adapter_store.h"

namespace tokenmill {

// One version of what an id stands for.
struct Adapter;

// Adapters on their way from disk to the host to the device. Each tier drops what was used least
// recently. Any thread may call any method; reading and copying run on threads of its own, and
// never under its lock.
class AdapterCache {
 public:
  struct Residence {
    int slot = -1;  // while it has not arrived
    int lora_rank_groups = 0;
    std::string digest{};
    std::optional<std::string> error{};  // it never will
  };

  // It opens the store, which outlives it. `wake` is called after each read and copy.
  AdapterCache(const LoraConfig& config, AdapterStore& store, std::function<void()> wake);
  ~AdapterCache();

  // Checks a new adapter's config and shapes. The result is a lease: while it lives, nothing that
  // the adapter could not be loaded again without is dropped. `accept` gets the size of its
  // vocabulary and what it does to the tower, and may throw, before it replaces another.
  std::shared_ptr<Adapter> find(const AdapterRef& ref,
                                const std::function<void(int, TowerChange)>& accept);
  AdapterSummary inspect(const AdapterRef& ref) const;
  void load(const AdapterRef& ref);
  void unload(AdapterId id);
  std::vector<AdapterStatus> list() const;
  // Makes `load` give up.
  void stop();

  // Runs `change` while nothing reads the model's weights. No adapter may be held. Afterwards,
  // also if it has thrown, `after` says how they are.
  struct ModelState {
    std::optional<std::string> absence{};  // why they cannot be read, if so
    bool changed = false;                  // since they last could be
  };
  void change_model(const std::function<void()>& change, const std::function<ModelState()>& after);
  // Within such a change: forgets what is on the device, whose memory may then be taken away.
  void empty_device();

  // Finds or makes its place on the device and holds that, in one act; false if there is no room.
  bool hold(const std::shared_ptr<Adapter>& lease);
  Residence residence(const Adapter& held) const;
  // No step in flight may use it any more.
  void release(std::shared_ptr<Adapter> lease, bool held);
  int holds() const;

 private:
  using Owner = std::shared_ptr<Adapter>;

  // For as long as the lock lives, reads may start. Throws `EngineNotReady`.
  std::shared_lock<std::shared_mutex> use_model();
  void outdate(const Owner& adapter);
  Owner describe(const AdapterRef& ref, const std::string& stamp) const;
  void read(const Owner& adapter);
  void upload(const Owner& adapter, const StoredAdapter& image, const AdapterPlace& place);

  // These need the lock.
  Owner current(const AdapterRef& ref, const std::string& stamp) const;
  std::shared_ptr<Adapter> lease(const Owner& adapter);
  bool make_device_room(std::int64_t pages);
  void leave_device(Adapter& adapter);
  void start_read(Adapter& adapter);
  void start_upload(Adapter& adapter);
  void retire(Adapter& adapter);
  void tidy();

  AdapterStore& store_;
  const std::int64_t page_bytes_;
  const std::function<void()> wake_;
  const std::int64_t most_host_adapters_;
  const std::int64_t most_host_bytes_;
  std::atomic<bool> stopped_ = false;

  std::shared_mutex model_users_;             // taken before `mutex_`
  std::optional<std::string> model_absence_;  // under that

  mutable std::mutex mutex_;
  std::condition_variable was_read_;  // or copied
  AdapterPlaces pool_;
  std::map<AdapterId, Owner> by_id_;
  std::vector<Owner> all_;  // those too that have lost their ids and are still in use
  std::uint64_t clock_ = 0;
  int holds_ = 0;

  // Last, so that they end first; and the reader, which posts to the copier, before that.
  TaskThreads copier_{1};
  TaskThreads reader_{std::clamp(std::thread::hardware_concurrency() * 3 / 4, 2U, 12U)};
};

}  // namespace tokenmill

#include "lora/adapter_cache.h"

#include <limits>
#include <utility>

#include "base/error.h"
#include "kernels/lora/lora.h"
#include "lora/peft_files.h"

namespace tokenmill {

struct Adapter : std::enable_shared_from_this<Adapter> {
  // Constant once the cache knows it.
  AdapterId id = 0;
  std::string path;
  std::string stamp;
  std::weak_ptr<const AdapterWeights> given;
  int rank = 0;
  int vocab = 0;
  bool reads_model = false;
  TowerChange tower = TowerChange::kNone;
  std::int64_t pages = 0;  // but for a change of the model

  // It rises only under the cache's lock, so a zero seen there stays true.
  std::atomic<int> leases = 0;

  // Under the cache's lock.
  std::shared_ptr<const AdapterWeights> weights;  // until they are read for good
  std::shared_ptr<const StoredAdapter> image;
  AdapterPlace place;
  std::string digest;  // of what is at that place; empty until it has arrived
  std::optional<std::string> error;
  bool reading = false;
  bool uploading = false;
  bool retired = false;  // its id no longer leads to it
  int holds = 0;
  std::uint64_t last_use = 0;
  std::int64_t reads = 0;
  std::int64_t uploads = 0;

  bool busy() const { return reading || uploading; }
};

namespace {

constexpr std::int64_t kDefaultHostAdapterBytes = std::int64_t{1} << 30;
constexpr std::int64_t kNoAdapterLimit = std::numeric_limits<std::int64_t>::max();

// Empty unless it names files.
std::string checked_stamp(const AdapterRef& ref) {
  require(ref.path.empty() || !ref.weights, "adapter {} has both a path and weights; give one",
          ref.id);
  require(ref.path.find('\0') == std::string::npos, "the path of adapter {} holds a NUL", ref.id);
  return ref.path.empty() ? "" : peft_stamp(ref.path);
}

const char* cure_for_size(const AdapterSize& size) {
  if (size.many_rows)
    return "and leave max_loras unset, which has no room for a whole embedding or head";
  return size.experts
             ? "or set max_loras instead, and name the routed experts in lora_target_modules"
             : "or set max_loras instead";
}

void sort_by_last_use(std::vector<Adapter*>& adapters) {
  std::ranges::sort(adapters, {}, &Adapter::last_use);
}

}  // namespace

AdapterCache::AdapterCache(const LoraConfig& config, AdapterStore& store,
                           std::function<void()> wake)
    : store_(store),
      page_bytes_(store.room().page_bytes),
      wake_(std::move(wake)),
      most_host_adapters_(config.max_host_adapters ? *config.max_host_adapters : kNoAdapterLimit),
      most_host_bytes_(config.host_bytes.value_or(
          config.max_host_adapters ? kNoAdapterLimit : kDefaultHostAdapterBytes)),
      pool_(adapter_capacity(config, store.room())) {
  store.open(pool_.capacity());
}

AdapterCache::~AdapterCache() { stop(); }

void AdapterCache::stop() {
  const std::lock_guard lock(mutex_);
  stopped_ = true;
  was_read_.notify_all();
}

AdapterCache::Owner AdapterCache::describe(const AdapterRef& ref, const std::string& stamp) const {
  const AdapterSize plan = store_.describe(ref, stopped_);
  const std::int64_t bytes = plan.pages * page_bytes_;
  require(plan.pages <= pool_.capacity().pages,
          "adapter {} takes {}, and the device's cache of adapters has {}; raise "
          "device_cache_percent, {}",
          ref.id, byte_size(bytes), byte_size(pool_.capacity().pages * page_bytes_),
          cure_for_size(plan));
  require(bytes <= most_host_bytes_,
          "adapter {} takes {}, and the host's cache of adapters has {}; raise host_cache_size",
          ref.id, byte_size(bytes), byte_size(most_host_bytes_));
  auto adapter = std::make_shared<Adapter>();
  adapter->id = ref.id;
  adapter->path = ref.path;
  adapter->stamp = stamp;
  adapter->given = adapter->weights = ref.weights;
  adapter->rank = plan.rank;
  adapter->vocab = plan.vocab;
  adapter->reads_model = plan.reads_model;
  adapter->tower = plan.tower;
  adapter->pages = plan.pages;
  return adapter;
}

// What the id stands for, or null if `ref` would replace that.
AdapterCache::Owner AdapterCache::current(const AdapterRef& ref, const std::string& stamp) const {
  const auto known = by_id_.find(ref.id);
  if (ref.path.empty() && !ref.weights) {
    require(known != by_id_.end(),
            "adapter {} is not known: it was never loaded, or was unloaded, or came as weights and "
            "was evicted; give its path or its weights",
            ref.id);
    return known->second;
  }
  if (known == by_id_.end()) return nullptr;
  const Adapter& adapter = *known->second;
  // Files that are gone are not missed for as long as the adapter stays cached.
  const bool same = adapter.path == ref.path && adapter.given.lock() == ref.weights &&
                    (stamp.empty() || stamp == adapter.stamp);
  return same ? known->second : nullptr;
}

AdapterSummary AdapterCache::inspect(const AdapterRef& ref) const {
  const std::string stamp = checked_stamp(ref);
  std::unique_lock lock(mutex_);
  if (const Owner known = current(ref, stamp)) return {known->path, known->vocab};
  lock.unlock();
  return {ref.path, store_.vocab_of(ref)};
}

std::shared_ptr<Adapter> AdapterCache::find(const AdapterRef& ref,
                                            const std::function<void(int, TowerChange)>& accept) {
  const std::string stamp = checked_stamp(ref);
  std::unique_lock lock(mutex_);
  if (const Owner known = current(ref, stamp)) {
    std::shared_ptr<Adapter> leased = lease(known);
    lock.unlock();
    accept(known->vocab, known->tower);
    return leased;
  }
  lock.unlock();
  const auto readable = use_model();
  const Owner fresh = describe(ref, stamp);
  accept(fresh->vocab, fresh->tower);
  lock.lock();
  if (const Owner known = current(ref, stamp)) return lease(known);
  if (const auto old = by_id_.find(ref.id); old != by_id_.end()) retire(*old->second);
  by_id_.emplace(ref.id, fresh);
  all_.push_back(fresh);
  std::shared_ptr<Adapter> leased = lease(fresh);
  if (fresh->weights) start_read(*fresh);
  tidy();
  return leased;
}

std::shared_ptr<Adapter> AdapterCache::lease(const Owner& adapter) {
  ++adapter->leases;
  adapter->last_use = ++clock_;
  return {adapter.get(), [adapter](Adapter* /*same*/) { --adapter->leases; }};
}

void AdapterCache::load(const AdapterRef& ref) {
  const std::shared_ptr<Adapter> adapter = find(ref, [](int /*vocab*/, TowerChange /*tower*/) {});
  auto readable = use_model();
  std::unique_lock lock(mutex_);
  const std::int64_t reads = adapter->reads;
  if (!adapter->image && !adapter->error) start_read(*adapter);
  readable.unlock();
  was_read_.wait(
      lock, [&] { return stopped_ || adapter->image || adapter->error || adapter->reads > reads; });
  require<EngineStopped>(!stopped_, "the engine stopped while adapter {} was loading", ref.id);
  if (adapter->error) throw CheckpointError(*adapter->error);
}

void AdapterCache::unload(AdapterId id) {
  const std::lock_guard lock(mutex_);
  const auto known = by_id_.find(id);
  require(known != by_id_.end(), "adapter {} is not loaded", id);
  retire(*known->second);
  tidy();
}

std::vector<AdapterStatus> AdapterCache::list() const {
  const std::lock_guard lock(mutex_);
  std::vector<AdapterStatus> statuses;
  statuses.reserve(by_id_.size());
  for (const auto& [id, adapter] : by_id_) {
    statuses.push_back({.id = id,
                        .path = adapter->path,
                        .rank = adapter->rank,
                        .bytes = adapter->pages * page_bytes_,
                        .on_host = adapter->image != nullptr,
                        .on_device = !adapter->digest.empty(),
                        .reads = adapter->reads,
                        .uploads = adapter->uploads});
  }
  return statuses;
}

std::shared_lock<std::shared_mutex> AdapterCache::use_model() {
  std::shared_lock lock(model_users_);
  if (model_absence_) fail<EngineNotReady>("no adapter can be loaded now: {}", *model_absence_);
  return lock;
}

void AdapterCache::change_model(const std::function<void()>& change,
                                const std::function<ModelState()>& after) {
  const std::lock_guard alone(model_users_);
  std::unique_lock lock(mutex_);
  was_read_.wait(lock, [&] { return std::ranges::none_of(all_, &Adapter::busy); });
  std::vector<Owner> dependent;
  std::ranges::copy_if(all_, std::back_inserter(dependent), &Adapter::reads_model);
  lock.unlock();
  const auto settle = [&] {
    const ModelState state = after();
    model_absence_ = state.absence;
    if (!state.changed || state.absence) return;
    for (const Owner& adapter : dependent) outdate(adapter);
  };
  try {
    change();
  } catch (...) {
    settle();
    throw;
  }
  settle();
}

void AdapterCache::empty_device() {
  const std::lock_guard lock(mutex_);
  for (const Owner& adapter : all_) leave_device(*adapter);
}

// It keeps its id and its leases, and is read again as if it were new.
void AdapterCache::outdate(const Owner& adapter) {
  std::optional<std::string> error;
  Owner fresh;
  try {
    fresh = describe({adapter->id, adapter->path, adapter->weights}, adapter->stamp);
  } catch (const Error& failure) {
    error = text("adapter {} does not suit the new weights: {}", adapter->id, failure.what());
  }
  const std::lock_guard lock(mutex_);
  if (adapter->error || std::ranges::find(all_, adapter) == all_.end()) return;
  leave_device(*adapter);
  adapter->image.reset();
  if (error) {
    adapter->error = error;
    retire(*adapter);
  } else {
    adapter->pages = fresh->pages;
    if (adapter->weights) start_read(*adapter);
  }
  tidy();
}

bool AdapterCache::hold(const std::shared_ptr<Adapter>& lease) {
  const std::lock_guard lock(mutex_);
  Adapter& adapter = *lease;
  if (adapter.place.slot < 0 && !adapter.error) {
    if (!make_device_room(adapter.pages)) return false;
    adapter.place = pool_.take(adapter.pages);
    if (adapter.image) {
      start_upload(adapter);
    } else {
      start_read(adapter);
    }
  }
  adapter.last_use = ++clock_;
  ++adapter.holds;
  ++holds_;
  return true;
}

// Evicts nothing unless that makes enough room.
bool AdapterCache::make_device_room(std::int64_t pages) {
  std::vector<Adapter*> idle;
  std::int64_t within_reach = pool_.free_pages();
  for (const Owner& adapter : all_) {
    if (adapter->place.slot < 0 || adapter->holds > 0 || adapter->busy()) continue;
    idle.push_back(adapter.get());
    within_reach += adapter->pages;
  }
  if (within_reach < pages || (pool_.free_slots() == 0 && idle.empty())) return false;
  sort_by_last_use(idle);
  for (auto next = idle.begin(); pool_.free_slots() == 0 || pool_.free_pages() < pages; ++next) {
    leave_device(**next);
  }
  return true;
}

void AdapterCache::leave_device(Adapter& adapter) {
  if (adapter.place.slot >= 0) pool_.give_back(std::exchange(adapter.place, {}));
  adapter.digest.clear();
}

AdapterCache::Residence AdapterCache::residence(const Adapter& held) const {
  const std::lock_guard lock(mutex_);
  if (held.digest.empty()) return {.error = held.error};
  // One with only rows of its own counts a group, so that its steps look for adapters.
  return {held.place.slot, std::max(ceil_div(held.rank, kRankGroup), 1), held.digest};
}

void AdapterCache::release(std::shared_ptr<Adapter> lease, bool held) {
  const std::lock_guard lock(mutex_);
  if (held) {
    --lease->holds;
    --holds_;
    lease->last_use = ++clock_;
  }
  lease.reset();
  tidy();
}

int AdapterCache::holds() const {
  const std::lock_guard lock(mutex_);
  return holds_;
}

void AdapterCache::start_read(Adapter& adapter) {
  if (std::exchange(adapter.reading, true)) return;
  reader_.post([this, owner = adapter.shared_from_this()] { read(owner); });
}

void AdapterCache::read(const Owner& adapter) {
  std::unique_lock lock(mutex_);
  std::shared_ptr<const AdapterWeights> weights = adapter->weights;
  if (!adapter->reads_model) adapter->weights.reset();
  lock.unlock();
  std::shared_ptr<const StoredAdapter> image;
  std::optional<std::string> error;
  try {
    const auto require_same_files = [&] {
      require<CheckpointError>(weights || peft_stamp(adapter->path) == adapter->stamp,
                               "the files in {} changed or went before adapter {} was read",
                               adapter->path, adapter->id);
    };
    require_same_files();
    image = store_.read({adapter->id, adapter->path, weights}, stopped_);
    require_same_files();
    // A stamp can miss a change, and the adapter's place was sized before.
    require<CheckpointError>(image->size.pages == adapter->pages &&
                                 image->size.rank == adapter->rank &&
                                 image->size.vocab == adapter->vocab,
                             "the files in {} changed their shapes", adapter->path);
  } catch (const std::exception& failure) {
    error = failure.what();
  }
  weights.reset();

  lock.lock();
  adapter->reading = false;
  if (error) {
    adapter->error = error;
    retire(*adapter);
  } else {
    adapter->image = std::move(image);
    ++adapter->reads;
    if (adapter->place.slot >= 0 && adapter->digest.empty()) start_upload(*adapter);
  }
  tidy();
  was_read_.notify_all();
  lock.unlock();
  wake_();
}

void AdapterCache::start_upload(Adapter& adapter) {
  if (std::exchange(adapter.uploading, true)) return;
  copier_.post([this, owner = adapter.shared_from_this(), image = adapter.image,
                place = adapter.place] { upload(owner, *image, place); });
}

void AdapterCache::upload(const Owner& adapter, const StoredAdapter& image,
                          const AdapterPlace& place) {
  std::optional<std::string> error;
  try {
    store_.upload(image, place);
  } catch (const std::exception& failure) {
    error = failure.what();
  }
  std::unique_lock lock(mutex_);
  adapter->uploading = false;
  if (error) {
    adapter->error = error;
    retire(*adapter);
  } else {
    adapter->digest = image.digest;
    ++adapter->uploads;
  }
  tidy();
  was_read_.notify_all();
  lock.unlock();
  wake_();
}

void AdapterCache::retire(Adapter& adapter) {
  if (!std::exchange(adapter.retired, true)) by_id_.erase(adapter.id);
}

// Frees what no one can ask for any more, and brings the host's cache within its limits. An adapter
// that came as weights stays while a request needs it, and is otherwise forgotten with its image.
void AdapterCache::tidy() {
  const auto drop_retired = [&] {
    std::erase_if(all_, [&](const Owner& adapter) {
      if (!adapter->retired || adapter->leases > 0 || adapter->busy()) return false;
      leave_device(*adapter);
      adapter->image.reset();
      return true;
    });
  };
  drop_retired();
  std::vector<Adapter*> cached;
  std::int64_t bytes = 0;
  for (const Owner& adapter : all_) {
    if (!adapter->image) continue;
    cached.push_back(adapter.get());
    bytes += adapter->pages * page_bytes_;
  }
  std::int64_t count = std::ssize(cached);
  const auto fits = [&] { return count <= most_host_adapters_ && bytes <= most_host_bytes_; };
  if (fits()) return;
  sort_by_last_use(cached);
  for (auto next = cached.begin(); next != cached.end() && !fits(); ++next) {
    Adapter& adapter = **next;
    if (adapter.path.empty() && adapter.leases > 0) continue;
    if (adapter.path.empty()) retire(adapter);
    --count;
    bytes -= adapter.pages * page_bytes_;
    adapter.image.reset();
  }
  drop_retired();
}

}  // namespace tokenmill

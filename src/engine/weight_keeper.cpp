#include "engine/weight_keeper.h"

#include <cstring>
#include <future>
#include <numeric>

#include "base/error.h"
#include "engine/request_gate.h"

namespace tokenmill {
namespace {

constexpr std::size_t kMostNamedTensors = 8;

StoredTensor stored_as(const std::string& name, const WeightTensor& given, bool engine_on_gpu) {
  const std::int64_t bytes =
      std::reduce(given.shape.begin(), given.shape.end(),
                  std::int64_t{stored_element_bytes(given.dtype)}, std::multiplies());
  const auto read = [data = static_cast<const std::byte*>(given.data), gpu = given.gpu](
                        void* to, std::int64_t offset, std::int64_t count) {
    if (gpu) return copy_from_gpu(*gpu, to, data + offset, count);
    std::memcpy(to, data + offset, count);
  };
  const void* resident = given.gpu.has_value() == engine_on_gpu ? given.data : nullptr;
  return {name,        given.dtype,
          given.shape, std::make_shared<File>("the update", bytes, read, resident),
          0,           bytes};
}

// The trainer's own streams may still be writing the tensors.
void await_gpus_of(const Bucket& bucket) {
  std::map<int, std::string> gpus;
  const auto add = [&](const WeightTensor& tensor) {
    if (tensor.gpu) gpus.emplace(*tensor.gpu, tensor.name);
  };
  for (const auto& [name, tensor] : bucket.tensors) add(tensor);
  for (const auto& [first, second] : bucket.twins) add(second);
  for (const auto& [gpu, name] : gpus) {
    try {
      synchronize_gpu(gpu);
    } catch (const DeviceError& error) {
      fail("{} is on GPU {}, which cannot be read: {}", name, gpu, error.what());
    }
  }
}

void require_twins(bool equal, const std::string& first, const std::string& second) {
  require(equal, "{} and {} are one tensor in this model, and are given different values; give one",
          first, second);
}

void require_equal_twins(const Bucket& bucket) {
  for (const auto& [first, second] : bucket.twins) {
    require_twins((first.data == second.data && first.dtype == second.dtype) ||
                      stored_as("", first, false).same_values(stored_as("", second, false)),
                  first.name, second.name);
  }
}

// Of each band of its values, whatever their type.
std::vector<std::size_t> hash_values(const StoredTensor& tensor) {
  constexpr std::int64_t kBand = 1 << 19;
  constexpr std::int64_t kMostThreads = 8;
  std::vector<std::size_t> hashes(ceil_div(tensor.values(), kBand));
  const std::int64_t threads = std::min(kMostThreads, std::ssize(hashes));
  const auto hash_from = [&](std::int64_t first) {
    for (std::int64_t i = first; i < std::ssize(hashes); i += threads) {
      const std::vector<float> values =
          tensor.read_floats(i * kBand, std::min(kBand, tensor.values() - i * kBand));
      hashes[i] = std::hash<std::string_view>()(
          {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float)});
    }
  };
  std::vector<std::future<void>> workers(threads);
  for (std::int64_t i = 0; i < threads; ++i)
    workers[i] = std::async(std::launch::async, hash_from, i);
  for (std::future<void>& worker : workers) worker.get();
  return hashes;
}

}  // namespace

void WeightKeeper::count_missing() {
  readiness_.missing_tensors = std::ssize(missing_);
  readiness_.first_missing.assign(
      missing_.begin(),
      std::next(missing_.begin(), static_cast<int>(std::min(missing_.size(), kMostNamedTensors))));
}

void WeightKeeper::change(const std::function<void()>& work) {
  parts_.adapters->change_model(work, [&]() -> AdapterCache::ModelState {
    count_missing();
    if (!readiness_.has_weights()) return {obstacle_to_requests(readiness_)};
    return {.changed = std::exchange(adapters_outdated_, false)};
  });
}

// Scales come with their weights, or are left out to have them made here.
template <class Tensors>
void WeightKeeper::add_names(const Tensors& tensors, std::set<std::string>& names) const {
  for (const auto& [name, tensor] : tensors) {
    if (!parts_.weights->is_weight_scale(name)) names.insert(name);
  }
}

// Otherwise a trainer that passes over the error would end its update with these tensors old.
void WeightKeeper::note_refusal(const Bucket& bucket, bool more) {
  if (readiness_.updating || more)
    add_names(bucket.tensors, readiness_.updating ? missing_ : refused_);
  count_missing();
}

// The earlier one's memory is gone, so hashes are compared.
void WeightKeeper::require_same_as_earlier_twins(const Bucket& bucket, bool more) {
  for (const auto& [name, tensor] : bucket.tensors) {
    if (!parts_.weights->is_tied(name) || !(more || tied_hashes_.contains(name))) continue;
    std::vector<std::size_t> hashes = hash_values(stored_as(name, tensor, false));
    auto& [earlier, earlier_hashes] = tied_hashes_[name];
    require_twins(earlier.empty() || earlier == tensor.name || hashes == earlier_hashes, earlier,
                  tensor.name);
    earlier = tensor.name;
    earlier_hashes = std::move(hashes);
  }
}

void WeightKeeper::write(const Bucket& bucket, bool more) {
  await_gpus_of(bucket);
  require_equal_twins(bucket);
  if (more || readiness_.updating) require_same_as_earlier_twins(bucket, more);
  TensorIndex tensors = deferred_;
  for (const auto& [name, tensor] : bucket.tensors) {
    tensors[name] = stored_as(name, tensor, parts_.info.device == "cuda");
  }
  TensorIndex deferred = more ? parts_.weights->take_incomplete(tensors) : TensorIndex{};
  for (auto& [name, tensor] : deferred) {
    if (bucket.tensors.contains(name)) tensor = tensor.copied();
  }
  if (!tensors.empty()) write_to_ranks(tensors);
  deferred_ = std::move(deferred);
}

void WeightKeeper::write_to_ranks(const TensorIndex& tensors) {
  require<EngineNotReady>(!readiness_.weights_asleep,
                          "the engine's weights are asleep; wake them up before an update");
  try {
    parts_.ranks->update_weights(tensors, [&] {
      missing_.merge(std::exchange(refused_, {}));
      add_names(tensors, missing_);  // until all of them have been written
      adapters_outdated_ = true;
      parts_.scheduler->reset_prefix_cache();
    });
  } catch (const CheckpointError& error) {  // from the loader's readers
    throw InvalidArgument(error.what());
  }
  for (const auto& [name, tensor] : tensors) {
    if (missing_.erase(name) > 0) written_.insert(name);
  }
}

void WeightKeeper::update(const Bucket& bucket, bool more) {
  change([&] {
    try {
      write(bucket, more);
    } catch (const std::exception&) {
      note_refusal(bucket, more);
      throw;
    }
    readiness_.updating = more;
    if (more) return;
    tied_hashes_.clear();
    if (written_.empty()) return;
    written_.clear();
    ++readiness_.weights_version;
  });
}

void WeightKeeper::abandon_update() {
  refused_.clear();
  deferred_.clear();
  tied_hashes_.clear();
  if (!readiness_.updating) return;
  change([&] {
    missing_.merge(std::exchange(written_, {}));
    readiness_.updating = false;
  });
}

// The state changes first: if only some ranks fall asleep, it takes `wake_up` to go on.
void WeightKeeper::sleep(const SleepOptions& options) {
  change([&] {
    if (options.kv_cache) {
      parts_.scheduler->reset_prefix_cache();
      parts_.adapters->empty_device();
    }
    readiness_.kv_cache_asleep |= options.kv_cache;
    readiness_.weights_asleep |= options.weights != WeightsInSleep::kStay;
    if (options.weights == WeightsInSleep::kDiscard) {
      for (std::string& name : parts_.weights->trained()) missing_.insert(std::move(name));
    }
    parts_.ranks->sleep(options);
  });
}

void WeightKeeper::wake_up(const WakeOptions& options) {
  const WakeOptions asleep{.kv_cache = options.kv_cache && readiness_.kv_cache_asleep,
                           .weights = options.weights && readiness_.weights_asleep};
  if (!asleep.kv_cache && !asleep.weights) return;
  change([&] {
    parts_.ranks->wake_up(asleep);
    readiness_.kv_cache_asleep &= !asleep.kv_cache;
    readiness_.weights_asleep &= !asleep.weights;
  });
}

}  // namespace tokenmill

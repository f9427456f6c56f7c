#include "ranks/remote_weights.h"

#include <atomic>
#include <future>

#include "base/log.h"
#include "device/shared_gpu_memory.h"
#include "parallel/launch/socket.h"

namespace tokenmill {
namespace {

struct TensorHead {
  std::string name{};
  std::string type{};
  Shape shape{};
  std::int64_t bytes = 0;
  bool on_gpu = false;
  // As in `SharedGpuAddress`, if that memory can be shared.
  std::string handle{};
  std::int64_t handle_offset = 0;
};
TM_WIRE_MEMBERS(TensorHead, name, type, shape, bytes, on_gpu, handle, handle_offset)

TensorHead head_of(const StoredTensor& tensor, [[maybe_unused]] bool on_gpu) {
  TensorHead head{tensor.name, tensor.type, tensor.shape, tensor.bytes};
  if constexpr (kHasCuda) {
    if (!on_gpu || tensor.file->resident() == nullptr) return head;
    head.on_gpu = true;
    if (const auto shared = share_gpu_address(tensor.file->resident() + tensor.offset)) {
      head.handle = shared->handle;
      head.handle_offset = shared->offset;
    }
  }
  return head;
}

// From a rank: a request for bytes, or without a tensor its report.
struct WeightsMessage {
  std::optional<std::size_t> tensor{};
  std::int64_t offset = 0;
  std::int64_t bytes = 0;
  std::optional<WireError> error{};
};
TM_WIRE_MEMBERS(WeightsMessage, tensor, offset, bytes, error)

using RankErrors = std::vector<std::optional<WireError>>;

// A read that fails gets no bytes, which ends the rank's work. Its own error is the one to report.
std::optional<WireError> serve_until_report(Channel& channel, int rank,
                                            const std::vector<StoredTensor>& tensors) {
  std::optional<WireError> failed_read;
  for (Bytes values;;) {
    const auto message = from_wire<WeightsMessage>(channel.receive(rank, Tag::kWeights));
    if (!message.tensor) return failed_read ? failed_read : message.error;
    try {
      values.resize(message.bytes);
      const StoredTensor& tensor = tensors.at(*message.tensor);
      tensor.file->read(values.data(), tensor.offset + message.offset, message.bytes);
    } catch (const std::exception& error) {
      failed_read = WireError::of(error);
      values.clear();
    }
    channel.send(rank, Tag::kWeights, values);
  }
}

RankErrors await_reports(Channel& channel, const std::vector<StoredTensor>& tensors = {}) {
  std::vector<std::future<std::optional<WireError>>> servers(channel.ranks());
  for (int rank = 0; rank < channel.ranks(); ++rank) {
    servers[rank] = std::async(std::launch::async, [&, rank]() -> std::optional<WireError> {
      try {
        return serve_until_report(channel, rank, tensors);
      } catch (const Error& error) {  // the channel has stopped
        return WireError::of(error);
      }
    });
  }
  RankErrors errors(servers.size());
  std::ranges::transform(servers, errors.begin(), [](auto& server) { return server.get(); });
  return errors;
}

void raise_first(const RankErrors& errors) {
  for (const std::optional<WireError>& error : errors) {
    if (error) error->raise();
  }
}

void send_command(Channel& channel, const Bytes& command) {
  for (int rank = 0; rank < channel.ranks(); ++rank) channel.send(rank, Tag::kStep, command);
}

void warn_of_detour(const std::string& name) {
  static std::atomic_flag has_warned;  // An update may come a tensor at a time.
  if (has_warned.test_and_set()) return;
  log_line(
      Severity::kWarning,
      "{} and any tensors like it pass through the host, because a rank cannot map their GPU's "
      "memory: it is on another machine, or torch has expandable_segments",
      name);
}

// The engine's tensors, as a rank reads them. A slice of columns is read a row at a time, so it
// fetches blocks and keeps the latest.
class FetchedTensors {
 public:
  FetchedTensors(std::vector<TensorHead> heads, Channel& channel, PulseServer& pulse)
      : heads_(std::move(heads)), channel_(channel), pulse_(pulse) {}

  // `maps` says whether it may map the engine's GPU memory.
  TensorIndex index(bool maps) {
    TensorIndex tensors;
    for (std::size_t i = 0; i < heads_.size(); ++i) {
      const auto& [name, type, shape, bytes, on_gpu, handle, handle_offset] = heads_[i];
      const auto reader = [this, i](void* to, std::int64_t offset, std::int64_t count) {
        read(i, static_cast<std::byte*>(to), offset, count);
      };
      const std::byte* mapped = maps && !handle.empty() ? map(handle) : nullptr;
      if (on_gpu && mapped == nullptr) warn_of_detour(name);
      const auto file = std::make_shared<File>(
          "the update", bytes, reader, mapped != nullptr ? mapped + handle_offset : nullptr);
      tensors[name] = {name, type, shape, file, 0, bytes};
    }
    return tensors;
  }

 private:
  static constexpr std::int64_t kBlockBytes = 1 << 20;
  static constexpr std::size_t kKeptBlocks = 16;  // more than there are threads that read

  struct Block {
    std::pair<std::size_t, std::int64_t> place{};  // the tensor, and the offset in it
    Bytes values{};
  };

  const std::byte* map(const std::string& handle) {
    if constexpr (kHasCuda) {
      if (!mapped_.contains(handle)) mapped_[handle] = map_shared_gpu_memory(handle);
      pulse_.note(RankActivity::kWorks);
    }
    return mapped_[handle].data();
  }

  void read(std::size_t tensor, std::byte* to, std::int64_t offset, std::int64_t bytes) {
    const std::lock_guard lock(mutex_);
    for (const std::int64_t end = offset + bytes; offset < end;) {
      const std::int64_t skipped = offset % kBlockBytes;
      const std::int64_t count = std::min(end - offset, kBlockBytes - skipped);
      std::memcpy(to, block(tensor, offset - skipped).data() + skipped, count);
      to += count;
      offset += count;
    }
  }

  const Bytes& block(std::size_t tensor, std::int64_t offset) {
    const auto kept = std::ranges::find(blocks_, std::pair(tensor, offset), &Block::place);
    if (kept != blocks_.end()) return kept->values;
    const std::int64_t bytes = std::min(kBlockBytes, heads_[tensor].bytes - offset);
    channel_.send(channel_.engine(), Tag::kWeights, to_wire(WeightsMessage{tensor, offset, bytes}));
    Bytes values = channel_.receive(channel_.engine(), Tag::kWeights);
    require<Error>(std::ssize(values) == bytes, "{} could not be read", heads_[tensor].name);
    pulse_.note(RankActivity::kWorks);
    if (blocks_.size() == kKeptBlocks) blocks_.pop_front();
    blocks_.push_back({{tensor, offset}, std::move(values)});
    return blocks_.back().values;
  }

  std::vector<TensorHead> heads_;
  Channel& channel_;
  PulseServer& pulse_;
  std::mutex mutex_;
  std::deque<Block> blocks_;
  std::map<std::string, Buffer> mapped_;  // by handle
};

std::optional<WireError> error_of(const std::function<void()>& work) {
  try {
    work();
  } catch (const DeviceError&) {
    throw;
  } catch (const std::exception& error) {
    return WireError::of(error);
  }
  return std::nullopt;
}

void report_to_engine(Channel& channel, const std::optional<WireError>& error) {
  channel.send(channel.engine(), Tag::kWeights, to_wire(WeightsMessage{.error = error}));
}

void obey_update(WireReader& message, Ranks& rank, Channel& channel, PulseServer& pulse) {
  const bool beside_engine = message.read<std::string>() == this_host_name();
  bool voted = false;
  const auto vote = [&](const std::optional<WireError>& refusal) {
    voted = true;
    report_to_engine(channel, refusal);
    pulse.note(RankActivity::kWaits);
    const bool all_accept = from_wire<bool>(channel.receive(channel.engine(), Tag::kWeights));
    pulse.note(RankActivity::kWorks);
    return all_accept;
  };
  const std::optional<WireError> error = error_of([&] {
    // What it maps is given back before the report, after which the caller may free it.
    FetchedTensors tensors(message.read<std::vector<TensorHead>>(), channel, pulse);
    rank.update_weights(tensors.index(beside_engine),
                        [&] { require(vote({}), "the update was refused"); });
  });
  if (!voted) vote(error);
  report_to_engine(channel, error);
}

}  // namespace

void update_remote_weights(Channel& channel, const TensorIndex& tensors, bool on_gpu,
                           const std::function<void()>& accepted) {
  std::vector<StoredTensor> listed;
  std::vector<TensorHead> heads;
  for (const auto& [name, tensor] : tensors) {
    listed.push_back(tensor);
    heads.push_back(head_of(tensor, on_gpu));
  }
  send_command(channel, to_wire(StepCommand::kUpdateWeights, this_host_name(), heads));
  const std::optional<WireError> refusal = error_of([&] {
    raise_first(await_reports(channel, listed));
    accepted();
  });
  for (int rank = 0; rank < channel.ranks(); ++rank) {
    channel.send(rank, Tag::kWeights, to_wire(!refusal));
  }
  const RankErrors errors = await_reports(channel, listed);
  if (refusal) refusal->raise();
  raise_first(errors);
}

void command_ranks(Channel& channel, const Bytes& command) {
  send_command(channel, command);
  raise_first(await_reports(channel));
}

void obey_weights_command(StepCommand command, WireReader& message, Ranks& rank, Channel& channel,
                          PulseServer& pulse) {
  if (command == StepCommand::kUpdateWeights) return obey_update(message, rank, channel, pulse);
  report_to_engine(channel, error_of([&] {
                     if (command == StepCommand::kSleep) {
                       rank.sleep(message.read<SleepOptions>());
                     } else {
                       rank.wake_up(message.read<WakeOptions>());
                     }
                   }));
}

}  // namespace tokenmill

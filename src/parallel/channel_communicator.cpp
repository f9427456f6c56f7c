#include "device/cpu_stream.h"
#include "kernels/common/cpu/rows.h"
#include "parallel/collectives.h"

namespace tokenmill {
namespace {

class ChannelCommunicator final : public Communicator {
 public:
  ChannelCommunicator(Channel& channel, const RankGroup& group)
      : Communicator(group.own, group.size), channel_(channel), group_(group) {}

  void all_reduce(const Matrix& values, Stream& stream) override {
    enqueue(stream, [this, values] { sum(values); });
  }

  void all_gather(void* parts, std::int64_t bytes, Stream& stream) override {
    enqueue(stream, [this, first = static_cast<std::byte*>(parts), bytes] {
      share(first + rank() * bytes, bytes);
      for (int peer = 0; peer < size(); ++peer) {
        if (peer == rank()) continue;
        std::memcpy(first + peer * bytes, take(peer, Tag::kCollective, bytes).data(), bytes);
      }
    });
  }

  void send(const void* data, std::int64_t bytes, int to, Stream& stream) override {
    enqueue(stream, [this, data, bytes, to] { give(to, Tag::kActivations, data, bytes); });
  }

  void receive(void* data, std::int64_t bytes, int from, Stream& stream) override {
    enqueue(stream, [this, data, bytes, from] {
      std::memcpy(data, take(from, Tag::kActivations, bytes).data(), bytes);
    });
  }

 private:
  static void enqueue(Stream& stream, const std::function<void()>& work) {
    static_cast<CpuStream&>(stream).enqueue(work);
  }

  void give(int peer, Tag tag, const void* data, std::size_t bytes) {
    channel_.send(group_.member(peer), tag, {static_cast<const std::byte*>(data), bytes});
  }

  void share(const void* data, std::int64_t bytes) {
    for (int peer = 0; peer < size(); ++peer) {
      if (peer != rank()) give(peer, Tag::kCollective, data, bytes);
    }
  }

  Bytes take(int peer, Tag tag, std::int64_t bytes) {
    Bytes message = channel_.receive(group_.member(peer), tag);
    require<Error>(std::ssize(message) == bytes, "rank {} sent {} bytes where {} were due",
                   group_.member(peer), message.size(), bytes);
    return message;
  }

  void sum(const Matrix& values) {
    const std::int64_t count = (values.rows - 1) * values.stride + values.cols;
    const Matrix own{values.data, values.dtype, 1, count};
    share(own.data, own.bytes());
    std::vector<float> total(count);
    std::vector<float> part(count);
    for (int peer = 0; peer < size(); ++peer) {
      Bytes theirs = peer == rank() ? Bytes() : take(peer, Tag::kCollective, own.bytes());
      load_row({{peer == rank() ? own.data : theirs.data(), own.dtype, 1, count}}, 0, part.data());
      for (std::int64_t i = 0; i < count; ++i) total[i] += part[i];
    }
    store_row(total.data(), {own}, 0, own.dtype);
  }

  Channel& channel_;
  RankGroup group_;
};

}  // namespace

std::unique_ptr<Communicator> open_channel_communicator(Channel& channel, const RankGroup& group) {
  return std::make_unique<ChannelCommunicator>(channel, group);
}

}  // namespace tokenmill

#pragma once

#include "ranks/protocol.h"

namespace tokenmill {

// Has every rank read and upload its own part of each adapter.
class RemoteAdapters final : public AdapterStore {
 public:
  RemoteAdapters(std::shared_ptr<Channel> channel, const AdapterRoom& room)
      : channel_(std::move(channel)), room_(room) {}

  // What `open` was given, which the ranks get when they are prepared.
  const AdapterCapacity& capacity() const { return capacity_; }

  AdapterRoom room() const override { return room_; }
  void open(const AdapterCapacity& capacity) override { capacity_ = capacity; }
  int vocab_of(const AdapterRef& ref) override;
  AdapterSize describe(const AdapterRef& ref, const std::atomic<bool>& stop) override;
  std::shared_ptr<const StoredAdapter> read(const AdapterRef& ref,
                                            const std::atomic<bool>& stop) override;
  void upload(const StoredAdapter& adapter, const AdapterPlace& place) override;

 private:
  // Returns what all ranks have answered, together, or throws the first one's error.
  AdapterReply ask(Tag tag, const Bytes& request);

  std::shared_ptr<Channel> channel_;
  AdapterRoom room_;
  AdapterCapacity capacity_;
  // A tag has one request under way.
  std::mutex describing_;
  std::mutex reading_;
  std::uint64_t reads_ = 0;
};

}  // namespace tokenmill

// NCCL's few calls are declared here, as all of version 2 has them, so the build needs no NCCL.

#include <cstdlib>

#include "device/cuda/cuda_stream.h"
#include "kernels/common/op.h"
#include "parallel/collectives.h"
#include "parallel/library.h"

namespace tokenmill {
namespace {

struct NcclId {
  char bytes[128];
};
enum NcclType : int { kNcclBytes = 1, kNcclF16 = 6, kNcclF32 = 7, kNcclBF16 = 9 };
constexpr int kNcclSum = 0;
// Large enough that NCCL uses all its channels.
constexpr std::int64_t kNcclWarmUpBytes = 4 << 20;

void configure_nccl(const NcclSetup& setup) {
  const auto suggest = [](const char* name, const std::string& value) {
    setenv(name, value.c_str(), /*replace=*/0);
  };
  // It connects at the start, so that its memory is taken before the KV cache is sized.
  suggest("NCCL_RUNTIME_CONNECT", "0");
  // Graphs are captured while serving, where no rank may wait for the others to register buffers.
  suggest("NCCL_GRAPH_REGISTER", "0");
  if (setup.is_local) suggest("NCCL_SOCKET_IFNAME", "lo");
  if (setup.shares_gpus) {  // it refuses that, unless each rank seems to be on another machine
    setenv("NCCL_HOSTID", text("tokenmill-rank-{}", setup.rank).c_str(), /*replace=*/1);
    suggest("NCCL_IB_DISABLE", "1");
    suggest("NCCL_NVLS_ENABLE", "0");
    suggest("NCCL_MNNVL_ENABLE", "0");
  }
}

struct Nccl {
  LoadedLibrary library{{"libnccl.so.2", TOKENMILL_CUDA_LIBRARY_DIR "/libnccl.so.2"},
                        RTLD_NOW | RTLD_LOCAL,
                        "several GPUs need NCCL: install it, or add its folder to LD_LIBRARY_PATH"};

  template <class... Args>
  void call(const char* name, Args... args) const {
    const int status = library.find<int(Args...)>(name)(args...);
    if (status == 0) return;
    fail<DeviceError>("{} failed: {} ({}); NCCL_DEBUG=INFO tells more", name,
                      library.find<const char*(int)>("ncclGetErrorString")(status),
                      library.find<const char*(void*)>("ncclGetLastError")(nullptr));
  }
};

const Nccl& load_nccl(const NcclSetup& setup) {
  static const Nccl nccl = [&] {
    configure_nccl(setup);
    return Nccl{};
  }();
  return nccl;
}

// NCCL's kernels never release the next one early, so a PDL launch may follow any of them.
class NcclCommunicator final : public Communicator {
 public:
  NcclCommunicator(const Nccl& nccl, Channel& channel, const RankGroup& group)
      : Communicator(group.own, group.size), nccl_(nccl) {
    NcclId id{};
    if (rank() == 0) {
      nccl_.call("ncclGetUniqueId", &id);
      for (int peer = 1; peer < size(); ++peer) {
        channel.send(group.member(peer), Tag::kStartUp, to_wire(id));
      }
    } else {
      id = from_wire<NcclId>(channel.receive(group.member(0), Tag::kStartUp));
    }
    nccl_.call("ncclCommInitRank", &handle_, size(), id, rank());
  }
  NcclCommunicator(const NcclCommunicator&) = delete;

  // After a failure it could wait for ever, and the process is about to end anyway.
  ~NcclCommunicator() override {
    if (std::uncaught_exceptions() == 0) destroy_(handle_);
  }

  void all_reduce(const Matrix& values, Stream& stream) override {
    const std::size_t count = (values.rows - 1) * values.stride + values.cols;
    NcclType type = values.dtype == DType::kF16 ? kNcclF16 : kNcclBF16;
    if (values.dtype == DType::kF32) type = kNcclF32;
    nccl_.call("ncclAllReduce", values.data, values.data, count, type, kNcclSum, handle_,
               as_cuda(stream).handle());
  }

  void all_gather(void* parts, std::int64_t bytes, Stream& stream) override {
    nccl_.call("ncclAllGather", static_cast<std::byte*>(parts) + rank() * bytes, parts,
               static_cast<std::size_t>(bytes), kNcclBytes, handle_, as_cuda(stream).handle());
  }

  void send(const void* data, std::int64_t bytes, int to, Stream& stream) override {
    nccl_.call("ncclSend", data, static_cast<std::size_t>(bytes), kNcclBytes, to, handle_,
               as_cuda(stream).handle());
  }

  void receive(void* data, std::int64_t bytes, int from, Stream& stream) override {
    nccl_.call("ncclRecv", data, static_cast<std::size_t>(bytes), kNcclBytes, from, handle_,
               as_cuda(stream).handle());
  }

 private:
  const Nccl& nccl_;
  int (*destroy_)(void*) = nccl_.library.find<int(void*)>("ncclCommDestroy");
  void* handle_ = nullptr;
};

}  // namespace

std::unique_ptr<Communicator> open_nccl_communicator(Channel& channel, const RankGroup& group,
                                                     bool chained, const NcclSetup& setup,
                                                     Device& device, Stream& stream) {
  const Buffer memory = device.allocate(kNcclWarmUpBytes, "connecting the ranks");
  stream.fill(memory.data(), 0, memory.bytes());
  stream.synchronize();
  auto ranks = std::make_unique<NcclCommunicator>(load_nccl(setup), channel, group);
  for (const std::int64_t bytes : {std::int64_t{16} * group.size, memory.bytes()}) {
    if (chained) {
      // Each receives before it sends, as in a step, so no two wait for each other.
      if (group.own > 0) ranks->receive(memory.data(), bytes, group.own - 1, stream);
      if (group.own + 1 < group.size) ranks->send(memory.data(), bytes, group.own + 1, stream);
    } else {
      ranks->all_reduce({memory.data(), DType::kBF16, 1, bytes / 2}, stream);
      ranks->all_gather(memory.data(), bytes / group.size / 16 * 16, stream);
    }
    stream.synchronize();
  }
  return ranks;
}

}  // namespace tokenmill

#include "ranks/rank_server.h"

#include <unistd.h>

#include <set>

#include "parallel/collectives.h"
#include "parallel/launch/launcher.h"
#include "ranks/adapter_server.h"
#include "ranks/local_rank.h"
#include "ranks/sizes.h"
#include "ranks/step_server.h"

namespace tokenmill {
namespace {

constexpr std::chrono::seconds kHangUpPatience(5);

class RankServer {
 public:
  RankServer(Meeting meeting, int rank, const RankOptions& options)
      : rank_(rank),
        options_(options),
        members_(std::move(meeting.members)),
        is_local_(meeting.is_local),
        channel_(std::move(meeting.sockets), [this](Channel& channel, int peer, const WireError&) {
          if (peer == channel.engine() && !leaving_) abandon(channel);
        }) {}

  void run() {
    try {
      start_up();
      adapter_server_.emplace(channel_, stage_, local_->adapters());
      step_server_->run();
    } catch (const std::exception& error) {
      // Before anything is destroyed, which could wait for a collective. The others are left alone
      // until the engine hangs up, so that this failure is the first it hears of.
      WireError failure = WireError::of(error);
      failure.message = text("rank {}: {}", rank_, failure.message);
      channel_.send(channel_.engine(), Tag::kFailure, to_wire(failure));
      channel_.await_departure(channel_.engine(),
                               std::chrono::steady_clock::now() + kHangUpPatience);
      return abandon(channel_);
    }
    adapter_server_.reset();
    local_.reset();
    note("has freed its device");
    leaving_ = true;
    channel_.send(channel_.engine(), Tag::kGoodbye, {});
  }

 private:
  void abandon(Channel& channel) const {
    if (options_.owns_process) _exit(1);
    channel.stop_receiving({});
    channel.hang_up();
  }

  void note(const std::string& news) const {
    log_line(Severity::kDebug, "rank {} {}", rank_, news);
  }

  WireReader hear() { return WireReader(channel_.receive(channel_.engine(), Tag::kStartUp)); }

  template <class... T>
  void answer(const T&... values) {
    channel_.send(channel_.engine(), Tag::kStartUp, to_wire(values...));
  }

  void start_up() {
    auto [config, severity] = hear().read<RankSetup>();
    // One rank's warnings are those of all.
    if (rank_ > 0 && severity != Severity::kDebug) severity = std::max(severity, Severity::kError);
    if (options_.owns_process) least_severity() = severity;
    const std::string device = open_device(config);
    if (local_->device_report().on_gpu) check_sizes_for_gpus(config);
    note("has " + device);
    connect(config.parallel, device);
    note("has connected");
    answer(local_->device_report());

    hear();
    const ModelReport model = local_->load();
    AdapterRoom room = local_->adapters().room();
    room.free_bytes /= sharers_;
    note("has loaded its weights");
    answer(model, room);

    WireReader message = hear();
    local_->adapters().open(message.read<AdapterCapacity>());
    const auto state = message.read<StateLayout>();
    const auto setup = message.read<RunnerSetup>();
    local_->prepare(state, setup);
    answer();

    hear();
    answer(local_->free_bytes() / sharers_);

    message = hear();
    const auto device_slabs = message.read<std::int64_t>();
    local_->allocate_pools(device_slabs, message.read<std::int64_t>());
    answer();

    hear();
    local_->warm_up();
    note("is ready");
    answer();
    if (!local_->device_report().on_gpu) pulse_.count_processor_time();
    const int tensor = config.parallel.tensor;
    step_server_.emplace(
        channel_, pulse_, *local_, setup,
        StepServer::Role{.reports = rank_ % tensor == 0,
                         .samples = rank_ + tensor >= channel_.ranks(),
                         .synchronous = !local_->device_report().on_gpu && !setup.readback_worker});
  }

  // Returns a name for it that is the same on the ranks that share its memory.
  std::string open_device(EngineConfig& config) {
    const std::string& host = members_[rank_].host;
    const auto neighbours = static_cast<int>(std::ranges::count(members_, host, &Member::host));
    const auto place =
        static_cast<int>(std::ranges::count(std::span(members_).first(rank_), host, &Member::host));
    if (!config.cpu_threads) {
      config.cpu_threads = std::max(ThreadPool::available_cores() / neighbours, 1);
    }
    std::vector<std::string> gpus;
    if (config.device != DeviceChoice::kCpu) gpus = visible_gpus();
    const std::optional<int> per_node = config.parallel.gpus_per_node;
    const int gpu = options_.gpu.value_or(place % per_node.value_or(neighbours));
    const bool has_gpu = gpu >= 0 && gpu < std::ssize(gpus);
    if (has_gpu) select_gpu(gpu);
    local_.emplace(config, options_.hooks);
    if (!local_->device_report().on_gpu) return "CPU of " + host;
    require<DeviceError>(has_gpu,
                         "it needs GPU {} of {}, where {} ranks run and {} GPUs are visible; use "
                         "fewer ranks, or set gpus_per_node to make them share",
                         gpu, host, neighbours, gpus.size());
    return gpus[gpu];
  }

  void connect(const ParallelConfig& sizes, const std::string& own) {
    const bool on_gpu = local_->device_report().on_gpu;
    for (int peer = 0; peer < channel_.ranks(); ++peer) {
      if (peer != rank_) channel_.send(peer, Tag::kStartUp, to_wire(on_gpu, own));
    }
    std::multiset<std::string> devices{own};
    for (int peer = 0; peer < channel_.ranks(); ++peer) {
      if (peer == rank_) continue;
      WireReader theirs(channel_.receive(peer, Tag::kStartUp));
      require<DeviceError>(theirs.read<bool>() == on_gpu,
                           "only one of it and rank {} has a GPU; set device to cuda to see why",
                           peer);
      devices.insert(theirs.read<std::string>());
    }
    sharers_ = static_cast<int>(devices.count(own));
    const NcclSetup nccl{
        .is_local = is_local_,
        .shares_gpus = std::adjacent_find(devices.begin(), devices.end()) != devices.end(),
        .rank = rank_};
    if (on_gpu && nccl.shares_gpus) {
      log_line(Severity::kWarning, "ranks share a GPU, which is slow and only good for tests");
    }
    const auto open = [&](const RankGroup& group, bool chained) -> std::unique_ptr<Communicator> {
      if (group.size == 1) return nullptr;
      if constexpr (kHasCuda) {
        if (on_gpu) {
          return open_nccl_communicator(channel_, group, chained, nccl, local_->host_device(),
                                        local_->stream());
        }
      }
      return open_channel_communicator(channel_, group);
    };
    const int stage = rank_ / sizes.tensor;
    const int share = rank_ % sizes.tensor;
    stage_ = {stage * sizes.tensor, 1, sizes.tensor, share};
    std::unique_ptr<Communicator> ranks = open(stage_, /*chained=*/false);
    local_->join(std::move(ranks),
                 open({share, sizes.tensor, sizes.pipeline, stage}, /*chained=*/true));
  }

  int rank_;
  const RankOptions& options_;
  std::vector<Member> members_;
  bool is_local_;
  RankGroup stage_;  // the ranks that share its layers
  int sharers_ = 1;  // of its device's memory, itself included
  std::atomic<bool> leaving_ = false;
  Channel channel_;
  PulseServer pulse_{channel_};
  std::optional<LocalRank> local_;
  std::optional<StepServer> step_server_;
  std::optional<AdapterServer> adapter_server_;
};

}  // namespace

void run_rank(const std::string& ticket, int rank, const RankOptions& options) {
  RankServer(join_meeting(ticket, rank), rank, options).run();
}

void serve_rank(const std::string& ticket, int rank, std::optional<int> gpu) {
  run_rank(ticket, rank, {.gpu = gpu});
}

void serve_launched_rank() {
  const auto [ticket, rank] = launched_ticket();
  serve_rank(ticket, rank);
}

}  // namespace tokenmill

#include "ranks/remote_ranks.h"

#include <filesystem>

#include "ranks/remote_weights.h"

namespace tokenmill {
namespace {

// For the ranks to end their steps and free their devices, before they are made to exit.
constexpr std::chrono::seconds kGoodbyePatience(5);

RankSetup setup_for(const EngineConfig& config) {
  RankSetup setup{config, least_severity()};
  // A rank may have another working directory.
  for (std::string* path : {&setup.config.model, &setup.config.speculation.model}) {
    if (!path->empty()) *path = std::filesystem::absolute(*path);
  }
  return setup;
}

}  // namespace

RemoteRanks::RemoteRanks(const EngineConfig& config, const RankPatience& patience,
                         const std::function<void()>& wake)
    : stage_ranks_(config.parallel.tensor), launcher_(config.parallel) {
  const auto give_up = [wake](Channel& channel, int /*rank*/, const WireError& error) {
    channel.stop_receiving(error);
    channel.hang_up();
    wake();
  };
  channel_ = std::make_shared<Channel>(launcher_.gather().sockets, give_up);
  watch_.emplace(*channel_, patience,
                 [this, give_up](const WireError& hang) { give_up(*channel_, 0, hang); });
  std::vector<WireReader> answers = ask(to_wire(setup_for(config)));
  device_ = answers.front().read<DeviceReport>();
  for (WireReader& answer : std::span(answers).subspan(1)) {
    device_.pins_host_memory &= answer.read<DeviceReport>().pins_host_memory;
  }
}

RemoteRanks::~RemoteRanks() {
  const auto deadline = std::chrono::steady_clock::now() + kGoodbyePatience;
  const auto stop = StepCommand::kStop;
  for (int rank = 0; serving_ && rank < channel_->ranks(); ++rank) {
    channel_->send(rank, Tag::kStep, std::as_bytes(std::span(&stop, 1)));
  }
  for (int rank = 0; serving_ && rank < channel_->ranks(); ++rank) {
    channel_->await_departure(rank, deadline);
  }
  channel_->hang_up();
}

std::vector<WireReader> RemoteRanks::ask(const Bytes& message) {
  for (int rank = 0; rank < channel_->ranks(); ++rank) channel_->send(rank, Tag::kStartUp, message);
  std::vector<WireReader> answers;
  answers.reserve(channel_->ranks());
  for (int rank = 0; rank < channel_->ranks(); ++rank) {
    answers.emplace_back(channel_->receive(rank, Tag::kStartUp));
  }
  return answers;
}

ModelReport RemoteRanks::load() {
  std::optional<ModelReport> all;
  AdapterRoom room{.free_bytes = std::numeric_limits<std::int64_t>::max()};
  int rank = 0;
  for (WireReader& answer : ask({})) {
    const auto report = answer.read<ModelReport>();
    if (all) {
      all->state.make_room_for(report.state);
      all->ranks.push_back(report.ranks.front());
      all->drafter = report.drafter;
      all->weights.add(report.weights);
    } else {
      all = report;
    }
    if (rank++ % stage_ranks_ == 0) written_.push_back(report.model.outputs.written);
    const auto own = answer.read<AdapterRoom>();
    room = {std::max(room.page_bytes, own.page_bytes), std::max(room.most_pages, own.most_pages),
            std::min(room.free_bytes, own.free_bytes)};
  }
  adapters_ = std::make_unique<RemoteAdapters>(channel_, room);
  return *all;
}

void RemoteRanks::prepare(const StateLayout& state, const RunnerSetup& setup) {
  ask(to_wire(adapters_->capacity(), state, setup));
  runner_ = std::make_unique<RemoteRunner>(*channel_, setup, written_);
}

std::int64_t RemoteRanks::free_bytes() {
  std::int64_t least = std::numeric_limits<std::int64_t>::max();
  for (WireReader& answer : ask({})) least = std::min(least, answer.read<std::int64_t>());
  return least;
}

void RemoteRanks::warm_up() {
  ask({});
  serving_ = true;
}

void RemoteRanks::update_weights(const TensorIndex& tensors,
                                 const std::function<void()>& accepted) {
  update_remote_weights(*channel_, tensors, device_.on_gpu, accepted);
}

void RemoteRanks::sleep(const SleepOptions& options) {
  command_ranks(*channel_, to_wire(StepCommand::kSleep, options));
}

void RemoteRanks::wake_up(const WakeOptions& options) {
  command_ranks(*channel_, to_wire(StepCommand::kWakeUp, options));
}

}  // namespace tokenmill

#include "ranks/step_server.h"

#include "ranks/remote_weights.h"

namespace tokenmill {

void StepServer::run() {
  for (;;) {
    WireReader message(channel_.receive(channel_.engine(), Tag::kStep));
    const auto command = message.read<StepCommand>();
    if (command == StepCommand::kStop) return;
    const bool awaits_device = command == StepCommand::kWait || command == StepCommand::kReadLogits;
    pulse_.note(awaits_device ? RankActivity::kAwaitsDevice : RankActivity::kWorks);
    obey(command, message);
    pulse_.note(RankActivity::kWaits);
  }
}

void StepServer::obey(StepCommand command, WireReader& message) {
  switch (command) {
    case StepCommand::kBegin: {
      const auto ticket = message.read<int>();
      plan_ = message.read<StepPlan>();
      return runner_.begin(plan_, ticket);
    }
    case StepCommand::kLaunch:
      return runner_.launch(message.read<unsigned>());
    case StepCommand::kEnd: {
      const auto ticket = message.read<int>();
      runner_.end(plan_, ticket);
      const bool wanted = role_.reports && (role_.samples || reports_outputs(plan_));
      reported_words_[ticket] = wanted ? plan_.totals.result_words : 0;
      if (role_.synchronous) report(ticket);
      return;
    }
    case StepCommand::kWait:
      if (!role_.synchronous) report(message.read<int>());
      return;
    case StepCommand::kReadLogits: {
      const auto rows = message.read<std::vector<int>>();
      std::vector<float> logits(rows.size() * vocab_);
      runner_.read_logits(rows, logits.data());
      return channel_.send(channel_.engine(), Tag::kLogits, std::as_bytes(std::span(logits)));
    }
    case StepCommand::kWriteLogits: {
      const auto rows = message.read<std::vector<int>>();
      return runner_.write_logits(rows, message.read<std::vector<float>>().data());
    }
    case StepCommand::kWriteMasks:
      return runner_.write_masks(message.read<std::vector<std::uint32_t>>());
    case StepCommand::kWriteDrafts: {
      const auto slot = message.read<int>();
      return runner_.write_drafts(slot, message.read<std::vector<Token>>());
    }
    case StepCommand::kAdvanceSlots: {
      const auto ticket = message.read<int>();
      return runner_.advance_slots(message.read<std::vector<SlotProgress>>(), ticket);
    }
    case StepCommand::kUpdateWeights:
    case StepCommand::kSleep:
    case StepCommand::kWakeUp:
      return obey_weights_command(command, message, rank_, channel_, pulse_);
    case StepCommand::kStop:
      return;
  }
}

void StepServer::report(int ticket) {
  const std::int32_t* records = runner_.wait(ticket);
  StepReport report{{records, records + reported_words_[ticket]}};
  runner_.collect_kernel_times(report.kernel_times);
  if (!role_.reports) report.kernel_times.clear();
  channel_.send(channel_.engine(), Tag::kResults, to_wire(report));
}

}  // namespace tokenmill

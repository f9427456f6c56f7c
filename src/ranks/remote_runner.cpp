#include "ranks/remote_runner.h"

namespace tokenmill {

RemoteRunner::RemoteRunner(Channel& channel, const RunnerSetup& setup,
                           std::vector<std::vector<ByteRange>> written)
    : channel_(channel),
      vocab_(setup.limits.vocab),
      buckets_(setup.graphs, setup.limits),
      output_words_(setup.limits.output_words),
      written_(std::move(written)),
      ranks_(channel.ranks()),
      stage_ranks_(ranks_ / static_cast<int>(written_.size())),
      last_stage_(ranks_ - stage_ranks_),
      flights_(setup.depth) {}

void RemoteRunner::send(int first, int end, const Bytes& message) {
  for (int rank = first; rank < end; ++rank) channel_.send(rank, Tag::kStep, message);
}

void RemoteRunner::begin(const StepPlan& plan, int ticket) {
  in_graph_ = !plan.spans.empty() && buckets_.bucket(exact_shape(plan));
  send(0, ranks_, to_wire(StepCommand::kBegin, ticket, plan));
}

void RemoteRunner::end(const StepPlan& plan, int ticket) {
  send(0, ranks_, to_wire(StepCommand::kEnd, ticket));
  std::vector<Span>& reporting = flights_[ticket].reporting;
  reporting.clear();
  std::ranges::copy_if(plan.spans, std::back_inserter(reporting),
                       [](const Span& span) { return span.output_backlog >= 0; });
}

// For all ranks, because a commit hands on pages that each of them must have finished with.
const std::int32_t* RemoteRunner::wait(int ticket) {
  send(0, ranks_, to_wire(StepCommand::kWait, ticket));
  Flight& flight = flights_[ticket];
  for (int rank = ranks_ - 1; rank >= 0; --rank) {
    auto report = from_wire<StepReport>(channel_.receive(rank, Tag::kResults));
    for (const KernelTime& time : report.kernel_times) add_kernel_time(kernel_times_, time);
    if (rank == last_stage_) {
      flight.records = std::move(report.records);
    } else if (!report.records.empty()) {
      add_outputs(flight, rank / stage_ranks_, report.records);
    }
  }
  return flight.records.data();
}

// Each stage knows the outputs of its own layers.
void RemoteRunner::add_outputs(Flight& flight, int stage,
                               const std::vector<std::int32_t>& records) const {
  for (const Span& span : flight.reporting) {
    for (int position = 0; position < span.output_backlog + span.tokens; ++position) {
      const int entry = span.output_record(vocab_) + position * output_words_;
      auto* to = reinterpret_cast<std::byte*>(&flight.records[entry]);
      const auto* from = reinterpret_cast<const std::byte*>(&records[entry]);
      for (const auto [offset, bytes] : written_[stage]) {
        std::memcpy(to + offset, from + offset, bytes);
      }
    }
  }
}

void RemoteRunner::read_logits(std::span<const int> rows, float* logits) {
  send(last_stage_, last_stage_ + 1, to_wire(StepCommand::kReadLogits, rows));
  const Bytes values = channel_.receive(last_stage_, Tag::kLogits);
  std::memcpy(logits, values.data(), rows.size() * vocab_ * sizeof(float));
}

void RemoteRunner::collect_kernel_times(std::vector<KernelTime>& times) {
  for (const KernelTime& time : std::exchange(kernel_times_, {})) add_kernel_time(times, time);
}

}  // namespace tokenmill

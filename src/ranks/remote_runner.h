#pragma once

#include "ranks/protocol.h"

namespace tokenmill {

// Has every rank run the same plans. Only `wait` and `read_logits` wait for them.
class RemoteRunner final : public StepRunner {
 public:
  // `written` has `OutputLayout`'s for each stage.
  RemoteRunner(Channel& channel, const RunnerSetup& setup,
               std::vector<std::vector<ByteRange>> written);

  void begin(const StepPlan& plan, int ticket) override;
  void launch(unsigned phases) override { send(0, ranks_, to_wire(StepCommand::kLaunch, phases)); }
  void end(const StepPlan& plan, int ticket) override;
  const std::int32_t* wait(int ticket) override;
  void read_logits(std::span<const int> rows, float* logits) override;
  void write_logits(std::span<const int> rows, const float* logits) override {
    send(last_stage_, ranks_,
         to_wire(StepCommand::kWriteLogits, rows, std::span(logits, rows.size() * vocab_)));
  }
  void write_masks(std::span<const std::uint32_t> masks) override {
    send(last_stage_, ranks_, to_wire(StepCommand::kWriteMasks, masks));
  }
  void write_drafts(int slot, std::span<const Token> drafts) override {
    send(last_stage_, ranks_, to_wire(StepCommand::kWriteDrafts, slot, drafts));
  }
  void advance_slots(std::span<const SlotProgress> progress, int ticket) override {
    send(0, last_stage_, to_wire(StepCommand::kAdvanceSlots, ticket, progress));
  }
  bool in_graph() const override { return in_graph_; }
  void collect_kernel_times(std::vector<KernelTime>& times) override;

 private:
  struct Flight {
    std::vector<Span> reporting{};  // the spans that ask for the model's outputs
    std::vector<std::int32_t> records{};
  };

  // To the ranks from `first` up to `end`.
  void send(int first, int end, const Bytes& message);
  void add_outputs(Flight& flight, int stage, const std::vector<std::int32_t>& records) const;

  Channel& channel_;
  int vocab_;
  ShapeBuckets buckets_;
  int output_words_;
  std::vector<std::vector<ByteRange>> written_;
  int ranks_;
  int stage_ranks_;
  int last_stage_;               // its first rank
  std::vector<Flight> flights_;  // per ticket
  std::vector<KernelTime> kernel_times_;
  bool in_graph_ = false;
};

}  // namespace tokenmill

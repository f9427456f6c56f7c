#pragma once

#include <string_view>
#include <unordered_map>
#include <utility>
#include <variant>
#include <vector>

#include "base/matrix.h"
#include "device/profiler.h"
#include "kernels/common/batch.h"
#include "kernels/common/op.h"
#include "kernels/lora/lora.h"
#include "parallel/communicator.h"

namespace tokenmill {

// A step's activations: two stacks that grow towards each other in one fixed buffer. The same
// shapes get the same addresses, which is what lets a graph replay.
class Arena {
 public:
  Arena(std::byte* memory, std::int64_t bytes) : memory_(memory), bytes_(bytes) {}

  void* push_scratch(std::int64_t bytes);
  void* push_kept(std::int64_t bytes);
  std::int64_t scratch_mark() const { return scratch_; }
  void pop_scratch(std::int64_t mark) { scratch_ = mark; }
  // Frees all that was taken since it was `earlier`.
  void rewind(const Arena& earlier) {
    scratch_ = earlier.scratch_;
    kept_ = earlier.kept_;
  }
  std::int64_t bytes() const { return bytes_; }
  std::int64_t peak_bytes() const { return peak_; }

 private:
  void check();

  std::byte* memory_;
  std::int64_t bytes_;
  std::int64_t scratch_ = 0;
  std::int64_t kept_ = 0;
  std::int64_t peak_ = 0;
};

// For each weight's address, the weight that was multiplied after it when it was first seen.
using WeightOrder = std::unordered_map<const void*, Matrix>;

struct LogitRow;

// What an encoder's step has beside its batch, in device memory.
struct EncoderInputs {
  const std::int32_t* token_types = nullptr;   // [rows]; -1 on inert rows
  const std::int32_t* first_pooled = nullptr;  // [spans]: a position
  const LogitRow* outputs = nullptr;           // whose each row of the result is
  Matrix angles{};  // of a tower's RoPE, as `RotateHeads` takes them, or absent
  bool split_angles = false;
};

// What layers see of the step that is being launched or captured. The arena is sized by a dry run
// of the largest step, so a smaller one must not take more from it.
class Step {
 public:
  // An address or a description, which outlives the step.
  using Key = std::variant<const void*, std::string_view>;

  struct Context {
    Stream& stream;
    Communicator& ranks;
    Profiler* profiler = nullptr;
    bool dry_run = false;  // nothing runs: only the arena is used, and it may have no memory
    WeightOrder* weight_order = nullptr;  // steps add to it, and its weights must outlive it
  };

  // Frees, when it ends, the scratch taken while it lived.
  class Frame {
   public:
    explicit Frame(Step& step) : arena_(step.arena_), mark_(arena_.scratch_mark()) {}
    Frame(const Frame&) = delete;
    ~Frame() { arena_.pop_scratch(mark_); }

   private:
    Arena& arena_;
    std::int64_t mark_;
  };

  // While it lives, layers run over another batch and share nothing with those before them. All
  // memory that they take, kept or not, is freed when it ends.
  class Pass {
   public:
    Pass(Step& step, const Batch& batch)
        : step_(step),
          batch_(std::exchange(step.batch_, batch)),
          arena_(step.arena_),
          shared_(std::exchange(step.shared_, {})) {}
    Pass(const Pass&) = delete;
    ~Pass() {
      step_.batch_ = batch_;
      step_.arena_.rewind(arena_);
      step_.shared_ = std::move(shared_);
    }

   private:
    Step& step_;
    Batch batch_;
    Arena arena_;
    std::vector<std::pair<Key, void*>> shared_;
  };

  Step(const Context& context, const Batch& batch, const Arena& arena)
      : context_(context), batch_(batch), arena_(arena) {}

  const Batch& batch() const { return batch_; }
  void set_batch(const Batch& batch) { batch_ = batch; }  // with the same rows in other spans
  Stream& stream() const { return context_.stream; }
  const Arena& arena() const { return arena_; }
  void set_dry_run(bool dry_run) { context_.dry_run = dry_run; }

  // No span's adapter has more groups of ranks. At 0, layers run as if there were no adapters.
  int lora_rank_groups() const { return lora_rank_groups_; }
  const AdapterTables& adapters() const { return adapters_; }
  void set_adapters(const AdapterTables& tables, int lora_rank_groups) {
    adapters_ = tables;
    lora_rank_groups_ = lora_rank_groups;
  }

  const EncoderInputs& encoder_inputs() const { return encoder_inputs_; }
  void set_encoder_inputs(const EncoderInputs& inputs) { encoder_inputs_ = inputs; }

  // What `Batch::segment_rows` point into. While it is absent, all tokens are embedded by their
  // ids.
  const Matrix& segment_table() const { return segment_table_; }
  void set_segment_table(const Matrix& table) { segment_table_ = table; }

  // `label` names the call in profiles.
  template <class Op>
  void run(const Op& op, const char* label = Op::kName) {
    if (context_.dry_run) return;
    tokenmill::run(op, context_.stream);
    if (context_.profiler == nullptr) return;
    Cost cost;
    if constexpr (requires { op.cost(); }) cost = op.cost();
    context_.profiler->mark(label, cost.bytes, cost.flops);
  }
  // Notes that a GEMM over `weight` runs now. Returns the weight to expect next, if that is known.
  Matrix weight_after(const Matrix& weight);

  // Calls `exchange(stream)`, which moves `bytes` between ranks.
  template <class Exchange>
  void communicate(const char* label, std::int64_t bytes, const Exchange& exchange) {
    if (context_.dry_run) return;
    exchange(context_.stream);
    if (context_.profiler != nullptr) context_.profiler->mark(label, static_cast<double>(bytes), 0);
  }
  // These are among the ranks that share the layer.
  const Communicator& ranks() const { return context_.ranks; }
  void all_reduce(const Matrix& values);
  // `parts` has the same number of rows from each rank in turn.
  void all_gather(const Matrix& parts);

  // Uninitialised, with rows at multiples of 16 bytes. Scratch lasts until its frame ends, kept
  // memory until the step does.
  Matrix scratch(std::int64_t rows, std::int64_t cols, DType dtype);
  Matrix keep(std::int64_t rows, std::int64_t cols, DType dtype);
  void* keep_bytes(std::int64_t bytes) { return arena_.push_kept(bytes); }

  // What layers share, such as RoPE's angles: `make` returns kept memory, and runs only for the
  // first to ask under `key` in this step.
  template <class Make>
  void* once(const Key& key, const Make& make) {
    for (const auto& [known, value] : shared_) {
      if (known == key) return value;
    }
    void* value = make();
    shared_.emplace_back(key, value);
    return value;
  }

 private:
  Context context_;
  AdapterTables adapters_;
  int lora_rank_groups_ = 0;
  EncoderInputs encoder_inputs_;
  Matrix segment_table_;
  const void* last_weight_ = nullptr;
  Batch batch_;
  Arena arena_;
  std::vector<std::pair<Key, void*>> shared_;
};

}  // namespace tokenmill

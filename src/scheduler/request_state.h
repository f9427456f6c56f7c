#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <exception>
#include <limits>
#include <memory>
#include <span>
#include <vector>

#include "plan/output_layout.h"
#include "plan/plan.h"
#include "scheduler/prompt_segments.h"
#include "tokenmill/response.h"

namespace tokenmill {

struct Adapter;
class BeamSearch;
struct Features;
struct RequestState;

// One of the model's outputs, and how a token's bytes of it join a choice.
struct WantedOutput {
  using Append = void (*)(ChoiceOutput&, std::span<const std::byte>);
  ByteRange range{};
  Append append = nullptr;
};

// A sequence's next mask, made between its steps. Its thread owns the rest until `ready` is set.
struct BackgroundMask {
  std::atomic<bool> ready = false;
  std::unique_ptr<Constraint> constraint;
  std::vector<Token> tokens;  // that the constraint must move past first
  int vocab = 0;              // the request's
  std::vector<std::uint32_t> mask;
  std::exception_ptr error;
  std::chrono::nanoseconds time{};
};

// One choice of a request. The host knows what has been committed, and bounds on what the steps in
// flight will add. A step of thousands of sequences costs what its cache misses do, so all that
// planning and committing a plain token touch is at the start, here and in `RequestState`.
struct alignas(64) Sequence {
  enum class Status : std::uint8_t {
    kWaiting,  // for a slot
    kRunning,
    kPreempted,  // gives up its slot once its steps in flight have committed
    kEnded,      // likewise, if it still has one
  };

  RequestState* state = nullptr;
  Status status = Status::kWaiting;
  bool needs_setup = false;
  bool masked = false;      // it has a constraint
  bool processed = false;   // it has a logits processor
  bool slow_masks = false;  // it sits out steps while each is made, and checks no drafts
  bool is_beam = false;
  RowFormat format{};  // of its generated tokens
  int slot = -1;
  int in_flight = 0;      // spans and copies that are planned and not committed
  int computed = 0;       // positions whose state is committed
  int planned_least = 0;  // and will be, once the steps in flight are
  int planned_most = 0;
  int fed = 0;  // the host supplies the tokens below this position; then the device continues
  int max_length = 0;
  int slot_length = 0;  // at which the device stops it: that, or where it outgrows a short context
  // Cached positions whose outputs its next span must fetch; -1 if it reports none.
  int output_backlog = -1;
  bool spoiled = false;    // it met NaN in this slot, so the cache forgets its blocks as it leaves
  bool retried = false;    // after that it was recomputed, and takes no drafts
  bool long_rope = false;  // it had outgrown the model's short context when it took this slot
  std::int16_t adapter = -1;  // its slot on the device
  std::int16_t lora_rank_groups = 0;
  // The cache knows it by no more tokens than these: a leader's, on which its beams agree.
  int key_length = std::numeric_limits<int>::max();
  std::vector<Token> tokens;  // the prompt and the committed output
  std::vector<Token> drafts;  // the device's guesses after the last of those

  bool minimal_pages = false;  // it reuses and publishes nothing, and takes the fewest pages
  bool batched = false;        // it waits for its prefix as part of the running static batch
  std::int64_t last_turn = 0;  // see `FairShare`
  int reported = 0;            // output tokens that responses have carried
  int outputs_taken = 0;       // positions whose outputs it has reported, or holds as news
  ChoiceOutput news;           // all else since the last response
  std::unique_ptr<Constraint> constraint;
  int constrained = 0;                    // output tokens that the constraint has moved past
  const Sequence* forked_from = nullptr;  // the beam whose constraint it is yet to copy
  std::chrono::nanoseconds mask_debt{};   // time that its recent masks took beyond their allowance
  std::shared_ptr<BackgroundMask> next_mask;
  std::shared_ptr<const Features> features;  // of the image that its last chunk ended in

  BlockKey key() const;
  bool awaits_mask() const { return slow_masks && !(next_mask && next_mask->ready); }
  bool feeding() const { return planned_least < fed; }
  // Takes what is new of a record that starts at position `first` and is valid up to `computed`.
  void add_outputs(const std::int32_t* record, int first, const StepLimits& limits);
};

// An accepted request: its sequences, and what they have produced.
struct RequestState {
  // The request's end tokens include the checkpoint's.
  RequestState(Request valid, int max_seq_len, std::vector<WantedOutput> wanted = {});
  RequestState(const RequestState&) = delete;
  ~RequestState();

  int prompt_length() const { return static_cast<int>(request.prompt.size()); }
  bool has_long_lists() const { return std::ssize(lists) > kSlotListWords; }
  bool ends_on(Token token) const;
  // Whether the sequence is yet to score prompt tokens. Only choice 0 does.
  bool scores(const Sequence& sequence) const;
  // Whether the other choices' news must wait, because the prompt's scores come no later.
  bool awaits_scores() const;
  RowFormat scored_format() const;
  // Of the row that a span of tokens from the host samples.
  RowFormat first_format(const Sequence& sequence) const;

  // These take one row's record. `add_token` returns why the sequence ends there, if it does.
  void add_score(const std::int32_t* record);
  FinishReason add_token(Sequence& sequence, const std::int32_t* record, RowFormat format);
  // `record` is that of the choice's parent.
  void add_beam_details(ChoiceOutput& output, const BeamChoice& choice, const std::int32_t* record,
                        RowFormat format) const;
  // Of the row that gives the first token, which is also the prompt's last.
  void add_last_context_logits(const std::int32_t* record, RowFormat format);
  // Why this output ends at its last token, its length aside.
  FinishReason stop_reason(std::span<const Token> output, ChoiceOutput& news) const;
  // Takes an encoder's last row, unless its output is not finite.
  bool finish_encoding(const std::int32_t* record, RowFormat format);
  // Moves all that is new into a response, the final one if no choice is open.
  Response take_response();

  std::uint64_t stop_filter = 0;  // bit t % 64 is set if an output that ends in t may have to stop
  bool streaming = false;
  bool wants_scores = false;  // of the prompt; here because every step asks, and `request` is cold
  bool report_due = false;
  int unreported_steps = 0;
  RequestMetrics metrics;
  PromptSegments segments;

  RequestId id = 0;
  Request request;
  int vocab = 0;              // the model's, or its adapter's; or the width of an encoding
  int cache_epoch = 0;        // only requests of one epoch share blocks
  SamplingSettings settings;  // of choice 0, with its lists at the start of the heap
  std::vector<std::int32_t> lists;
  // Long lists are on the device once, while any choice has a slot.
  ListRef long_lists;
  bool long_lists_uploaded = false;
  std::vector<WantedOutput> outputs;
  std::vector<Sequence> sequences;
  std::unique_ptr<BeamSearch> search;  // if it has beams; its one sequence is then their leader
  int open;                            // sequences that have not ended
  int slots = 0;                       // that its sequences hold
  int overtaken = 0;                   // times, by requests of a higher priority
  int scored = 0;                      // prompt positions whose rows are committed
  std::optional<std::string> error;
  bool not_ready = false;  // as in `Response`
  std::vector<PositionLogprobs> prompt_logprobs;
  std::vector<float> context_logits;  // or an encoder's rows so far
  std::vector<float> encoding;
  std::shared_ptr<Adapter> adapter;  // from `AdapterCache::find`, if the request has one
  bool holds_adapter = false;        // on the device, from its first try at a slot to its end
  bool adapts_tower = false;
  std::string adapter_digest;  // once the adapter is there
  std::string feature_scope;   // requests share the tower's results only within one

 private:
  void add_details(Sequence& sequence, const std::int32_t* record, RowFormat format);
};

inline BlockKey Sequence::key() const {
  return {std::span(tokens).first(std::min<std::size_t>(tokens.size(), key_length)),
          state->segments.keys()};
}

}  // namespace tokenmill

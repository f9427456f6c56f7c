#pragma once

#include <list>
#include <memory>
#include <unordered_map>

#include "cache/state_cache.h"
#include "scheduler/draft_pool.h"
#include "scheduler/list_heap.h"
#include "scheduler/policies/batch_trimming.h"
#include "scheduler/policies/draft_policy.h"
#include "scheduler/policies/fair_share.h"
#include "scheduler/policies/pacing.h"
#include "scheduler/request_state.h"
#include "scheduler/step_builder.h"
#include "scheduler/waiting_queue.h"

namespace tokenmill {

class AdapterCache;

struct SchedulerSetup {
  StepLimits limits{};
  PoolSizes pools{};
  SchedulerConfig policies{};
  KvCacheConfig cache{};
  bool chunked_prefill = true;  // if false, the chunking policy is first come, first served
  int drafts = 0;               // the most that a generating span checks
  int stream_interval = 1;
  DraftRule draft_rule{};
  int draft_reach = 0;  // positions past a span's end at which the drafter wants to write state
  bool draft_pool = false;
  AdapterCache* adapters = nullptr;  // needed if any request has one
  // If positive, a sequence generates in one step at a time, and a step takes one of this many
  // equal shares of those that do, so that each stage of a pipeline has a step to run.
  int microbatches = 0;
  int pace_unit = 0;       // see `Pacing`
  int tile_rows = 0;       // see `BatchTrimming`
  bool fair_rows = false;  // see `FairShare`
  int short_context = 0;   // see `ModelInfo`
};

// Turns requests into plans, and results into responses. It knows no tensor and no device. Plans
// are committed in the order they were made, and any number may be in flight; a sequence keeps its
// slot and its pages until the last plan that can touch them has committed.
class Scheduler {
 public:
  Scheduler(const SlabLayout& layout, const SchedulerSetup& setup);

  // Ids ascend, but for a request that is cancelled at once. One sequence of the request, alone,
  // fits the pool.
  void submit(std::unique_ptr<RequestState> state);
  // These do nothing to what has already ended.
  void cancel(RequestId request, std::optional<int> choice = std::nullopt);
  void fail(RequestId request, const std::string& error);
  void end_all(const std::optional<std::string>& error);

  // An empty plan is not committed. Unless the scheduler is idle, one comes only while another is
  // in flight, or while all that could run waits for adapters or masks, whose makers wake the loop.
  StepPlan plan(TimePoint now);
  // `results` holds the plan's records.
  void commit(const StepPlan& plan, const std::int32_t* results, TimePoint now);

  bool idle() const { return requests_.empty() && in_flight_ == 0; }
  // No request that is submitted from now on reuses what an earlier one computes. While it is idle,
  // this leaves the prefix cache and the host tier empty.
  void reset_prefix_cache();
  // For a slot named in a plan in flight.
  Sequence& sequence_in(int slot) const { return *by_slot_[slot]; }
  // Null if the choice has ended.
  Sequence* open_sequence(RequestId request, int choice) const;
  std::vector<Response> take_responses();
  std::vector<KvCacheEvent> take_events() { return cache_.store().take_events(); }
  Statistics statistics() const;
  // Steps that the policies have made smaller.
  struct PolicyCounts {
    std::int64_t paced_under_load = 0;
    std::int64_t paced_beside_streams = 0;
    std::int64_t trimmed = 0;
  };
  const PolicyCounts& policy_counts() const { return policy_counts_; }
  // Throws unless every page, slot and list is accounted for.
  void audit() const;

 private:
  enum class Admission { kAdmitted, kAwaitsPrefix, kAwaitsLists, kNoRoom };

  // The loops over all sequences ask for memory this many ahead.
  static constexpr std::size_t kPrefetchDistance = 6;
  static void prefetch_start(const void* object) {
    __builtin_prefetch(object);
    __builtin_prefetch(static_cast<const char*>(object) + 64);
  }

  // planning.cpp
  bool fill(StepPlan& plan, TimePoint now);
  int add_generations(StepBuilder& builder, const StepPlan& plan);
  void admit(Capacity& capacity, int rows, TimePoint now);
  bool may_overtake_next() const;
  Admission try_admit(Sequence& sequence, Capacity& capacity, TimePoint now);
  bool adapter_is_ready(RequestState& state);
  void take_slot(Sequence& sequence);
  int generation_room() const;
  void limit_prompt_rows(StepBuilder& builder, const StepPlan& plan);
  int demand_of(const Sequence& sequence) const;
  int draft_room() const;
  void plan_drafting(StepPlan& plan);
  void add_chunks(StepBuilder& builder);
  void preempt_for(const std::vector<Sequence*>& starved);
  void unblock();
  std::string cache_namespace(const RequestState& state, bool long_rope) const;

  // scheduler.cpp
  void commit_span(const Span& span, const std::int32_t* results, TimePoint now);
  void commit_beams(const StepPlan& plan, const BeamGroup& group, const std::int32_t* results,
                    TimePoint now);
  void meet_nan(Sequence& sequence, const Span& span);
  void recompute(Sequence& sequence);
  void fail_for_nan(RequestState& state);
  void count_drafts(Sequence& sequence, int room, int accepted, bool ended);
  void end(Sequence& sequence, FinishReason reason);
  void end_request(RequestState& state, const std::optional<std::string>& error);
  void report(RequestState& state);
  void free_slot(Sequence& sequence);
  void settle();

  SchedulerSetup setup_;
  int page_tokens_;
  StateCache cache_;
  FeatureCache features_;
  ListHeap heap_;  // for long lists
  std::unordered_map<RequestId, std::unique_ptr<RequestState>> requests_;
  WaitingQueue queue_;
  std::list<Sequence*> next_;       // out of the queue, or preempted, and waiting for a slot
  std::vector<Sequence*> holders_;  // of slots, in the order of admission
  std::vector<Sequence*> by_slot_;
  std::vector<int> free_slots_;
  int leaving_ = 0;    // holders that have ended or been preempted
  int followers_ = 0;  // beams that have slots, and whose leaders are the holders
  int in_flight_ = 0;
  int cache_epoch_ = 0;
  bool crowded_ = false;            // see `unblock`
  bool making_way_ = false;         // see `preempt_for`
  std::vector<RequestState*> due_;  // for a response
  std::vector<Response> responses_;
  Statistics totals_;
  DraftPolicy draft_policy_;
  Pacing pacing_;
  BatchTrimming trimming_;
  FairShare fair_share_;
  PolicyCounts policy_counts_;
  bool read_prompts_ = false;  // the last plan did
  DraftPool draft_pool_;
  // What the last admission found.
  struct AdapterWaits {
    bool any = false;
    bool for_room = false;
    std::vector<std::pair<RequestId, std::string>> failures;
  } adapter_waits_;
  bool awaits_lists_ = false;   // the last admission found no room for some request's
  bool found_no_room_ = false;  // or for a sequence's pages
  bool awaits_masks_ = false;   // the last plan left a sequence out for its mask
  int proposed_ = 0;            // the drafts that the last plan with spans asked for
};

}  // namespace tokenmill

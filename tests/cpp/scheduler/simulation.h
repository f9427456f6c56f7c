#pragma once

#include <deque>
#include <map>
#include <random>

#include "scheduler/scheduler.h"

namespace tokenmill {

struct SimulationSetup {
  int pages = 64;  // of every paged kind
  int host_pages = 0;
  int page_tokens = 4;
  int slots = 8;
  int rows = 16;
  int depth = 1;
  int drafts = 0;
  std::vector<int> windows{0};  // a layer for each
  bool recurrent = false;
  int lookahead = 0;
  SchedulerConfig policies{};
  KvCacheConfig cache{};
  bool chunked_prefill = true;
  int output_backlog = 0;  // a position has one routed expert, which is its token
  int pace_unit = 0;
  int tile_rows = 0;
  bool fair_rows = false;
  int window_bytes = 256;  // per token, of a layer with a window
  int longest = 0;         // if set, the pool is the least in which so many positions fit
};

// A scheduler, and in place of a device a "model" whose state at a position is a hash of the tokens
// up to there. It keeps that state at the pages' real addresses and checks all that it reads, so a
// page that is stale, shared wrongly or freed early fails the test.
class Simulation {
 public:
  static constexpr int kVocab = 50;

  struct Outcome {
    std::map<int, std::vector<Token>> tokens;  // by choice
    std::map<int, FinishReason> reasons;
    std::vector<Token> routes;  // of choice 0
    RequestMetrics metrics;
    int finished_at = -1;  // the number of steps before its final response
  };

  explicit Simulation(const SimulationSetup& setup);

  Scheduler& scheduler() { return *scheduler_; }
  RequestId submit(Request request);
  RequestId submit(std::vector<Token> prompt, int max_tokens);
  // What any choice of that prompt must produce.
  static std::vector<Token> expected(const std::vector<Token>& prompt, int max_tokens);

  // These return the plan, which may be empty. `step` also commits the oldest, if it is due.
  StepPlan launch();
  StepPlan step();
  void commit();
  void finish();
  // Submits, finishes, and returns the tokens that came from the cache.
  int cached_tokens(Request request);
  // The same for a request whose state is that of its prompt alone.
  int probe(const std::vector<Token>& prompt, const CacheParams& cache = {}) {
    return cached_tokens({.prompt = prompt, .stop = {.max_tokens = 1}, .cache = cache});
  }

  const Outcome& outcome(RequestId id);
  TimePoint now{};

 private:
  struct SlotState {
    int position = 0;
    Token newest = 0;
    int max_length = 0;
  };

  std::uint64_t& cell(const StepPlan& plan, const Span& span, StateRef state, int position);
  void run_span(const StepPlan& plan, const Span& span, std::vector<std::int32_t>& results);

  SimulationSetup setup_;
  std::vector<StateRef> layers_;
  StateRef recurrent_;
  std::unique_ptr<SlabLayout> layout_;
  std::unique_ptr<Scheduler> scheduler_;
  std::vector<std::uint64_t> device_;
  std::vector<std::uint64_t> host_;
  std::vector<SlotState> slots_;
  std::deque<StepPlan> flights_;
  std::map<RequestId, Outcome> outcomes_;
  RequestId last_id_ = 0;
  int steps_ = 0;
  std::mt19937 random_{1};
};

// first, first + 1, ..., wrapped into the vocabulary.
std::vector<Token> token_range(int first, int count);

}  // namespace tokenmill

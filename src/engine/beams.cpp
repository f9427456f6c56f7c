#include "engine/beams.h"

#include <algorithm>

#include "base/error.h"
#include "cache/beam_pages.h"
#include "scheduler/beam_search.h"

namespace tokenmill {
namespace {

// The most tokens, up to `wanted`, that the pool holds for each beam if no two ever agree.
int longest_beams(const Request& request, const BeamLimits& limits, int wanted) {
  const auto prompt = static_cast<int>(request.prompt.size());
  int longest = 1;
  for (int too_long = wanted + 1; too_long - longest > 1;) {
    const int middle = longest + (too_long - longest) / 2;
    const std::int64_t slabs =
        BeamPages::least_slabs(limits.layout, beam_width(request), prompt, prompt + middle - 1);
    (slabs <= limits.slabs ? longest : too_long) = middle;
  }
  return longest;
}

int output_room(const Request& request, int max_seq_len) {
  return max_seq_len - static_cast<int>(request.prompt.size());
}

void refuse_sampling(const Request& request) {
  const SamplingParams& sampling = request.sampling;
  for (const auto& [name, is_set] :
       {std::pair("temperature", sampling.temperature != 0 && sampling.temperature != 1),
        {"top_k", sampling.top_k != 0},
        {"top_p", sampling.top_p != 1},
        {"top_p_decay", sampling.top_p_decay != 1},
        {"min_p", sampling.min_p != 0}}) {
    require(!is_set, "{} cannot go with beam search, which does not sample", name);
  }
  require(!sampling.thinking_budget, "a thinking budget cannot go with beam search");
  require(!request.output.processed_logprobs,
          "processed log-probabilities cannot go with beam search; a beam's cumulative_logprob is "
          "the sum after penalties");
}

}  // namespace

void validate_beams(const Request& request, const BeamLimits& limits, int max_seq_len) {
  require(request.beam_search || !request.beam_endings, "beam_endings needs beam_search");
  if (!request.beam_search) return;
  require(!request.encoding, "an encoder has no beam search");
  refuse_sampling(request);
  const int width = beam_width(request);
  require(std::ranges::is_sorted(request.beam_search->widths),
          "beam_width_array falls; each width must be at least the one before it");
  require(request.n <= width, "n is {}, and the search has only {} beams", request.n, width);
  require(width <= request.best_of.value_or(width),
          "beam_width_array reaches {}, which is above best_of, {}", width,
          request.best_of.value_or(0));
  require(width <= limits.max_width,
          "the search has {} beams, and max_beam_width is {}; start the engine with a larger one",
          width, limits.max_width);
  require(width > 1 || !request.beam_endings, "beam_endings needs more than one beam");
  const int wanted = request.stop.max_tokens;
  if (wanted >= output_room(request, max_seq_len)) return;
  const int longest = longest_beams(request, limits, wanted);
  require(longest == wanted,
          "the KV cache holds {} beams of at most {} tokens after this prompt, and max_tokens is "
          "{}; lower one of those or give the cache more memory",
          width, longest, wanted);
}

void settle_beams(Request& request, const BeamLimits& limits, int max_seq_len) {
  if (!request.beam_search) return;
  request.sampling.temperature = 0;
  StopParams& stop = request.stop;
  const int wanted = std::min(stop.max_tokens, output_room(request, max_seq_len));
  stop.max_tokens = longest_beams(request, limits, wanted);
  stop.min_tokens = std::min(stop.min_tokens, stop.max_tokens);
  if (beam_width(request) > 1) return;
  request.beam_search.reset();
  request.best_of.reset();
}

}  // namespace tokenmill

#include "engine/thinking_budget.h"

#include <algorithm>
#include <limits>

namespace tokenmill {

void enforce_thinking_budget(Request& request) {
  if (!request.sampling.thinking_budget) return;
  request.logits_processor = [budget = *request.sampling.thinking_budget,
                              prompt_length = std::ssize(request.prompt),
                              own = std::move(request.logits_processor)](const LogitsView& view) {
    if (own) own(view);
    const auto mark = std::find_if(view.tokens.rbegin(), view.tokens.rend(), [&](Token token) {
      return token == budget.open || token == budget.close;
    });
    if (mark == view.tokens.rend() || *mark == budget.close) return;
    const auto spent =
        std::min(mark - view.tokens.rbegin(), std::ssize(view.tokens) - prompt_length);
    if (spent < budget.tokens) return;
    std::ranges::fill(view.logits, -std::numeric_limits<float>::infinity());
    view.logits[budget.close] = 0;
  };
}

}  // namespace tokenmill

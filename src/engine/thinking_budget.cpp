#include "engine/thinking_budget.h"

#include <algorithm>
#include <cmath>
#include <map>

namespace tokenmill {
namespace {

// Of one choice. Positions count the prompt too.
struct ThinkingProgress {
  std::size_t read = 0;
  std::size_t told = 0;   // to `may_end_thinking`
  std::size_t begin = 0;  // of the tokens that the open block has spent
  bool is_open = false;
};

}  // namespace

void enforce_thinking_budget(Request& request) {
  if (!request.sampling.thinking_budget) return;
  const ThinkingBudget budget = *request.sampling.thinking_budget;
  const std::size_t prompt = request.prompt.size();
  ThinkingProgress first;
  if (budget.starts_open) first = {.read = prompt, .begin = prompt, .is_open = true};
  std::map<int, ThinkingProgress> choices;
  request.logits_processor =
      [=, own = std::move(request.logits_processor),
       may_end = std::move(request.may_end_thinking)](const LogitsView& view) mutable {
        if (own) own(view);
        ThinkingProgress& choice = choices.try_emplace(view.choice, first).first->second;
        for (const Token token : view.tokens.subspan(choice.read)) {
          ++choice.read;
          if (token == budget.close) choice.is_open = false;
          if (token == budget.open && !choice.is_open) {
            choice.is_open = true;
            choice.begin = std::max(choice.read, prompt);
          }
        }
        if (!choice.is_open || choice.read - choice.begin < static_cast<std::size_t>(budget.tokens))
          return;
        if (may_end) {
          const auto news = view.tokens.subspan(std::max(choice.told, prompt));
          choice.told = choice.read;
          if (!may_end(view, news)) return;
        }
        std::ranges::fill(view.logits, -INFINITY);
        view.logits[budget.close] = 0;
      };
}

}  // namespace tokenmill

#include "engine/thinking_budget.h"

#include <algorithm>
#include <limits>
#include <map>

namespace tokenmill {
namespace {

class Enforcer {
 public:
  Enforcer(const ThinkingBudget& budget, Request& request)
      : budget_(budget),
        prompt_length_(request.prompt.size()),
        own_(std::move(request.logits_processor)),
        may_end_(std::move(request.may_end_thinking)) {}

  void operator()(const LogitsView& view) {
    if (own_) own_(view);
    const Progress first =
        budget_.starts_open
            ? Progress{.read = prompt_length_, .begin = prompt_length_, .is_open = true}
            : Progress{};
    Progress& choice = choices_.try_emplace(view.choice, first).first->second;
    for (const Token token : view.tokens.subspan(choice.read)) {
      ++choice.read;
      if (token == budget_.close) choice.is_open = false;
      if (token == budget_.open && !choice.is_open) {
        choice.is_open = true;
        choice.begin = std::max(choice.read, prompt_length_);
      }
    }
    if (!choice.is_open || choice.read - choice.begin < static_cast<std::size_t>(budget_.tokens))
      return;
    if (may_end_) {
      const auto news = view.tokens.subspan(std::max(choice.told, prompt_length_));
      choice.told = choice.read;
      if (!may_end_(view, news)) return;
    }
    std::ranges::fill(view.logits, -std::numeric_limits<float>::infinity());
    view.logits[budget_.close] = 0;
  }

 private:
  // Positions count the prompt too.
  struct Progress {
    std::size_t read = 0;
    std::size_t told = 0;   // to `may_end_`
    std::size_t begin = 0;  // of the tokens that the open block has spent
    bool is_open = false;
  };

  ThinkingBudget budget_;
  std::size_t prompt_length_;
  LogitsProcessor own_;
  decltype(Request::may_end_thinking) may_end_;
  std::map<int, Progress> choices_;
};

}  // namespace

void enforce_thinking_budget(Request& request) {
  if (const std::optional<ThinkingBudget>& budget = request.sampling.thinking_budget)
    request.logits_processor = Enforcer(*budget, request);
}

}  // namespace tokenmill

#pragma once

#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "tokenmill/request.h"

namespace tokenmill {

/// Where guesses at the next tokens come from. The model checks each, so they change only speed.
enum class DraftMethod {
  kNone,
  kNGram,       ///< What followed an earlier occurrence of the last few tokens.
  kEagle3,      ///< A head that was trained on the model's hidden states.
  kMtp,         ///< The checkpoint's own multi-token prediction module.
  kDraftModel,  ///< A smaller model with the same vocabulary.
  kUser,        ///< `SpeculationConfig::drafter`.
};

struct NGramConfig {
  int max_size = 2;    ///< The longest match of up to this many tokens wins; at most 32.
  bool oldest = true;  ///< Of equal matches; otherwise the newest.
  bool shared = true;  ///< Also search recently ended requests that had the same cache salt.
};

/// While the model thinks, a draft is also kept if it is nearly the likeliest token. Unlike all
/// other speculation this changes the output, by amounts that depend on the number of drafts.
struct RelaxedAcceptance {
  int top_k = 1;     ///< The draft must be among this many likeliest tokens,
  float delta = 0;   ///< and its probability at most this far below the largest.
  Token open = -1;   ///< Thinking starts after this token, in the prompt or the output,
  Token close = -1;  ///< and ends after this one.
};

/// One choice that is about to take a step. Valid only during the call.
struct DraftView {
  RequestId request = 0;
  int choice = 0;
  std::span<const Token> tokens{};  ///< The prompt and the output so far.
  int max_drafts = 0;
  std::vector<Token> drafts{};  ///< To fill in. Any beyond `max_drafts` are dropped.
};

struct SpeculationConfig {
  DraftMethod method = DraftMethod::kNone;
  int max_drafts = 3;  ///< For one sequence in one step; at most 15.
  /// From the most running sequences to the number of drafts; none beyond the last key. If it is
  /// empty, the number follows the load and the measured acceptance.
  std::map<int, int> schedule{};
  std::string model{};  ///< The folder of an Eagle3 head or of a draft model.
  NGramConfig ngram{};
  std::vector<int> eagle3_layers{};  ///< Whose outputs the head reads. Empty: as its config says.
  std::optional<RelaxedAcceptance> relaxed{};  ///< For MTP.
  /// Runs on the engine's thread before each step, once the step before it has ended. If it
  /// throws, the requests that it was given end with the error.
  std::function<void(std::span<DraftView>)> drafter{};
};

}  // namespace tokenmill

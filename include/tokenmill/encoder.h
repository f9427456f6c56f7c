#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

// An encoder gives an embedding or a classifier's logits for a whole input, and generates nothing.

namespace tokenmill {

/// How the final states of an input's tokens become one vector.
enum class Pooling : std::uint8_t {
  kCls,  ///< The first token's.
  kMax,
  kMean,
  kMeanSqrtLength,  ///< The sum, over the root of the number of tokens.
  kWeightedMean,    ///< A token's weight is its position + 1.
  kLastToken,
  kNone,  ///< Each token gets an output of its own.
};

struct EncoderConfig {
  /// Unset: it encodes if the model is bidirectional, if its class has no LM head, if
  /// sentence-transformers' modules.json says how, or if a member below is set.
  std::optional<bool> enabled{};
  /// Several are concatenated. Empty is the checkpoint's, or else the mean of a bidirectional model
  /// and the last token of a causal one.
  std::vector<Pooling> pooling{};
  /// Makes a reranker of a causal LM. The output is the logit of the first of these tokens, less
  /// that of the second if there are two.
  std::vector<std::int32_t> score_tokens{};
};

struct EncodingParams {
  std::vector<int> token_types{};  ///< One for each token; empty is zeros.
  /// Leading tokens that are an instruction. They are not pooled unless
  /// `EncoderInfo::pools_prompt`.
  int prompt_tokens = 0;
  std::optional<int> dimensions{};  ///< Keeps an embedding's first values, before it is normalised.
  std::optional<bool> normalize{};  ///< To a length of 1. Unset is `EncoderInfo::normalizes`.
};

struct EncoderInfo {
  bool bidirectional = false;  ///< It then has no KV cache, and takes each input in one step.
  bool classifies = false;     ///< The output is logits, and not an embedding.
  int width = 0;               ///< Of the output.
  std::vector<std::string> labels{};  ///< One for each logit, if the config names them.
  std::vector<Pooling> pooling{};
  bool pools_prompt = true;
  bool normalizes = false;
  int token_types = 0;  ///< 0 if the model has no embedding of them.
  /// A causal classifier reads the last token that is not this one, as in transformers.
  std::optional<std::int32_t> pad_token{};

  bool is_per_token() const { return pooling.front() == Pooling::kNone; }
};

}  // namespace tokenmill

#include "engine/encoding.h"

#include <algorithm>

#include "base/error.h"
#include "base/log.h"
#include "fields/fields.h"

namespace tokenmill {
namespace {

// Larger steps are no faster on the CPU, and fall out of its caches.
constexpr int kCpuEncoderRows = 1024;
// A GEMM tile for each SM of an H100, so that no layer of any width ends on a partial round.
constexpr int kGpuEncoderRows = 132 * 128;

void refuse_for_encoder(bool is_set, std::string_view name) {
  require(!is_set, "{} is for generation, and this model only encodes; leave it out", name);
}

template <class Params>
void require_defaults(const Params& params) {
  const Params usual;
  for_each_field<Params>([&](const auto& row) {
    const auto& value = params.*row.member;
    if constexpr (requires { value.has_value(); }) {
      refuse_for_encoder(value.has_value(), row.name);
    } else {
      refuse_for_encoder(value != usual.*row.member && row.name != "routed_experts", row.name);
    }
  });
}

void check_input_length(std::int64_t length, const RequestLimits& limits) {
  require(length > 0, "the input is empty; give at least one token");
  require(length <= limits.max_seq_len || limits.max_seq_len == limits.wanted_seq_len,
          "the input has {} tokens, and the KV cache holds at most {}; shorten the input or give "
          "the cache more memory",
          length, limits.max_seq_len);
  require(length <= limits.max_seq_len,
          "the input has {} tokens, and max_seq_len is {}; shorten it", length, limits.max_seq_len);
  require(length <= limits.unchunked_tokens.value_or(limits.max_seq_len),
          "the input has {} tokens and max_num_tokens is {}; raise that or enable chunked prefill",
          length, limits.unchunked_tokens.value_or(0));
  require(length <= limits.max_input_len.value_or(limits.max_seq_len),
          "the input has {} tokens; shorten it to max_input_len, {}, or raise that", length,
          limits.max_input_len.value_or(0));
}

}  // namespace

int adapt_to_encoder(EngineConfig& config, const EncoderInfo& encoder, int longest, bool on_gpu) {
  config.scheduler.pacing = false;
  if (!encoder.bidirectional) return longest;
  config.chunked_prefill = config.kv_cache.block_reuse = false;
  const int rows =
      config.max_num_tokens.value_or(std::max(on_gpu ? kGpuEncoderRows : kCpuEncoderRows, longest));
  config.max_num_tokens = rows;
  if (rows >= longest) return longest;
  log_line(Severity::kWarning,
           "a bidirectional model takes each input in one step, so inputs are limited to "
           "max_num_tokens, {}, and not to max_seq_len, {}",
           rows, longest);
  return rows;
}

std::int64_t tokens_in_flight(const StepLimits& limits, int depth, int page_tokens) {
  return (depth + 1) * (limits.rows + std::int64_t{limits.slots} * page_tokens);
}

void validate_encoding(const Request& request, const RequestLimits& limits) {
  require(limits.encoder.has_value(),
          "this model was loaded to generate, so it cannot encode; load it as an encoder");
  require(request.encoding.has_value(),
          "this model was loaded as an encoder, so it cannot generate; ask for an encoding");
  if (!limits.encoder || !request.encoding) return;
  const EncoderInfo& encoder = *limits.encoder;
  const EncodingParams& params = *request.encoding;
  const std::int64_t length = std::ssize(request.prompt);
  check_input_length(length, limits);
  require_defaults(request.sampling);
  require_defaults(request.stop);
  require_defaults(request.output);
  refuse_for_encoder(request.n != 1, "n");
  refuse_for_encoder(request.best_of.value_or(1) != 1, "best_of");
  refuse_for_encoder(request.logits_processor || request.use_batched_logits_processor,
                     "a logits processor");
  refuse_for_encoder(request.make_constraint != nullptr, "a constraint");

  require(params.token_types.empty() || std::ssize(params.token_types) == length,
          "the input has {} tokens and {} token types; give one for each", length,
          params.token_types.size());
  for (const int type : params.token_types) {
    require(encoder.token_types == 0 || type < encoder.token_types,
            "the input has token type {}; the model has types from 0 to {}", type,
            encoder.token_types - 1);
  }
  require(params.prompt_tokens < length || encoder.pools_prompt,
          "prompt_tokens is {}, which leaves none of the input's {} tokens to pool",
          params.prompt_tokens, length);
  require(!encoder.classifies || !(params.dimensions || params.normalize.value_or(false)),
          "dimensions and normalize are for embeddings, and this model gives logits");
  require(params.dimensions.value_or(1) <= encoder.width,
          "dimensions is {}, and the model's embeddings have {}", params.dimensions.value_or(0),
          encoder.width);
}

void settle_encoding(Request& request, const EncoderInfo& encoder) {
  EncodingParams& params = request.encoding.value();
  // What follows a token cannot change its state in a causal model.
  while (request.prompt.size() > 1 && request.prompt.back() == encoder.pad_token) {
    request.prompt.pop_back();
  }
  params.token_types.resize(request.prompt.size());
  if (encoder.pools_prompt) params.prompt_tokens = 0;
  params.dimensions = params.dimensions.value_or(encoder.width);
  params.normalize = params.normalize.value_or(encoder.normalizes);
  request.stop.max_tokens = 1;
  request.output.generation_logits = true;
  request.output.context_logits = encoder.is_per_token();
}

}  // namespace tokenmill

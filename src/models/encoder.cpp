#include "models/encoder.h"

#include "models/families/decoder_config.h"
#include "models/sentence_modules.h"

namespace tokenmill {
namespace {

// The last layer gets an output for each label.
void add_classifier(EncoderSpec& encoder, std::vector<DenseSpec> layers, const ModelConfig& model) {
  const Json names = model["id2label"];
  const auto named = static_cast<int>(names.keys().size());
  if (layers.back().outputs == 0) {
    layers.back().outputs = model["num_labels"].integer_or(named > 0 ? named : 2, 1, kMaxWidth);
  }
  for (int label = 0; named == layers.back().outputs && label < named; ++label) {
    const Json name = names[std::to_string(label)];
    encoder.info.labels.push_back(name.is_string() ? name.string() : name.dump());
  }
  encoder.info.classifies = true;
  encoder.layers = std::move(layers);
}

void add_class_head(EncoderSpec& encoder, const ModelSpec& spec, ClassHead head,
                    const ModelConfig& model) {
  const bool per_token = head == ClassHead::kTokenClassifier || head == ClassHead::kProcessReward;
  const ClassifierSpec& family = spec.classifier;
  encoder.info.pooling = {per_token ? Pooling::kNone : family.pooling};
  if (head == ClassHead::kReward || head == ClassHead::kProcessReward) {
    const DenseSpec first{.name = "score.0",
                          .outputs = spec.hidden,
                          .activation = {DenseActivation::kOfMlp, {Activation::kRelu}}};
    add_classifier(encoder, {first, {.name = "score.2", .outputs = per_token ? 2 : 1}}, model);
  } else {
    add_classifier(encoder, per_token ? family.of_token : family.of_sequence, model);
  }
  const Token pad = model["pad_token_id"].integer_or(-1, -1, kMaxPositions);
  if (pad >= 0 && !encoder.info.bidirectional) encoder.info.pad_token = pad;
}

// Of the LM head, only the rows of these tokens are loaded.
void add_token_score(EncoderSpec& encoder, const ModelSpec& spec,
                     const std::vector<Token>& tokens) {
  const VocabularySpec& ends = spec.vocabulary;
  require(!encoder.info.bidirectional && tokens.size() <= 2,
          "score_tokens takes one or two tokens, and needs a causal language model");
  for (const Token token : tokens) {
    require(token >= 0 && token < ends.size,
            "score_tokens holds token id {}; the model's vocabulary has ids from 0 to {}", token,
            ends.size - 1);
  }
  const float cap = ends.logit_softcap > 0 ? ends.logit_softcap : 1;
  std::vector<float> signs{cap, -cap};
  signs.resize(tokens.size());
  encoder.layers = {
      {.name = ends.head,
       .outputs = ends.size,
       .bias = ends.head_bias,
       .scale = ends.logit_scale / cap,
       .activation = {ends.logit_softcap > 0 ? DenseActivation::kTanh : DenseActivation::kIdentity},
       .tied = ends.tied,
       .kept = tokens},
      {.outputs = 1, .constants = signs}};
  encoder.info.pooling = {Pooling::kLastToken};
  encoder.info.classifies = true;
}

void refuse_unused_settings(const EngineConfig& config, bool bidirectional) {
  require(config.speculation.method == DraftMethod::kNone,
          "an encoder generates nothing, so it cannot use speculative decoding; leave that out");
  const auto refuse_if = [&](bool is_set, const char* setting) {
    require(!bidirectional || !is_set,
            "a bidirectional model has no KV cache and takes each input whole, so leave out {}",
            setting);
  };
  refuse_if(config.kv_cache.dtype != KvCacheType::kAuto, "the cache's dtype");
  refuse_if(config.kv_cache.host_cache_bytes > 0, "the host cache");
  refuse_if(!config.kv_cache.max_attention_window.empty(), "max_attention_window");
  refuse_if(config.scheduler.chunking != ChunkingPolicy::kFirstComeFirstServed,
            "the chunking policy");
}

// Decoders are often retrained to attend in both directions, and run causally they give noise.
void require_causal_attention(const ModelConfig& model, bool is_made_to_embed) {
  if (const Json both_ways = model["use_bidirectional_attention"];
      both_ways.is_flag() && both_ways.flag_or(false)) {
    both_ways.refuse("a decoder that attends in both directions is not supported");
  }
  if (const Json code = model["auto_map"]["AutoModel"];
      is_made_to_embed && code.present() && !model["is_causal"].present()) {
    code.refuse(
        "a checkpoint's own code never runs, and that of an embedding model often attends in both "
        "directions, which is not supported. If this one is causal, override is_causal with true");
  }
}

}  // namespace

ClassHead head_by_ending(const std::string& name) {
  if (name.ends_with("ForSequenceClassification")) return ClassHead::kSequenceClassifier;
  if (name.ends_with("ForTokenClassification")) return ClassHead::kTokenClassifier;
  if (name.ends_with("ForRewardModel")) return ClassHead::kReward;
  if (name.ends_with("ForProcessRewardModel")) return ClassHead::kProcessReward;
  return ClassHead::kUnknown;
}

bool is_bidirectional(const ModelSpec& spec) {
  return std::holds_alternative<EncoderAttentionSpec>(spec.layers.front().front().op);
}

void choose_encoder(ModelSpec& spec, ClassHead head, const ModelConfig& model,
                    const EngineConfig& config) {
  const EncoderConfig& wanted = config.encoder;
  const bool bidirectional = is_bidirectional(spec);
  const bool is_described = !wanted.pooling.empty() || !wanted.score_tokens.empty();
  const bool generates = head == ClassHead::kLanguageModel && !bidirectional;
  if (!wanted.enabled.value_or(true)) {
    require(!is_described, "pooling and score_tokens are for an encoder, and that is turned off");
    require(
        generates,
        "the model in {} gives embeddings or scores, and cannot generate; load it as an encoder",
        model.folder());
    return;
  }
  const SentenceModules modules = read_sentence_modules(model.folder());
  const std::vector<Token>& tokens = is_described ? wanted.score_tokens : modules.score_tokens;
  if (generates && !wanted.enabled && !is_described && modules.pooling.empty() && tokens.empty()) {
    return;
  }
  refuse_unused_settings(config, bidirectional);
  if (!bidirectional) {
    require_causal_attention(model, !modules.pooling.empty() || head == ClassHead::kNone);
  }

  EncoderSpec& encoder = spec.encoder.emplace();
  EncoderInfo& info = encoder.info;
  info = {.bidirectional = bidirectional,
          .pooling = {bidirectional ? Pooling::kMean : Pooling::kLastToken},
          .token_types = spec.vocabulary.token_type_count};
  if (!tokens.empty()) {
    require(wanted.pooling.empty(), "score_tokens reads the last token, so leave out pooling");
    add_token_score(encoder, spec, tokens);
  } else if (!modules.pooling.empty()) {
    encoder.layers = modules.layers;
    info.pooling = modules.pooling;
    info.pools_prompt = modules.pools_prompt;
    info.normalizes = modules.normalizes;
  } else if (head == ClassHead::kUnknown && wanted.pooling.empty()) {
    model["architectures"].refuse(
        "the head of this class is not supported; name a pooling to get embeddings without it");
  } else if (head != ClassHead::kLanguageModel && head != ClassHead::kNone &&
             head != ClassHead::kUnknown) {
    add_class_head(encoder, spec, head, model);
  }
  if (!wanted.pooling.empty()) {
    require(encoder.layers.empty() || wanted.pooling.size() == info.pooling.size(),
            "pooling names {} modes, and the layers after it were trained on {}",
            wanted.pooling.size(), info.pooling.size());
    info.pooling = wanted.pooling;
  }
  require(info.pooling.size() <= static_cast<std::size_t>(Pooling::kNone) &&
              (info.pooling.size() == 1 || std::ranges::count(info.pooling, Pooling::kNone) == 0),
          "pooling is either none alone, or up to six modes");
  if (info.pooling != std::vector{Pooling::kLastToken}) info.pad_token.reset();
  const int state_width = spec.vocabulary.width > 0 ? spec.vocabulary.width : spec.hidden;
  info.width = encoder.layers.empty() ? state_width * static_cast<int>(info.pooling.size())
                                      : encoder.layers.back().outputs;
  spec.vocabulary.head.clear();
  spec.root += "|language_model|";  // a class without a head stores no prefix
}

}  // namespace tokenmill

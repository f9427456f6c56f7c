// BERT and its descendants, which attend in both directions.

#include "models/families/decoder_config.h"

namespace tokenmill::families {
namespace {

constexpr DenseActivation kTanhOfPooler{DenseActivation::kTanh};

DecoderDefaults bert_defaults(int vocab) {
  return {.vocab = vocab,
          .max_positions = 512,
          .epsilon = 1e-12,
          .head_dim_key = "",
          .epsilon_key = "layer_norm_eps",
          .activation = "gelu",
          .rotary = false,
          .kv_heads_key = ""};
}

EncoderAttentionSpec read_encoder_attention(const ModelConfig& config, const DecoderConfig& c,
                                            const char* heads_key) {
  refuse_if_set(config["is_decoder"]);
  refuse_if_set(config["add_cross_attention"]);
  const AttentionShape& shape = c.attention.shape;
  if (c.hidden % (8 * shape.heads) != 0 || shape.head_dim > kMaxBidirectionalHeadDim) {
    config[spelling_of(config, heads_key)].refuse(
        text("it must divide the hidden size into heads of a multiple of 8, up to {}",
             kMaxBidirectionalHeadDim));
  }
  return {.heads = shape.heads, .kv_heads = shape.heads, .head_dim = shape.head_dim};
}

// Each norm follows a sum, and the embeddings have one too.
struct BertConfig : DecoderConfig {
  BertConfig(const ModelConfig& config, const DecoderDefaults& defaults)
      : DecoderConfig(config, defaults),
        mixer(read_encoder_attention(config, *this, defaults.heads_key)) {
    allow_only(config, {{"position_embedding_type", R"("absolute")"}});
    use_layer_norm();
    norms_follow_sums = mixer.qkv_bias = mixer.output_bias = mlp.bias = true;
    norm_names = {"attention.output.LayerNorm", "output.LayerNorm"};
    mixer.names = {"self.query", "self.key", "self.value", "output.dense"};
    mlp.name = "";
    mlp.names = {.gate = "", .up = "intermediate.dense", .down = "output.dense"};
  }

  ModelSpec model_under(const std::string& root) const {
    ModelSpec spec = model([&](int) { return layer(mixer, mlp); });
    spec.root = root + "|";
    spec.layers_name = "encoder.layer";
    spec.vocabulary.embedding = "embeddings.word_embeddings";
    spec.vocabulary.positions = "embeddings.position_embeddings";
    spec.vocabulary.embedding_norm = norm.named("embeddings.LayerNorm");
    spec.vocabulary.has_norm = false;
    spec.classifier = {.pooling = Pooling::kCls,
                       .of_sequence = {{.name = "classifier.dense",
                                        .outputs = hidden,
                                        .activation = kTanhOfPooler},
                                       {.name = "classifier.out_proj"}},
                       .of_token = {{.name = "classifier"}}};
    return spec;
  }

  EncoderAttentionSpec mixer;
};

void add_token_types(ModelSpec& spec, const ModelConfig& config) {
  spec.vocabulary.token_types = "embeddings.token_type_embeddings";
  spec.vocabulary.token_type_count = config["type_vocab_size"].integer_or(2, 1, kMaxWidth);
}

void count_positions_after(ModelSpec& spec, const ModelConfig& config, int pad) {
  spec.vocabulary.position_offset = pad + 1;
  spec.vocabulary.counts_positions = true;
  spec.max_positions -= pad + 1;
  if (spec.max_positions < 2) {
    config["max_position_embeddings"].refuse(
        text("positions start at {}, after the padding token's, so it must be larger", pad + 1));
  }
}

}  // namespace

ModelSpec bert(const ModelConfig& config) {
  ModelSpec spec = BertConfig(config, bert_defaults(30522)).model_under("bert");
  add_token_types(spec, config);
  spec.classifier.of_sequence[0].name = "bert.pooler.dense|pooler.dense";
  spec.classifier.of_sequence[1].name = "classifier";
  return spec;
}

ModelSpec roberta(const ModelConfig& config) {
  ModelSpec spec = BertConfig(config, bert_defaults(50265)).model_under("roberta");
  add_token_types(spec, config);
  count_positions_after(spec, config, config["pad_token_id"].integer_or(1, 0, kMaxVocabulary));
  return spec;
}

ModelSpec mpnet(const ModelConfig& config) {
  allow_only(config, {{"relative_attention_num_buckets", "32"}});
  BertConfig c(config, bert_defaults(30527));
  c.norm_names.before_mixer = "attention.LayerNorm";
  c.mixer.name = "attention.attn";
  c.mixer.names = {"q", "k", "v", "o"};
  c.mixer.relative_bias = "mpnet.encoder.relative_attention_bias|encoder.relative_attention_bias";
  ModelSpec spec = c.model_under("mpnet");
  count_positions_after(spec, config, 1);  // transformers does not ask the config
  return spec;
}

ModelSpec distilbert(const ModelConfig& config) {
  DecoderDefaults defaults = bert_defaults(30522);
  defaults.epsilon_key = "";
  defaults.mlp_key = "hidden_dim";
  defaults.activation_key = "activation";
  defaults.hidden_key = "hidden_size|dim";
  defaults.layers_key = "num_hidden_layers|n_layers";
  defaults.heads_key = "num_attention_heads|n_heads";
  BertConfig c(config, defaults);
  config["sinusoidal_pos_embds"];  // the table is stored either way
  c.norm_names = {"sa_layer_norm", "output_layer_norm"};
  c.mixer.names = {"q_lin", "k_lin", "v_lin", "out_lin"};
  c.mlp.name = "ffn";
  c.mlp.names = {.gate = "", .up = "lin1", .down = "lin2"};
  ModelSpec spec = c.model_under("distilbert");
  spec.layers_name = "transformer.layer";
  spec.classifier.of_sequence = {{.name = "pre_classifier",
                                  .outputs = c.hidden,
                                  .activation = {DenseActivation::kOfMlp, {Activation::kRelu}}},
                                 {.name = "classifier"}};
  return spec;
}

ModelSpec modernbert(const ModelConfig& config) {
  DecoderDefaults defaults = bert_defaults(50368);
  defaults.max_positions = 8192;
  defaults.epsilon = 1e-5;
  defaults.epsilon_key = "norm_eps";
  defaults.activation_key = "hidden_activation";
  DecoderConfig c(config, defaults);
  c.norm.layer_norm = true;
  c.norm.bias = config["norm_bias"].flag_or(false);
  c.norm_names = {"attn_norm", "mlp_norm"};
  c.mlp.names = {.gate = "Wi", .up = "Wi", .down = "Wo"};
  c.mlp.bias = config["mlp_bias"].flag_or(false);

  EncoderAttentionSpec global = read_encoder_attention(config, c, defaults.heads_key);
  global.name = "attn";
  global.names = {"Wqkv", "Wqkv", "Wqkv", "Wo"};
  global.qkv_bias = global.output_bias = config["attention_bias"].flag_or(false);
  EncoderAttentionSpec local = global;
  local.window = config["local_attention"].integer_or(128, 1, kMaxPositions) / 2 + 1;
  global.rope = read_layer_rope(config, {"full_attention", "global_rope_theta"}, global.head_dim,
                                c.max_positions, {.theta = 160000});
  local.rope = read_layer_rope(config, {"sliding_attention", "local_rope_theta"}, local.head_dim,
                               c.max_positions, {});
  const int period = read_layer_rule(config, "global_attn_every_n_layers", 3, 1, "layer_types");
  const std::vector<Json> types = read_layer_list(config["layer_types"], c.layers);
  ModelSpec spec = c.model([&](int index) {
    const bool slides =
        types.empty() ? index % period != 0 : types[index].string() == "sliding_attention";
    if (!types.empty() && !slides && types[index].string() != "full_attention") {
      types[index].refuse("this family has only full_attention and sliding_attention layers");
    }
    LayerSpec layer = c.layer(slides ? local : global, c.mlp);
    if (index == 0) layer.front().before.reset();
    return layer;
  });
  spec.root = "model|";
  spec.vocabulary.embedding = "embeddings.tok_embeddings";
  spec.vocabulary.embedding_norm = c.norm.named("embeddings.norm");
  spec.vocabulary.norm.name = "final_norm";

  const Json pooling = config["classifier_pooling"];
  const bool averages = pooling.string_or("cls") == "mean";
  if (!averages && pooling.string_or("cls") != "cls") pooling.refuse("it must be cls or mean");
  const std::vector<DenseSpec> head{
      {.name = "head.dense",
       .outputs = c.hidden,
       .bias = config["classifier_bias"].flag_or(false),
       .activation = {DenseActivation::kOfMlp,
                      read_activation(config["classifier_activation"], "gelu")}},
      {.name = "classifier", .norm = c.norm.named("head.norm")}};
  spec.classifier = {averages ? Pooling::kMean : Pooling::kCls, head, head};
  return spec;
}

}  // namespace tokenmill::families

#include "models/harness.h"

#include <cmath>
#include <random>

#include "base/format.h"
#include "kernels/common/operand.h"

namespace tokenmill {
namespace {

constexpr int kHarnessPageShift = 4;
constexpr std::int64_t kHarnessArenaBytes = 32 << 20;
constexpr int kHidden = 144;
constexpr int kIntermediate = 384;
constexpr int kHeads = 4;

std::string checkpoint_settings(Storage storage, int kv_heads, int head_dim) {
  return text(R"({{"hidden_size": {}, "intermediate_size": {}, "num_attention_heads": {},
                   "num_key_value_heads": {}, "head_dim": {}, "attention_bias": true,
                   "mlp_bias": true, {}}})",
              kHidden, kIntermediate, kHeads, kv_heads, head_dim, quantization_config(storage));
}

TestTensor random_tensor(const std::vector<std::int64_t>& shape, std::uint64_t seed, float mean,
                         float deviation) {
  TestTensor tensor{shape, DType::kF32,
                    random_values(shape[0] * (shape.size() > 1 ? shape[1] : 1), seed, deviation)};
  for (float& value : tensor.values) value += mean;
  return tensor;
}

// Stores `wide`'s layer in `tensors` as FP8, and leaves in `wide` what that stands for.
void store_as_fp8(const std::string& module, Storage storage, TestTensors& wide,
                  TestTensors& tensors) {
  TestTensor& weight = wide.at(module + ".weight");
  const std::int64_t rows = weight.shape[0];
  const std::int64_t cols = weight.shape[1];
  const bool blocks = storage == Storage::kFp8Block;
  const std::int64_t height = storage == Storage::kFp8Tensor ? rows : (blocks ? kScaleBlock : 1);
  const std::int64_t width = blocks ? kScaleBlock : cols;
  TestTensor scales{{ceil_div(rows, height), ceil_div(cols, width)}};
  std::mt19937 random(tensors.size());
  for (std::int64_t i = 0; i < scales.shape[0] * scales.shape[1]; ++i) {
    scales.values.push_back(1e-3F * static_cast<float>(1 + random() % 30));
  }
  const auto scale_of = [&](std::int64_t i) {
    return scales.values[i / cols / height * scales.shape[1] + i % cols / width];
  };
  TestTensor codes{weight.shape, DType::kFp8, weight.values};
  for (std::int64_t i = 0; i < rows * cols; ++i) codes.values[i] /= scale_of(i);
  std::vector<std::byte> bytes(rows * cols);
  narrow(codes.values.data(), bytes.data(), DType::kFp8, rows * cols);
  widen(bytes.data(), DType::kFp8, codes.values.data(), rows * cols);
  for (std::int64_t i = 0; i < rows * cols; ++i) weight.values[i] = codes.values[i] * scale_of(i);

  if (storage == Storage::kFp8Tensor) {
    scales.shape = {};
    tensors[module + ".input_scale"] = {{}, DType::kF32, {0.0625F}};
  }
  tensors[module + ".weight"] = codes;
  tensors[module + (blocks ? ".weight_scale_inv" : ".weight_scale")] = scales;
}

}  // namespace

ModelHarness::ModelHarness(const EngineConfig& config, Device& device, Communicator* ranks)
    : DeviceMemory(device),
      ranks_(ranks != nullptr ? *ranks : alone_),
      state_(1 << kHarnessPageShift),
      model_(load_model(config, {device, *stream_, ranks_, state_})) {}

std::vector<float> ModelHarness::logits(const std::vector<Token>& tokens, int chunk) {
  const int count = static_cast<int>(tokens.size());
  const int blocks = ceil_div(count, state_.page_tokens());
  Batch batch{.span_count = 1, .page_shift = kHarnessPageShift};
  std::vector<std::uint32_t> tables;
  for (const StateKind& kind : state_.kinds()) {
    for (int block = 0; block < blocks; ++block) {
      tables.push_back(batch.pool_bytes / kStateAlignment);
      batch.pool_bytes += kind.page_bytes;
    }
  }
  batch.pool = static_cast<std::byte*>(poisoned(batch.pool_bytes));
  batch.page_tables = upload(tables);

  std::vector<float> all;
  for (int start = 0; start < count; start += chunk) {
    BatchSpan span{.tokens = std::min(chunk, count - start), .start = start};
    span.certain = span.tokens;
    for (int kind = 0; kind < kMaxStateKinds; ++kind) span.table[kind] = kind * blocks;
    batch.spans = upload(std::vector{span});
    batch.max_span_tokens = span.tokens;
    batch.rows = span.tokens + 1;
    const std::vector<float> part = run_step(tokens, start, batch);
    all.insert(all.end(), part.begin(), part.end());
  }
  buffers_.clear();
  return all;
}

std::vector<float> ModelHarness::run_step(const std::vector<Token>& tokens, int start,
                                          Batch batch) {
  const int live = batch.max_span_tokens;
  const auto ascending = [&](int first, int step) {
    std::vector<std::int32_t> values(batch.rows, -1);
    for (int row = 0; row < live; ++row) values[row] = first + row * step;
    return upload(values);
  };
  std::vector<Token> ids(tokens.begin() + start, tokens.begin() + start + live);
  ids.push_back(0);
  batch.token_ids = upload(ids);
  batch.set_positions(ascending(start, 1));
  batch.row_spans = ascending(0, 0);
  const std::int32_t* rows = ascending(0, 1);

  const auto forward = [&](Step& step) {
    const Residual x = model_->run_whole(step);
    const Matrix logits = step.keep(batch.rows, info().vocab_size, DType::kF32);
    model_->head(step, x, rows, logits);
    return logits;
  };
  // The real step gets no more memory than its dry run took.
  const Buffer unused = map_host_memory(kHarnessArenaBytes, "a dry run");
  Step dry_run({*stream_, ranks_, nullptr, true}, batch, {unused.data(), unused.bytes()});
  forward(dry_run);
  const std::int64_t bytes = dry_run.arena().peak_bytes();
  Step step({*stream_, ranks_, profiler_}, batch,
            {static_cast<std::byte*>(poisoned(bytes)), bytes});
  return download(forward(step).row_range(0, live));
}

std::map<std::string, std::int64_t> ModelHarness::launches(const std::vector<Token>& tokens) {
  Profiler profiler(device(), *stream_);
  profiler.mark(nullptr);
  profiler_ = &profiler;
  logits(tokens);
  profiler_ = nullptr;
  std::vector<KernelTime> times;
  profiler.collect(times);
  std::map<std::string, std::int64_t> counts;
  for (const KernelTime& time : times) counts[time.name] = time.calls;
  return counts;
}

std::vector<Token> random_tokens(int count, std::uint64_t seed) {
  std::mt19937 random(seed);
  std::vector<Token> tokens(count);
  for (Token& token : tokens) token = static_cast<Token>(random() % TinyModel::kVocabSize);
  return tokens;
}

std::string quantization_config(Storage storage) {
  const char* settings = "null";
  if (storage == Storage::kFp8Tensor) {
    settings = R"({"quant_method": "modelopt", "quant_algo": "FP8", "ignore": ["lm_head"]})";
  } else if (storage == Storage::kFp8Block) {
    settings = R"({"quant_method": "fp8", "weight_block_size": [128, 128]})";
  } else if (storage == Storage::kFp8Channel) {
    settings = R"({"quant_method": "compressed-tensors", "format": "float-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"],
        "weights": {"type": "float", "num_bits": 8, "strategy": "channel"},
        "input_activations": {"type": "float", "strategy": "token", "dynamic": true}}}})";
  }
  return text(R"("quantization_config": {})", settings);
}

RandomCheckpoint::RandomCheckpoint(Storage storage, int kv_heads, int head_dim)
    : stored(checkpoint_settings(storage, kv_heads, head_dim)),
      dequantised(checkpoint_settings(Storage::kWide, kv_heads, head_dim)) {
  TestTensors wide;
  const auto add = [&](const std::string& name, const std::vector<std::int64_t>& shape, float mean,
                       float deviation) {
    tensors[name] = wide[name] = random_tensor(shape, wide.size(), mean, deviation);
  };
  const auto add_linear = [&](const std::string& module, int outputs, int inputs) {
    add(module + ".weight", {outputs, inputs}, 0, 1 / std::sqrt(static_cast<float>(inputs)));
    add(module + ".bias", {outputs}, 0, 0.3F);
    if (storage != Storage::kWide) store_as_fp8(module, storage, wide, tensors);
  };
  add("model.embed_tokens.weight", {TinyModel::kVocabSize, kHidden}, 0, 1);
  add("lm_head.weight", {TinyModel::kVocabSize, kHidden}, 0, 0.1F);
  add("model.norm.weight", {kHidden}, 1, 0.2F);
  for (const std::string layer : {"model.layers.0.", "model.layers.1."}) {
    add(layer + "input_layernorm.weight", {kHidden}, 1, 0.2F);
    add(layer + "post_attention_layernorm.weight", {kHidden}, 1, 0.2F);
    add_linear(layer + "self_attn.q_proj", kHeads * head_dim, kHidden);
    add_linear(layer + "self_attn.k_proj", kv_heads * head_dim, kHidden);
    add_linear(layer + "self_attn.v_proj", kv_heads * head_dim, kHidden);
    add_linear(layer + "self_attn.o_proj", kHidden, kHeads * head_dim);
    add_linear(layer + "mlp.gate_proj", kIntermediate, kHidden);
    add_linear(layer + "mlp.up_proj", kIntermediate, kHidden);
    add_linear(layer + "mlp.down_proj", kHidden, kIntermediate);
  }
  save();
  dequantised.write("model.safetensors", safetensors_bytes(wide));
}

MoeCheckpoint::MoeCheckpoint()
    : TinyModel(R"({"model_type": "deepseek_v2", "num_hidden_layers": 1,
            "tie_word_embeddings": true, "num_key_value_heads": 6, "q_lora_rank": null,
            "kv_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 24,
            "moe_intermediate_size": 16, "n_routed_experts": 5, "num_experts_per_tok": 2})") {
  TestTensors tensors;
  const auto add = [&](const std::string& module, const std::vector<std::int64_t>& shape) {
    const bool is_norm = shape.size() == 1;
    const std::int64_t count = is_norm ? shape[0] : shape[0] * shape[1];
    const std::uint64_t seed = tensors.size();
    tensors["model." + module + ".weight"] = {shape, DType::kF32,
                                              random_values(count, seed, is_norm ? 1 : 0.15F)};
  };
  const auto add_mlp = [&](const std::string& module, int width) {
    add(module + ".gate_proj", {width, 96});
    add(module + ".up_proj", {width, 96});
    add(module + ".down_proj", {96, width});
  };
  add("embed_tokens", {kVocabSize, 96});
  add("norm", {96});
  add("layers.0.input_layernorm", {96});
  add("layers.0.self_attn.q_proj", {6 * (16 + 8), 96});
  add("layers.0.self_attn.kv_a_proj_with_mqa", {32 + 8, 96});
  add("layers.0.self_attn.kv_a_layernorm", {32});
  add("layers.0.self_attn.kv_b_proj", {6 * (16 + 24), 32});
  add("layers.0.self_attn.o_proj", {96, 6 * 24});
  add("layers.0.post_attention_layernorm", {96});
  add("layers.0.mlp.gate", {5, 96});
  add_mlp("layers.0.mlp.shared_experts", 2 * 16);
  for (int expert = 0; expert < 5; ++expert) add_mlp(text("layers.0.mlp.experts.{}", expert), 16);
  write("model.safetensors", safetensors_bytes(tensors));
}

}  // namespace tokenmill

#include "models/harness.h"

#include <cmath>
#include <random>

#include "base/format.h"
#include "kernels/common/operand.h"
#include "support/device_test.h"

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
    : device_(device),
      stream_(device.make_stream()),
      ranks_(ranks != nullptr ? *ranks : alone_),
      state_(1 << kHarnessPageShift),
      model_(load_model(config, {device, *stream_, ranks_, state_})) {}

std::byte* ModelHarness::poisoned(std::int64_t bytes) {
  std::byte* memory = buffers_.emplace_back(device_.allocate(bytes, "a test")).data();
  stream_->fill(memory, 0xff, bytes);
  return memory;
}

template <class T>
const T* ModelHarness::upload(const std::vector<T>& values) {
  const auto bytes = static_cast<std::int64_t>(values.size() * sizeof(T));
  std::byte* memory = poisoned(bytes);
  stream_->copy(memory, values.data(), bytes);
  stream_->synchronize();
  return reinterpret_cast<const T*>(memory);
}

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
  batch.pool = poisoned(batch.pool_bytes);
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
  Step step({*stream_, ranks_, profiler_}, batch, {poisoned(bytes), bytes});
  const Matrix logits = forward(step);

  std::vector<float> values(live * logits.cols);
  for (int row = 0; row < live; ++row) {
    stream_->copy(&values[row * logits.cols], logits.at(row), logits.cols * size_of(DType::kF32));
  }
  stream_->synchronize();
  return values;
}

std::map<std::string, std::int64_t> ModelHarness::launches(const std::vector<Token>& tokens) {
  Profiler profiler(device_, *stream_);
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

}  // namespace tokenmill

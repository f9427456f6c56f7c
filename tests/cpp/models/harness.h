#pragma once

#include "models/model.h"
#include "support/device_test.h"
#include "support/hooked_device.h"
#include "support/safetensors_writer.h"
#include "support/tiny_model.h"

namespace tokenmill {

// A model with one sequence's pages and no engine around it. Its memory starts as NaN.
class ModelHarness : DeviceMemory {
 public:
  ModelHarness(const EngineConfig& config, Device& device, Communicator* ranks = nullptr);

  const ModelInfo& info() const { return model_->info(); }
  const StateLayout& state() const { return state_; }

  // [tokens, vocab], computed in steps of `chunk` tokens that each have a padding row.
  std::vector<float> logits(const std::vector<Token>& tokens, int chunk = 1 << 20);
  // The launches of one step, by label.
  std::map<std::string, std::int64_t> launches(const std::vector<Token>& tokens);

 private:
  std::vector<float> run_step(const std::vector<Token>& tokens, int start, Batch batch);

  SingleRank alone_;
  Communicator& ranks_;
  StateLayout state_;
  std::unique_ptr<Model> model_;
  Profiler* profiler_ = nullptr;
};

std::vector<Token> random_tokens(int count, std::uint64_t seed);

enum class Storage { kWide, kFp8Tensor, kFp8Channel, kFp8Block };

// A Llama with biases and random weights, whose FP8 scales differ by layer, row and block.
// `dequantised` has the same values, as FP32.
struct RandomCheckpoint {
  explicit RandomCheckpoint(Storage storage, int kv_heads = 2, int head_dim = 128);

  // After `tensors` is edited.
  void save() const { stored.write("model.safetensors", safetensors_bytes(tensors)); }

  TestTensors tensors;
  TinyModel stored;
  TinyModel dequantised;
};

// One layer of DeepSeek-V2 with random weights: MLA, five experts and a shared one.
struct MoeCheckpoint : TinyModel {
  MoeCheckpoint();
};

// A member of config.json that announces this storage.
std::string quantization_config(Storage storage);

}  // namespace tokenmill

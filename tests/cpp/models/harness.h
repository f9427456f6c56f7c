#pragma once

#include <memory>
#include <string>
#include <vector>

#include "models/model.h"
#include "support/safetensors_writer.h"
#include "support/tiny_model.h"

namespace tokenmill {

// Another device, with its abilities misreported. The CPU's ops take FP8, so it can run the paths
// of a GPU that has it.
class PretendDevice final : public Device {
 public:
  PretendDevice(Device& real, bool fp8) : pretended(real.profile()), real_(real) {
    pretended.fp8 = pretended.block_fp8 = fp8;
  }

  DeviceKind kind() const override { return real_.kind(); }
  std::string name() const override { return real_.name(); }
  std::int64_t free_bytes() const override { return free; }
  const DeviceProfile& profile() const override { return pretended; }
  Buffer allocate(std::int64_t bytes, const char* purpose) override {
    ++allocations;
    return real_.allocate(bytes, purpose);
  }
  Buffer allocate_host(std::int64_t bytes, const char* purpose) override {
    return real_.allocate_host(bytes, purpose);
  }
  bool pins_host_memory() const override { return real_.pins_host_memory(); }
  std::unique_ptr<Stream> make_stream() override { return real_.make_stream(); }
  std::unique_ptr<Event> make_event(bool timed) override { return real_.make_event(timed); }
  void bind_thread() override { real_.bind_thread(); }

  std::int64_t free = std::int64_t{1} << 30;
  DeviceProfile pretended;
  int allocations = 0;

 private:
  Device& real_;
};

// A model with one sequence's pages and no engine around it. Its memory starts as NaN.
class ModelHarness {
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
  template <class T>
  const T* upload(const std::vector<T>& values);
  std::byte* poisoned(std::int64_t bytes);

  Device& device_;
  std::unique_ptr<Stream> stream_;
  SingleRank alone_;
  Communicator& ranks_;
  StateLayout state_;
  std::unique_ptr<Model> model_;
  std::vector<Buffer> buffers_;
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

// A member of config.json that announces this storage.
std::string quantization_config(Storage storage);

}  // namespace tokenmill

// Times paged attention as a step runs it: one graph over all layers of a pool with shuffled pages,
// so that no layer finds its KV in L2. Sampled rows are checked against double precision.
//
//   bench_attention [word...]    runs the cases whose names hold any of the words

#include "kernels/attention/attention.h"

#include <chrono>
#include <numeric>
#include <thread>

#include "base/error.h"
#include "kernels/attention/heads.h"
#include "kernels/attention/rope_attention.h"
#include "rig.h"

namespace tokenmill {
namespace {

constexpr int kLayers = 32;
constexpr int kRotations = 4;  // of the queries and outputs
constexpr float kFp8Scale = 1.0F / 64;
constexpr float kSink = 3;

struct Workload {
  std::string name;
  std::vector<SpanGroup> groups;
  AttentionShape shape{32, 8, 128};  // Llama-3.1-8B
  float softcap = 0;
  bool sinks = false;
  bool head_norms = false;
};

// Device memory that repeats a table of normal values, which the host can look up.
class RandomArray {
 public:
  RandomArray(Rig& rig, std::int64_t count, DType dtype)
      : data_(static_cast<std::byte*>(rig.bytes(count * size_of(dtype)))), values_(kPeriod) {
    const float unit = dtype == DType::kFp8 ? kFp8Scale : 1;
    std::mt19937 random(count);
    std::normal_distribution<float> normal(0, 1 / unit);
    for (float& value : values_) value = normal(random);
    std::vector<std::byte> codes(kPeriod * size_of(dtype));
    narrow(values_.data(), codes.data(), dtype, kPeriod);
    widen(codes.data(), dtype, values_.data(), kPeriod);
    for (float& value : values_) value *= unit;
    const std::int64_t bytes = count * size_of(dtype);
    std::int64_t filled = std::min(std::ssize(codes), bytes);
    rig.stream().copy(data(), codes.data(), filled);
    for (; filled < bytes; filled *= 2) {
      rig.stream().copy(data() + filled, data(), std::min(filled, bytes - filled));
    }
    rig.stream().synchronize();
  }

  std::byte* data() const { return data_; }
  double operator[](std::int64_t index) const { return values_[index % kPeriod]; }

 private:
  static constexpr std::int64_t kPeriod = std::int64_t{16} * 16381;

  std::byte* data_;
  std::vector<float> values_;
};

class Benchmark {
 public:
  Benchmark(Device& device, const Workload& workload, DType cache)
      : rig_(device),
        stream_(rig_.stream()),
        shape_(workload.shape),
        cache_(cache),
        part_bytes_(kv_bytes_per_token(shape_, cache) << PagedSpans::kPageShift),
        layout_(rig_, workload.groups, kLayers * part_bytes_ + kStateAlignment),
        batch_(layout_.batch),
        pool_(rig_, batch_.pool_bytes / size_of(cache), cache),
        qkv_(rig_, kRotations * qkv_width() * batch_.rows, DType::kBF16),
        out_(device.allocate(2 * query_width() * batch_.rows * kRotations, "the outputs")),
        workspace_(
            device.allocate(attention_workspace_bytes(batch_, shape_, stream_), "the plan")) {
    batch_.pool = pool_.data();
    if (workload.head_norms) gains_ = rig_.random(1, shape_.head_dim, DType::kBF16);
    scores_.softcap = workload.softcap;
    if (workload.sinks) scores_.sinks = rig_.upload(std::vector(shape_.heads, kSink));
  }

  // Prints a line of the table, and returns whether the outputs were right.
  bool report(const std::string& name) {
    // The driver clears the last case's memory in the background, which takes bandwidth.
    std::this_thread::sleep_for(std::chrono::milliseconds(250));
    const auto seconds_per_layer = [&](const auto& layer) {
      return rig_.seconds(layer, kLayers, 1);
    };
    const double plan =
        seconds_per_layer([&](int /*layer*/) { run(attention(0).plan(), stream_); });
    const double alone = seconds_per_layer([&](int layer) { run(attention(layer), stream_); });
    const double error = sampled_error(kLayers - 1);

    const Matrix angles{
        rig_.upload(std::vector<float>(std::size_t{1} * batch_.rows * shape_.head_dim)),
        DType::kF32, batch_.rows, shape_.head_dim};
    run(RopeAngles{batch_, rig_.upload(std::vector(shape_.head_dim / 2, 0.1F)), 1, angles},
        stream_);
    const double with_rope = seconds_per_layer([&](int layer) {
      const PagedAttention op = attention(layer);
      const PrepareHeads heads{
          {batch_, shape_, qkv(layer), angles, gains_, gains_, 1e-6F, op.cache},
          shape_.head_dim,
          shape_.head_dim,
          op.queries};
      if (fuses_into_attention(heads.base, stream_))
        return run(RopeAndAttention{heads.base, op}, stream_);
      heads.plain() ? run(heads.base, stream_) : run(heads, stream_);
      run(op, stream_);
    });

    const double kv_bytes =
        batch_.context_tokens * static_cast<double>(kv_bytes_per_token(shape_, cache_));
    std::printf("%-28s %-9s %9.2f %8.3f %8.1f %10.2f %8.1f %8.1e\n", name.c_str(), name_of(cache_),
                alone * 1e6, kv_bytes / alone / 1e12, attention(0).cost().flops / alone / 1e12,
                with_rope * 1e6, plan * 1e6, error);
    std::fflush(stdout);
    return error < 1.0 / 128;
  }

 private:
  std::int64_t query_width() const { return std::int64_t{shape_.heads} * shape_.head_dim; }
  std::int64_t qkv_width() const {
    return query_width() + std::int64_t{2} * shape_.kv_heads * shape_.head_dim;
  }
  Matrix rotation(std::byte* memory, std::int64_t width, int layer) const {
    return Matrix{memory, DType::kBF16, 0, width}.row_range(
        std::int64_t{batch_.rows} * (layer % kRotations), batch_.rows);
  }
  Matrix qkv(int layer) const { return rotation(qkv_.data(), qkv_width(), layer); }

  PagedAttention attention(int layer) const {
    const float unit = cache_ == DType::kFp8 ? kFp8Scale : 1;
    return {batch_,
            shape_,
            qkv(layer).col_range(0, query_width()),
            {{0, kStateAlignment + layer * part_bytes_}, cache_, unit, unit},
            1 / std::sqrt(static_cast<float>(shape_.head_dim)),
            workspace_.data(),
            {rotation(out_.data(), query_width(), layer)},
            false,
            scores_};
  }

  static void round_to_fp8(std::vector<float>& values) {
    const float scale =
        std::abs(std::ranges::max(values, {}, [](float x) { return std::abs(x); })) / kFp8Max;
    const float factor = 1 / scale;
    std::vector<std::byte> codes(values.size());
    for (float& value : values) value *= factor;
    narrow(values.data(), codes.data(), DType::kFp8, std::ssize(values));
    widen(codes.data(), DType::kFp8, values.data(), std::ssize(values));
    for (float& value : values) value *= scale;
  }

  // The largest relative error among some heads of some rows.
  double sampled_error(int layer) {
    const PagedAttention op = attention(layer);
    const std::int64_t size = shape_.head_dim;
    double worst = 0;
    for (int sample = 0; sample < 24; ++sample) {
      const auto row = static_cast<int>(mix_bits(sample) % batch_.rows);
      const int head = sample * 7 % shape_.heads;
      const std::int64_t query = op.queries.at<std::uint16_t>(row, head * size) -
                                 reinterpret_cast<std::uint16_t*>(qkv_.data());
      const int table = layout_.spans[layout_.row_spans[row]].table[0];
      const int page_tokens = batch_.page_tokens();
      std::vector<float> own(size);
      for (int i = 0; i < size; ++i) own[i] = static_cast<float>(qkv_[query + i]);
      if (op.may_round_queries() && layout_.spans[layout_.row_spans[row]].tokens > 1)
        round_to_fp8(own);
      std::vector<double> sums(size);
      double total = scores_.sinks != nullptr ? std::exp(kSink) : 0;
      for (int at = shape_.visibility.begin(layout_.positions[row]); at <= layout_.positions[row];
           ++at) {
        const std::int64_t page =
            std::int64_t{layout_.tables[table + at / page_tokens]} * kStateAlignment +
            op.cache.state.offset;
        const int line = head / (shape_.heads / shape_.kv_heads) * page_tokens + at % page_tokens;
        const std::int64_t key = page / size_of(cache_) + line * size;
        const std::int64_t value = key + size * shape_.kv_heads * page_tokens;
        double score = 0;
        for (int i = 0; i < size; ++i) score += own[i] * pool_[key + i];
        score *= op.softmax_scale;
        const double cap = scores_.softcap;
        const double weight = std::exp(cap > 0 ? cap * std::tanh(score / cap) : score);
        total += weight;
        for (int i = 0; i < size; ++i) sums[i] += weight * pool_[value + i];
      }
      std::vector<std::uint16_t> codes(size);
      stream_.copy(codes.data(), op.out.values.at(row, head * size), 2 * size);
      stream_.synchronize();
      std::vector<float> actual(size);
      widen(codes.data(), DType::kBF16, actual.data(), size);
      double difference = 0;
      for (int i = 0; i < size; ++i) difference += std::pow(actual[i] * total - sums[i], 2);
      const double error =
          std::sqrt(difference / std::inner_product(sums.begin(), sums.end(), sums.begin(), 0.0));
      worst = std::isnan(error) ? INFINITY : std::max(worst, error);
    }
    return worst;
  }

  Rig rig_;
  Stream& stream_;
  AttentionShape shape_;
  ScoreRules scores_;
  Matrix gains_;
  DType cache_;
  std::int64_t part_bytes_;  // of a page, for one layer
  PagedSpans layout_;
  Batch batch_;
  RandomArray pool_;
  RandomArray qkv_;
  Buffer out_;
  Buffer workspace_;
};

void run_workloads(const Words& words) {
  constexpr AttentionShape kLlama1B{32, 8, 64};
  std::vector<Workload> workloads = {
      {"prompt-1x2048", {{1, 0, 2048}}},
      {"prompt-4x2048", {{4, 0, 2048}}},
      {"prompt-1x8192", {{1, 0, 8192}}},
      {"prompt-8192-after-24576", {{1, 24576, 8192}}},
      {"prompt-1x8192-head256", {{1, 0, 8192}}, {24, 4, 256}},
      {"prompt-16x128", {{16, 0, 128}}},
      {"prompt-4x2048-head64", {{4, 0, 2048}}, kLlama1B},
      {.name = "prompt-2x4096-qwen3",
       .groups = {{2, 0, 4096}},
       .shape = {32, 4, 128},
       .head_norms = true},
      {"decode-128x2048", {{128, 2047, 1}}},
      {"decode-1024x128..256", {{1024, 128, 1, 128}}},
      {"decode-32x256", {{32, 255, 1}}},
      {"draft-32x2048", {{32, 2044, 4}}},
      {"mixed-1024+8x128", {{1024, 128, 1, 128}, {8, 0, 128}}},
      {"mixed-64x256+256", {{64, 128, 1, 256}, {1, 0, 256}}},
      {"mixed-48x5000+1000", {{48, 5000, 1, 500}, {1, 2000, 1000}}},
      {"mixed-8x2000+2x2048", {{8, 2000, 1}, {2, 0, 2048}}},
      {"mixed-128x1000+16+500", {{128, 1000, 1, 1000}, {1, 984, 16}, {1, 0, 500}}},
      {"stream-128", {{1, 127, 1}}},
      {"stream-256", {{1, 255, 1}}},
      {"stream-384", {{1, 383, 1}}},
      {"stream-512", {{1, 511, 1}}},
      {"stream-2048", {{1, 2047, 1}}},
      {"stream-32768", {{1, 32767, 1}}},
      {"stream-256-head64", {{1, 255, 1}}, kLlama1B},
  };
  // Each kind of step at other families' shapes, without and with their sinks or cap.
  const Workload families[] = {
      {"gpt-oss", {}, {64, 8, 64}, 0, true}, {"gpt-oss-window", {}, {64, 8, 64, {128}}, 0, true},
      {"gemma2-9b", {}, {16, 8, 256}, 50},   {"gemma2-27b", {}, {32, 16, 128}, 50},
      {"gemma4-global", {}, {16, 2, 512}},   {"phi3-mini", {}, {32, 32, 96}}};
  for (const Workload& family : families) {
    for (const Workload& step : {Workload{"prompt", {{1, 0, 4096}}},
                                 {"decode", {{32, 1023, 1}}},
                                 {"stream", {{1, 1023, 1}}}}) {
      const std::string name = text("{}/{}", family.name, step.name);
      workloads.push_back({name, step.groups, family.shape});
      if (family.softcap == 0 && !family.sinks) continue;
      workloads.push_back({name + (family.sinks ? "+sinks" : "+cap"), step.groups, family.shape,
                           family.softcap, family.sinks});
    }
  }
  const auto device = open_cuda_device();
  std::printf("%s; microseconds per layer, and per step for the plan\n", device->name().c_str());
  std::printf("%-28s %-9s %9s %8s %8s %10s %8s %8s\n", "case", "cache", "time", "KV TB/s",
              "TFLOP/s", "with RoPE", "plan", "error");
  bool right = true;
  for (const Workload& workload : workloads) {
    if (!is_chosen(workload.name, words)) continue;
    for (const DType cache : {DType::kBF16, DType::kFp8}) {
      right &= Benchmark(*device, workload, cache).report(workload.name);
    }
  }
  require(right, "an error is above its bound");
}

}  // namespace
}  // namespace tokenmill

int main(int count, char** arguments) {
  return tokenmill::run_benchmark(tokenmill::run_workloads, count, arguments);
}

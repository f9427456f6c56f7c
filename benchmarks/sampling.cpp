// Times the sampling op on a Llama 3 vocabulary: bench_sampling [cpu]

#include "kernels/sampling/sample.h"
#include "rig.h"

namespace tokenmill {
namespace {

constexpr int kVocab = 128256;
constexpr int kHistoryShift = 8;  // one page of 256 tokens, which every row shares
constexpr int kDistinctRows = 61;

struct Variant {
  const char* name;
  SamplingSettings settings;
  RowFormat format{};
};

class Bench {
 public:
  // `deviation` 1 is as flat as random weights give; at 5 a few tokens hold most of the mass.
  Bench(Device& device, int max_rows, float deviation) : rig_(device), max_rows_(max_rows) {
    std::mt19937 random(1);
    std::normal_distribution<float> normal(0, deviation);
    std::vector<float> logits(std::size_t{kDistinctRows} * kVocab);
    for (float& logit : logits) logit = normal(random);
    const float* distinct = rig_.upload(logits);
    logits_ = {rig_.bytes(std::int64_t{max_rows} * kVocab * 4), DType::kF32, max_rows, kVocab};
    for (int row = 0; row < max_rows; row += kDistinctRows) {
      rig_.stream().copy(logits_.at(row), distinct,
                         logits_.row_range(row, std::min(kDistinctRows, max_rows - row)).bytes());
    }
    std::vector<std::int32_t> history(1 << kHistoryShift);
    for (std::int32_t& token : history) token = static_cast<std::int32_t>(random() % kVocab);
    batch_ = {.page_shift = kHistoryShift,
              .page_tables = rig_.upload(std::vector<std::uint32_t>{0}),
              .pool = reinterpret_cast<std::byte*>(rig_.upload(history))};
    workspace_ = rig_.bytes(sample_workspace_bytes(max_rows, kVocab, device.kind()));
  }

  // The median over replays of a graph, whose launches take turns among the rows.
  double microseconds(const Variant& variant, int rows) {
    constexpr int kLaunches = 8;
    std::vector<BatchSpan> spans(rows);
    std::vector<Slot> slots(rows, Slot{variant.settings});
    std::vector<LogitRow> wanted(rows);
    const int words = variant.format.words(kVocab);
    for (int row = 0; row < rows; ++row) {
      spans[row].slot = row;
      slots[row].settings.seed = row;
      wanted[row] = {row, 1 << kHistoryShift, -1, -1, row * words, variant.format};
    }
    Sample op = {.batch = batch_,
                 .rows = rig_.upload(wanted),
                 .slots = rig_.upload(slots),
                 .results = rig_.upload(std::vector<std::int32_t>(std::int64_t{rows} * words)),
                 .workspace = workspace_};
    op.batch.spans = rig_.upload(spans);
    const auto sample = [&](int launch) {
      op.logits = logits_.row_range(launch * rows % max_rows_, rows);
      run(op, rig_.stream());
    };
    return 1e6 * rig_.seconds(sample, kLaunches, 1);
  }

 private:
  Rig rig_;
  int max_rows_;
  Matrix logits_;
  Batch batch_;
  void* workspace_ = nullptr;
};

SamplingSettings with_penalties(SamplingSettings settings) {
  settings.repetition_penalty = 1.1;
  settings.presence_penalty = settings.frequency_penalty = 0.1;
  return settings;
}

void print_table(const Words& words) {
  const bool cpu = words == Words{"cpu"};
  const auto device = cpu ? open_cpu_device() : open_cuda_device();
  const auto row_counts = cpu ? std::vector{1} : std::vector{1, 32, 256, 2048};
  const Variant variants[] = {
      {"greedy", {}},
      {"greedy, 5 logprobs", {}, {.top = 5}},
      {"temperature", {.temperature = 1}},
      {"top-p", {.temperature = 1, .top_p = 0.9}},
      {"top-p, penalties", with_penalties({.temperature = 1, .top_p = 0.9})},
      {"top-k 50, top-p, penalties", with_penalties({.temperature = 1, .top_k = 50, .top_p = 0.9})},
      {"top-k 1000, top-p", {.temperature = 1, .top_k = 1000, .top_p = 0.9}}};
  for (const float deviation : {1.0F, 5.0F}) {
    Bench bench(*device, row_counts.back(), deviation);
    std::printf("\n%s, logits of deviation %.0f, microseconds\n%-28s", device->name().c_str(),
                deviation, "rows");
    for (const int rows : row_counts) std::printf("%10d", rows);
    for (const Variant& variant : variants) {
      std::printf("\n%-28s", variant.name);
      for (const int rows : row_counts) std::printf("%10.1f", bench.microseconds(variant, rows));
    }
    std::printf("\n");
  }
}

}  // namespace
}  // namespace tokenmill

int main(int count, char** arguments) {
  return tokenmill::run_benchmark(tokenmill::print_table, count, arguments);
}

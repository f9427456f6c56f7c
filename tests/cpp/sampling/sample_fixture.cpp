#include "sampling/sample_fixture.h"

#include <bit>
#include <cmath>

namespace tokenmill {
namespace {

// Lays cases out as the engine would, with histories in scattered pages of 16 tokens.
class SampleBatch {
 public:
  explicit SampleBatch(const std::vector<SampleCase>& cases)
      : vocab_(static_cast<int>(cases[0].logits.size())), stride_(round_up(vocab_, 4)) {
    for (const SampleCase& one : cases) add(one, static_cast<int>(cases.size()));
  }

  std::vector<SampleOutcome> run_on(DeviceMemory& memory, const RelaxedRule& relaxed = {}) const {
    const int rows = static_cast<int>(rows_.size());
    const std::vector<std::uint8_t> workspace(
        sample_workspace_bytes(rows, vocab_, memory.device().kind()), 0x7b);
    const Sample op = {.batch = {.page_shift = kPageShift,
                                 .spans = memory.upload(spans_),
                                 .page_tables = memory.upload(tables_),
                                 .pool = reinterpret_cast<std::byte*>(memory.upload(pool_))},
                       .logits = {memory.upload(logits_), DType::kF32, rows, vocab_, stride_},
                       .rows = memory.upload(rows_),
                       .slots = memory.upload(std::vector<Slot>(slots_.rbegin(), slots_.rend())),
                       .lists = memory.upload(lists_),
                       .masks = memory.upload(masks_),
                       .results = memory.upload(std::vector<std::int32_t>(result_words_, -1)),
                       .workspace = memory.upload(workspace),
                       .relaxed = relaxed};
    run(op, memory.stream());
    const std::vector<std::int32_t> results = memory.download(op.results, result_words_);
    EXPECT_TRUE(memory.download(op.logits.at<std::int32_t>(0), rows * stride_) == logits_)
        << "the logits were changed";

    std::vector<SampleOutcome> outcomes;
    outcomes.reserve(rows_.size());
    for (const LogitRow& row : rows_) outcomes.push_back(decode(&results[row.record], row.format));
    return outcomes;
  }

 private:
  static constexpr int kPageShift = 4;
  static constexpr int kPageWords = kStateAlignment / 4;

  ListRef append(const std::vector<int>& words) {
    const ListRef list = {static_cast<int>(lists_.size()), static_cast<int>(words.size())};
    lists_.insert(lists_.end(), words.begin(), words.end());
    return list;
  }

  void add(const SampleCase& one, int count) {
    for (const float logit : one.logits) logits_.push_back(std::bit_cast<std::int32_t>(logit));
    // Padding would win if it were read.
    logits_.resize(logits_.size() + stride_ - vocab_, std::bit_cast<std::int32_t>(1e30F));

    const int index = static_cast<int>(rows_.size());
    const int length = static_cast<int>(one.history.size());
    const int tokens = length + (one.draft >= 0 ? 1 : 0);
    const int pages = ceil_div(tokens, 1 << kPageShift);
    const int first_page = static_cast<int>(tables_.size());
    spans_.push_back(
        {.tokens = tokens, .certain = length, .slot = count - 1 - index, .table = {first_page}});
    for (int page = pages - 1; page >= 0; --page) tables_.push_back(first_page + page);
    pool_.resize(tables_.size() * kPageWords, 0);
    for (int at = 0; at < tokens; ++at) {
      pool_[tables_[first_page + (at >> kPageShift)] * kPageWords + at % (1 << kPageShift)] =
          at < length ? one.history[at] : one.draft;
    }

    SamplingSettings& settings = slots_.emplace_back(Slot{one.settings}).settings;
    settings.stop_tokens = append(one.stop_tokens);
    std::vector<int> words;
    for (const std::vector<int>& sequence : one.bad_sequences) {
      words.push_back(static_cast<int>(sequence.size()));
      words.insert(words.end(), sequence.begin(), sequence.end());
    }
    settings.bad_sequences = append(std::exchange(words, {}));
    for (const auto& [token, bias] : one.bias) {
      words.insert(words.end(), {token, std::bit_cast<int>(bias)});
    }
    settings.bias = append(words);

    int mask = -1;
    if (!one.allowed.empty()) {
      const std::size_t first = masks_.size();
      mask = static_cast<int>(first) / ceil_div(vocab_, 32);
      masks_.resize(first + ceil_div(vocab_, 32));
      for (int token = 0; token < vocab_; ++token) {
        if (one.allowed[token]) masks_[first + token / 32] |= 1U << token % 32;
      }
    }
    rows_.push_back({one.inert ? -1 : index, length, one.given, mask, result_words_, one.format});
    result_words_ += one.format.words(vocab_) + 1;
  }

  SampleOutcome decode(const std::int32_t* words, RowFormat format) const {
    EXPECT_EQ(words[format.words(vocab_)], -1) << "a record overran";
    SampleOutcome outcome;
    outcome.words.assign(words, words + format.words(vocab_));
    outcome.token = words[0];
    outcome.logprob = std::bit_cast<float>(words[1]);
    outcome.rank = words[2];
    for (int i = RowFormat::kHeaderWords; i < format.logits_offset(); i += 2) {
      outcome.top_tokens.push_back(words[i]);
      outcome.top_logprobs.push_back(std::bit_cast<float>(words[i + 1]));
    }
    return outcome;
  }

  int vocab_;
  int stride_;
  int result_words_ = 0;
  std::vector<std::int32_t> logits_, pool_, lists_;
  std::vector<std::uint32_t> tables_, masks_;
  std::vector<BatchSpan> spans_;
  std::vector<Slot> slots_;
  std::vector<LogitRow> rows_;
};

}  // namespace

std::vector<SampleOutcome> SampleTest::sample_all(const std::vector<SampleCase>& cases,
                                                  const RelaxedRule& relaxed) {
  return SampleBatch(cases).run_on(*this, relaxed);
}

std::vector<double> SampleTest::probabilities(SampleCase one) {
  one.settings.processed_logprobs = 1;
  one.format.top = static_cast<std::int16_t>(one.logits.size());
  const SampleOutcome outcome = sample_one(one);
  std::vector<double> result(one.logits.size());
  for (std::size_t i = 0; i < result.size() && outcome.top_tokens[i] >= 0; ++i) {
    result.at(outcome.top_tokens[i]) = std::exp(outcome.top_logprobs[i]);
  }
  EXPECT_GT(result.at(outcome.token), 0) << "the chosen token had been filtered out";
  return result;
}

std::vector<SampleOutcome> sample_on_cpu(const std::vector<SampleCase>& cases) {
  const auto device = open_cpu_device(1);
  DeviceMemory memory(*device);
  return SampleBatch(cases).run_on(memory);
}

TM_TEST_ON_EACH_DEVICE(SampleTest);

}  // namespace tokenmill

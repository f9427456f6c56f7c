#pragma once

#include <atomic>
#include <span>

#include "device/stream.h"
#include "lora/peft_modules.h"

namespace tokenmill {

// An embedding or a head as an adapter has it: the model's, unless it saved a whole one, and in
// that its trainable tokens' rows.
struct TokenTable {
  const PeftTensor* whole = nullptr;                    // [tokens, width]
  const PeftTensor* bias = nullptr;                     // [tokens]
  const PeftTensor* trained = nullptr;                  // [trainable tokens, width]
  std::map<std::int64_t, std::int64_t> trained_rows{};  // of that, by token

  // The tensor that has this token's row, and the row. One of them must have it.
  std::pair<const PeftTensor*, std::vector<float>> read(std::int64_t token) const;
};

// A row that differs from the model's, or that the model lacks.
struct OwnRow {
  std::int32_t token = 0;  // counted from this rank's first
  float bias = 0;          // less the model's
};

// What an adapter's files say of its vocabulary, and of each target that has a row for each token.
// It reads no values, points into the files, and throws `CheckpointError`.
class AdapterVocabulary {
 public:
  AdapterVocabulary(const PeftFiles& files, std::span<const PeftModule> modules,
                    std::span<const AdapterTarget> targets);

  int size() const { return size_; }
  int model_size() const { return model_size_; }
  const std::map<int, TokenTable>& tables() const { return tables_; }  // by target
  // The target with this vocabulary: this rank has what its range and its room leave of it.
  AdapterTarget resized(const AdapterTarget& target) const;

 private:
  void follow_tie(int embedding, int head, const PeftConfig& config);
  void check(const PeftFiles& files, int index, const AdapterTarget& target) const;

  int model_size_ = 0;
  int size_ = 0;
  std::map<int, TokenTable> tables_;
  std::map<int, std::string> names_;  // as PEFT saw them, if it saved anything of theirs
};

// Those of this rank, in order. It compares a whole table with the model's, since PEFT saves one
// whether or not it changed. `target` is resized.
std::vector<OwnRow> find_own_rows(const TokenTable& table, const AdapterTarget& target, DType dtype,
                                  Stream& stream, const std::atomic<bool>& stop);

}  // namespace tokenmill

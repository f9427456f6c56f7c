#include "kernels/lora/row_lora.h"

#include <numeric>

#include "kernels/common/cpu/rows.h"

namespace tokenmill {
namespace {

// One update, on FP32 copies of its two vectors.
class RowUpdater {
 public:
  RowUpdater(const AdapterTables& tables, const RowUpdate& update)
      : tables_(tables),
        update_(update),
        inputs_(update.wide.cols),
        outputs_(update.narrow.cols),
        wide_(thread_floats(ScratchUse::kActivations, inputs_ + outputs_)),
        narrow_(wide_ + inputs_),
        down_(thread_floats(ScratchUse::kWeights, kRankGroup * (inputs_ + outputs_))),
        up_(down_ + kRankGroup * inputs_) {}

  void run() const {
    const RowUpdate::Form form = update_.form;
    const AdapterEntry& entry = *update_.entry;
    load_row({update_.narrow}, 0, narrow_);
    if (form != RowUpdate::Form::kGains) {
      load_row({update_.wide}, 0, wide_);
      for (int group = 0; group < entry.groups; ++group) {
        load(entry.group(group).down, 0, inputs_, down_);
        load(entry.group(group).up, update_.first_output, outputs_, up_);
        form == RowUpdate::Form::kForward ? add_forward() : add_transposed();
      }
    }
    if (form == RowUpdate::Form::kTransposed) {
      return store_row(wide_, {update_.wide}, 0, update_.wide.dtype);
    }
    if (entry.gains != AdapterEntry::kNoGains) {
      const float* gains = tables_.at<float>(entry.gains) + update_.first_output;
      for (std::int64_t i = 0; i < outputs_; ++i) narrow_[i] *= gains[i];
    }
    store_row(narrow_, {update_.narrow}, 0, update_.narrow.dtype);
  }

 private:
  // `first` and `count` are in eights.
  void load(std::uint32_t offset, std::int64_t first, std::int64_t count, float* values) const {
    const Matrix eights{tables_.at(offset), update_.wide.dtype, first + count, kRankGroup};
    load_row({{eights.at(first), eights.dtype, 1, count * kRankGroup}}, 0, values);
  }

  void add_forward() const {
    float ranks[kRankGroup];
    for (int rank = 0; rank < kRankGroup; ++rank) {
      float sums[8] = {};  // which the compiler may keep in one vector
      const float* down = down_ + rank * inputs_;
      for (std::int64_t i = 0; i < inputs_; i += 8) {
        for (int lane = 0; lane < 8; ++lane) sums[lane] += down[i + lane] * wide_[i + lane];
      }
      ranks[rank] = update_.entry->scale * std::accumulate(sums, sums + 8, 0.0F);
    }
    for (std::int64_t i = 0; i < outputs_; ++i) {
      narrow_[i] += std::inner_product(ranks, ranks + kRankGroup, up_ + i * kRankGroup, 0.0F);
    }
  }

  void add_transposed() const {
    float ranks[kRankGroup] = {};
    for (std::int64_t i = 0; i < outputs_; ++i) {
      for (int rank = 0; rank < kRankGroup; ++rank) {
        ranks[rank] += narrow_[i] * up_[i * kRankGroup + rank];
      }
    }
    for (int rank = 0; rank < kRankGroup; ++rank) {
      const float factor = update_.entry->scale * ranks[rank];
      for (std::int64_t i = 0; i < inputs_; ++i) wide_[i] += factor * down_[rank * inputs_ + i];
    }
  }

  const AdapterTables& tables_;
  const RowUpdate& update_;
  std::int64_t inputs_;
  std::int64_t outputs_;
  float* wide_;
  float* narrow_;
  float* down_;  // one group's, [8, inputs]
  float* up_;    // likewise, [outputs, 8]
};

template <class Op>
void run_row_updates(const Op& op, ThreadPool& pool) {
  validate(op);
  pool.for_each(op.updates(), [&](std::int64_t index, int /*thread*/) {
    const RowUpdate update = op.update(static_cast<int>(index));
    if (update.entry != nullptr) RowUpdater(op.tables, update).run();
  });
}

}  // namespace

void run_cpu(const AdaptExperts& op, ThreadPool& pool) { run_row_updates(op, pool); }
void run_cpu(const AdaptHeads& op, ThreadPool& pool) { run_row_updates(op, pool); }

}  // namespace tokenmill

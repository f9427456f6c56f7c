#pragma once

#include "models/model.h"
#include "plan/plan.h"

namespace tokenmill {

// A rank's side of `StepSegments`. Only the first stage has the table itself.
class SegmentTable {
 public:
  SegmentTable(Device& device, const Model& model, const StepLimits& limits, bool first_stage);

  // Puts a step's rows in place, and runs the tower in `arena`. Earlier steps on the stream still
  // read what was there before.
  void fill(const StepSegments& segments, const AdapterTables& adapters, Stream& stream,
            const Arena& arena);
  // Runs the tower on a blank image, so that the first real one finds kernels loaded.
  void warm_up(Stream& stream, const Arena& arena) const;

  const SegmentRow* rows() const { return rows_.data<SegmentRow>(); }
  // Its width is right on every stage.
  const Matrix& table() const { return table_; }
  std::span<std::byte> memory() const { return memory_.span(); }

 private:
  void scale(const Matrix& rows, Stream& stream) const;

  const Model& model_;
  Buffer rows_;
  Buffer memory_;
  Matrix table_;
  std::vector<std::byte> narrowed_;
};

}  // namespace tokenmill

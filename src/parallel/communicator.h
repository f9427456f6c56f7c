#pragma once

#include "base/matrix.h"
#include "device/stream.h"

namespace tokenmill {

// The ranks that share each layer's weights. Every rank runs the same plan, so collectives come in
// the same order on all of them.
class Communicator {
 public:
  virtual ~Communicator() = default;
  virtual int rank() const = 0;
  virtual int size() const = 0;
  // Sums `values` over the ranks, in place, with the same bits on each.
  virtual void all_reduce(const Matrix& values, Stream& stream) = 0;
};

class SingleRank final : public Communicator {
 public:
  int rank() const override { return 0; }
  int size() const override { return 1; }
  void all_reduce(const Matrix& /*values*/, Stream& /*stream*/) override {}
};

}  // namespace tokenmill

#pragma once

#include <optional>

#include "kernels/recurrent/scan.h"
#include "layers/branch.h"
#include "layers/recurrent/recurrence.h"

namespace tokenmill {

class Recurrent;

struct RecurrentSpec {
  using Layer = Recurrent;

  std::string name{};
  ScanShape shape{};
  bool projection_bias = false;
  bool convolution_bias = false;
  bool interleaved = false;  // GDN's projections are stored a group at a time
  float epsilon = 0;
  float least_step = 0;
  float most_step = INFINITY;
  DType state_dtype = DType::kF32;  // unless the caller chose one
};

// A rank's heads, and the groups whose keys and queries they read. Ranks repeat a group if there
// are fewer groups than ranks.
struct ScanShare {
  Slice heads{};
  Slice groups{};
  ScanShape shape{};  // of those
};

// A Mamba-2 or a GDN layer: projection, convolution, scan, gated norm and projection. It
// declares its fixed state.
class Recurrent {
 public:
  Recurrent(const Scope& parent, const RecurrentSpec& spec) : Recurrent(spec, parent / spec.name) {}

  BranchResult operator()(Step& step, const BranchCall& call) const;

 private:
  Recurrent(const RecurrentSpec& spec, const Scope& scope);
  void normalise(Step& step, const Matrix& values, const Matrix& gate) const;

  Recurrence recurrence_;
  ScanShare share_;
  Linear input_;                     // the norm's gate, the channels, and Mamba's steps
  std::optional<Linear> gdn_input_;  // strengths, then steps; checkpoints leave it unquantised
  Linear output_;
  // The ops, less what belongs to a step.
  Convolve convolve_;
  MakeGates gates_;
  Scan scan_;
  Matrix norm_;
  float epsilon_;
};

}  // namespace tokenmill

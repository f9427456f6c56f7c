#pragma once

#include "layers/branch.h"
#include "layers/recurrent/recurrence.h"

namespace tokenmill {

class ShortConvolution;

// LFM's mixer: out_proj(C * conv(B * x)), where in_proj gives B, C and x.
struct ShortConvolutionSpec {
  using Layer = ShortConvolution;

  std::string name = "conv";
  int taps = 3;
  bool bias = false;  // of the convolution and of both projections
};

// Its fixed state is its last few inputs. Ranks share the channels.
class ShortConvolution {
 public:
  ShortConvolution(const Scope& parent, const ShortConvolutionSpec& spec);

  BranchResult operator()(Step& step, const BranchCall& call) const;

 private:
  ShortConvolution(const Scope& scope, const ShortConvolutionSpec& spec, const Slice& channels);

  Recurrence recurrence_;
  Linear input_;
  Linear output_;
  Convolve convolve_;
};

}  // namespace tokenmill

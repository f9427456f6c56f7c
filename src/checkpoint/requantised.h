#pragma once

#include "checkpoint/weight_loader.h"
#include "kernels/refill/refill.h"

namespace tokenmill {

// The tensors that an update gives unquantised and the checkpoint stores in FP8. They are quantised
// as the checkpoint was, with each scale the largest magnitude over 448.
class Requantised {
 public:
  // Measures them on the device, and leaves each in `update` as FP8 with its scales. Those values
  // are only made, on the host, for what reads them there.
  Requantised(const WeightRecipe& recipe, WeightLoader& update, Device& device);

  // If its tensor is one of them, the transfer will quantise it on the device.
  void redirect(Transfer& transfer) const;

 private:
  struct Tensor {
    Tensor(const StoredTensor& given, Scaling scaling);

    StoredTensor wide;
    Shape scale_shape;
    std::shared_ptr<std::vector<float>> scales;
    ScaleGrid grid;  // over those
  };

  void measure(Device& device);
  static void put_quantised(const Tensor& tensor, WeightLoader& update);

  std::map<std::string, Tensor> tensors_;
};

}  // namespace tokenmill

#pragma once

#include "checkpoint/formats/q4_tensors.h"

namespace tokenmill {

// Whether one `Q4Weight` can hold all parts of `spec`, whose modules these are. They need one
// format, and within each expert one order of the inputs.
bool fit_one_q4_weight(const LinearSpec& spec, const std::vector<PackedModule>& modules);

// That weight, which the loader will fill. Dummy values get this deviation.
Weight load_q4_weight(const LinearSpec& spec, const std::vector<PackedModule>& modules, DType dtype,
                      float deviation, WeightLoader& loader);

// The values of a part, read now into `out` on the host: [part.outputs.count, inputs.count].
void dequantise_part(const LinearPart& part, const PackedModule& module, const Slice& inputs,
                     const Matrix& out, ThreadPool& pool);
// The same for `out` on the device.
std::vector<Upload> dequantising_uploads(const LinearPart& part, const PackedModule& module,
                                         const Slice& inputs, const Matrix& out);

}  // namespace tokenmill

#pragma once

#include "checkpoint/formats/q4_tensors.h"

namespace tokenmill {

// The uploads that run `ops` over these inputs of a module, for each of its planes. The ops say
// which rows go where; their plane and their source are filled in. All share each read.
std::vector<Upload> repacking_uploads(const PackedModule& module, std::int64_t outputs,
                                      const Slice& inputs, const std::vector<RepackQ4>& ops);

// The module's outputs that an op reads, from the first to the last.
inline std::pair<std::int64_t, std::int64_t> stored_span(const RepackQ4& op) {
  return {op.first_output, op.first_output + (op.rows - 1) * op.output_step + 1};
}

}  // namespace tokenmill

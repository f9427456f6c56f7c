#include "kernels/attention.h"

namespace tokenmill {

std::int64_t attention_workspace_bytes(const Batch& /*batch*/, const AttentionShape& /*shape*/,
                                       Stream& /*stream*/) {
  return kStateAlignment;
}

}  // namespace tokenmill

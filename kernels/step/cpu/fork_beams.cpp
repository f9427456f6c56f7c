#include "kernels/step/fork_beams.h"

#include <cstring>

namespace tokenmill {

void run_cpu(const ForkBeams& op, ThreadPool& pool) {
  pool.for_each(op.beams, [&](std::int64_t index, int /*thread*/) {
    op.fork(static_cast<int>(index), /*moves_slot=*/true,
            [](std::byte* to, const std::byte* from, std::int64_t bytes) {
              std::memcpy(to, from, bytes);
            });
  });
}

}  // namespace tokenmill

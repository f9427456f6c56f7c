#pragma once

#include "kernels/common/op.h"
#include "kernels/common/operand.h"

namespace tokenmill {

// Uniform values in mean +- spread, keyed by (seed, row, column): the same on every device.
struct FillRandom {
  static constexpr const char* kName = "fill_random";
  Matrix out{};  // of any type
  std::uint64_t seed = 0;
  float mean = 0;
  float spread = 0;

  Cost cost() const { return {static_cast<double>(out.bytes()), 0}; }

  TM_PORTABLE std::uint64_t row_key(std::int64_t row) const {
    return mix_bits(mix_bits(seed) + static_cast<std::uint64_t>(row));
  }
  // Columns 4 * quad and the three after it, as odd multiples of 2^-16 between -1 and 1.
  TM_PORTABLE static void draw(std::uint64_t key, std::int64_t quad, float* units) {
    const std::uint64_t bits = mix_bits(key + 0x9e3779b97f4a7c15ULL * quad);
    for (int i = 0; i < 4; ++i) {
      units[i] =
          static_cast<float>(static_cast<int>(bits >> (16 * i) & 0xffff) * 2 - 0xffff) / 65536;
    }
  }
};

void run_cpu(const FillRandom& op, ThreadPool& pool);
void run_cuda(const FillRandom& op, CudaStream& stream);

}  // namespace tokenmill

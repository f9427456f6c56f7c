#pragma once

#include <vector>

#include "gemm/linear_test.h"
#include "kernels/attention/kv_cache.h"
#include "kernels/common/batch.h"

namespace tokenmill {

struct TestSpan {
  int start = 0;
  int tokens = 0;
  int sequence = -1;  // spans of one sequence have the same values; -1 takes the span's index
};

struct SceneSettings {
  AttentionShape shape{4, 2, 64};
  DType dtype = DType::kBF16;
  bool fp8_cache = false;
  int page_shift = 6;
  std::int64_t unused_bytes = 0;  // of the pool, before its first page
};

// A batch as the host lays it out. An inert row follows every third span and ends the batch, pages
// are shuffled, table entries that need not exist point far outside the pool, and the pool is NaN.
struct Scene {
  Scene(const SceneSettings& settings, const std::vector<TestSpan>& test_spans);

  int row_bytes() const { return settings.shape.head_dim * size_of(cache.dtype); }
  // Where in `pool` a position's keys are, or its values if `part` is `kv_heads` more.
  std::int64_t offset(int span, int part, int position) const;

  SceneSettings settings;
  KvCache cache;
  Batch counts;
  std::vector<BatchSpan> spans;
  std::vector<int> sequences;  // by span
  std::vector<std::int32_t> positions;
  std::vector<std::int32_t> row_spans;
  std::vector<std::uint32_t> page_tables;
  std::vector<std::byte> pool;  // without the unused bytes
};

class SceneTest : public LinearOpTest {
 protected:
  // Copies a scene to new device memory.
  Batch place(const Scene& scene);
  // Copies a scene that is no larger over one that was placed, as a step does for a graph.
  void replace(const Batch& batch, Scene scene);

 private:
  template <class T>
  void overwrite(const T* memory, const std::vector<T>& values) {
    copy_now(const_cast<T*>(memory), values.data(), std::ssize(values) * sizeof(T));
  }

  std::vector<Buffer> pools_;
};

}  // namespace tokenmill

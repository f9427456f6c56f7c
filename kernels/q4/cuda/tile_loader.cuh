#pragma once

#include "kernels/q4/cuda/sm90/chunk_load.cuh"
#include "kernels/q4/cuda/tile.cuh"

namespace tokenmill::q4 {

// The threads that fill the ring. The first weights are on their way before the kernel ahead has
// ended, and x follows. A buffer lasts about a microsecond, which a single warp soon spends.
template <class Form>
class TileLoader {
 public:
  __device__ explicit TileLoader(const TileArgs& args) : args_(args), ring_(args) {}

  // How many arrive for a full buffer.
  __device__ static int arrivals(const TileArgs& args) {
    return (Form::kTma ? 1 : 0) + (!Form::kTma || args.op.gather ? Form::kProducers : 0);
  }

  __device__ void run(const Tiles& tiles) {
    const bool leads = uniform(thread() < 32);
    if (!copies_x() && !leads) return;
    int ahead = 0;  // buffers whose weights are on their way
    const int most_ahead = min(args_.plan.early_buffers, args_.buffers);
    for_each_piece(tiles, [&](const Tile& tile, int chunk, int end) {
      for (; chunk < end && ahead < most_ahead; ++chunk, ++ahead, ring_.advance()) {
        load_weights(tile, chunk, leads);
      }
      return ahead < most_ahead;
    });
    wait_for_previous_kernel();
    release_next_kernel();
    ring_.at = {};
    for_each_piece(tiles, [&](const Tile& tile, int chunk, int end) {
      if (copies_x()) find_rows(tile);
#pragma unroll 1
      for (; chunk < end; ++chunk, ring_.advance()) {
        if (--ahead < 0) {
          ring_.empty().wait(ring_.at.parity ^ 1);
          load_weights(tile, chunk, leads);
        }
        copies_x() ? copy_x(tile, chunk) : load_x(tile, chunk);
      }
      return true;
    });
    asm volatile("cp.async.wait_all;" ::: "memory");
  }

 private:
  static constexpr int kRowThreads = 2 * kSliceBytes / 16;
  static constexpr int kCopyRows = Form::kProducers / kRowThreads;
  static constexpr int kCopies = Form::kMostTokens / kCopyRows;

  __device__ static unsigned thread() { return threadIdx.x - 32 * kTileWarps; }
  __device__ bool copies_x() const { return !Form::kTma || args_.op.gather; }

  // Calls `body(tile, first chunk, end)` while it returns true.
  template <class Body>
  __device__ void for_each_piece(const Tiles& tiles, const Body& body) const {
#pragma unroll 1
    for (int index = 0; index < uniform(tiles.schedule().pieces()); ++index) {
      const Schedule::Piece piece = tiles.schedule().piece(index);
      const Tile own = tiles.at(args_, piece.tile);
      const Tile tile{uniform(own.expert), uniform(own.strip), uniform(own.row),
                      uniform(own.tokens)};
      if (tile.tokens > 0 && !body(tile, uniform(piece.first), uniform(piece.end))) return;
    }
  }

  // How many short boxes the copy engine loads, or 0 for a whole tile's.
  __device__ int short_boxes(const Tile& tile) const {
    return Form::kWgmma && tile.tokens <= 2 * kShortBox ? ceil_div(tile.tokens, kShortBox) : 0;
  }

  __device__ void load_weights(const Tile& tile, int chunk, bool leads) const {
    const Layout& layout = args_.layout;
    if constexpr (Form::kTma) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
      if (!leads || !elected()) return;
      const int boxes = short_boxes(tile);
      const int slice_bytes = boxes > 0 ? boxes * kShortBox * kSliceBytes : args_.slice_bytes;
      ring_.full().arrive_expecting(args_.weight_bytes + (copies_x() ? 0 : 2 * slice_bytes));
      ChunkBox{args_.weight, chunk * layout.chunk_bytes, tile.strip, tile.expert}.load(
          ring_.weights(), ring_.full(), args_.weight_policy);
#endif
    } else {
      constexpr int kWarps = Form::kProducers / 32;
      const int bytes = min(layout.chunk_bytes, layout.strip_bytes - chunk * layout.chunk_bytes);
      const int strips = min(args_.plan.warps * kWarpStrips, layout.strips - tile.strip);
      const int first = thread() / 32;
      const std::byte* from =
          args_.op.weight.data + chunk * layout.chunk_bytes + 16 * lane() +
          std::int64_t{tile.expert * layout.strips + tile.strip + first} * layout.strip_bytes;
      std::uint32_t to = ring_.weights() + first * layout.chunk_bytes + 16 * lane();
#pragma unroll 1
      for (int strip = first; strip < strips; strip += kWarps) {
#pragma unroll
        for (int byte = 0; byte < 3 * kBlockBytes; byte += kBlockBytes) {  // no chunk has more
          if (byte + 16 * lane() < bytes) ptx::copy_16(to + byte, from + byte);
        }
        from += kWarps * layout.strip_bytes;
        to += kWarps * layout.chunk_bytes;
      }
    }
  }

  __device__ void load_x(const Tile& tile, int chunk) const {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    if (!elected()) return;
    const int boxes = short_boxes(tile);
#pragma unroll
    for (int block = 0; block < 2; ++block) {
      const auto load = [&](const CUtensorMap& map, int token) {
        linear::Box{map, 2 * chunk + block, tile.row + token}.load(
            ring_.x(block) + token * kSliceBytes, {ring_.full().at});
      };
      load(boxes > 0 ? args_.short_x : args_.x, 0);
      if (boxes > 1) load(args_.short_x, kShortBox);
    }
#endif
  }

  // Rows past the tile's last token repeat it, or keep what they had, and their sums are dropped.
  __device__ void find_rows(const Tile& tile) {
    const int first = thread() / kRowThreads;
    const int part = thread() % kRowThreads;
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      const int place = tile.row + min(first + i * kCopyRows, tile.tokens - 1);
      rows_[i] = args_.op.gather ? __ldcg(args_.op.routes.sources + place) : place;
    }
    input_ = pinned(8 * part);
    to_ = pinned(part / 8 * args_.slice_bytes + first * kSliceBytes + 16 * ((part ^ first) % 8));
  }

  __device__ void copy_x(const Tile& tile, int chunk) const {
    const Matrix& x = args_.op.x;
    const int input = chunk * kChunkInputs + input_;
    const bool inside = input < static_cast<int>(x.cols);
    const std::byte* from = static_cast<const std::byte*>(x.data) + (inside ? 2 * input : 0);
    const std::uint32_t to = ring_.x(0) + to_;
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      const int token = i * kCopyRows;
      if (i > 0 && i % 2 == 0 && token >= tile.tokens) break;
      ptx::copy_16((to ^ token % 8 * 16) + token * kSliceBytes,
                   from + std::uint64_t{rows_[i]} * args_.x_stride, inside);
    }
    ring_.full().arrive_after_copies();
  }

  const TileArgs& args_;
  TileRing ring_;
  unsigned rows_[kCopies];  // of x, that this thread copies
  int input_;               // these two are its place in a buffer
  std::uint32_t to_;
};

}  // namespace tokenmill::q4

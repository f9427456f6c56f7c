#pragma once

#include "kernels/q4/cuda/tile.cuh"

namespace tokenmill::q4 {

// The threads that fill the ring. Its first lap of weights is on its way before the kernel ahead
// has ended, and x follows.
template <class Form>
class TileLoader {
 public:
  __device__ TileLoader(const TileArgs& args, const TileRing& ring) : args_(args), ring_(ring) {}

  // How many arrive for a full buffer.
  __device__ static int arrivals(const TileArgs& args) {
    return (Form::kTma ? 1 : 0) + (args.box_tokens == 0 ? Form::kProducers : 0);
  }

  __device__ void run(const Tiles& tiles) {
    if (!copies_x() && thread() >= 32) return;
#pragma unroll 1
    for (int pass = 0; pass < 2; ++pass) {
      load(tiles, pass == 0);
      wait_for_previous_kernel();
      if (pass == 1 || !args_.plan.releases_late) release_next_kernel();
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
  }

 private:
  static constexpr int kRowThreads = 2 * kSliceBytes / 16;
  static constexpr int kCopyRows = Form::kProducers / kRowThreads;
  static constexpr int kCopies = Form::kMostTokens / kCopyRows;

  __device__ static int thread() { return threadIdx.x - 32 * kTileWarps; }
  __device__ bool copies_x() const { return !Form::kTma || args_.box_tokens == 0; }

  __device__ void load(const Tiles& tiles, bool early) {
    const Layout& layout = args_.layout;
    ring_.at = {};
    int loaded = 0;
#pragma unroll 1
    for (int index = 0; index < tiles.schedule().pieces(); ++index) {
      const Schedule::Piece piece = tiles.schedule().piece(index);
      const Tile tile = tiles.at(args_, piece.tile);
      if (tile.tokens == 0) continue;
      const int strips = min(args_.plan.warps * kWarpStrips, layout.strips - tile.strip);
      const std::byte* weights =
          args_.op.weight.data +
          (std::int64_t{tile.expert} * layout.strips + tile.strip) * layout.strip_bytes;
      if (copies_x() && !early) find_rows(tile);
#pragma unroll 1
      for (int chunk = piece.first; chunk < piece.end; ++chunk, ++loaded, ring_.advance()) {
        const int blocks = min(layout.blocks - 2 * chunk, 2);
        const std::byte* from = weights + chunk * layout.chunk_bytes;
        if (early && loaded == args_.buffers) return prefetch(from, strips, piece.end - 1 - chunk);
        if (loaded >= args_.buffers) ring_.empty().wait(ring_.at.parity ^ 1);
        if (early || loaded >= args_.buffers) load_weights(from, strips, blocks, tile);
        if (!early) load_x(tile, chunk, blocks);
      }
    }
  }

  __device__ void prefetch(const std::byte* from, int strips, int whole_chunks) const {
#if __CUDA_ARCH__ >= 900
    const int bytes = min(args_.plan.prefetched_chunks, whole_chunks) * args_.layout.chunk_bytes;
    if (thread() < strips && bytes > 0) {
      ptx::prefetch_bulk(from + thread() * args_.layout.strip_bytes, bytes);
    }
#endif
  }

  // Of x, which are no more than a tile's tokens need.
  __device__ int boxes(const Tile& tile) const {
    return copies_x() ? 0 : ((tile.tokens - 1) >> (__ffs(args_.box_tokens) - 1)) + 1;
  }

  __device__ void load_weights(const std::byte* from, int strips, int blocks,
                               const Tile& tile) const {
    const Layout& layout = args_.layout;
    const int bytes = layout.codes_at + blocks * kBlockBytes;
    if constexpr (Form::kTma) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
      if (thread() == 0) {
        ring_.full().arrive_expecting(strips * bytes +
                                      blocks * boxes(tile) * args_.box_tokens * kSliceBytes);
      }
      __syncwarp();
      const bool read_once = !args_.dense() || args_.op.out.rows <= args_.plan.tokens;
      if (thread() < strips) {
        ptx::copy_bulk(ring_.chunk(thread()), from + thread() * layout.strip_bytes, bytes,
                       ring_.full(), read_once && tile.tokens < kMostTileTokens);
      }
#endif
    } else {
#pragma unroll 1
      for (int strip = thread() / 32; strip < strips; strip += Form::kProducers / 32) {
#pragma unroll
        for (int i = 0; i < 3; ++i) {  // no chunk has more bytes
          const int byte = 16 * (32 * i + lane());
          if (byte >= bytes) continue;
          ptx::copy_16(ring_.chunk(strip) + byte, from + strip * layout.strip_bytes + byte);
        }
      }
    }
  }

  __device__ void find_rows(const Tile& tile) {
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      const int place = tile.row + min(thread() / kRowThreads + i * kCopyRows, tile.tokens - 1);
      rows_[i] = args_.op.gather ? __ldcg(args_.op.routes.sources + place) : place;
    }
  }

  // Rows past the tile's last token keep what they had, and their sums are dropped.
  __device__ void load_x(const Tile& tile, int chunk, int blocks) const {
    if (!copies_x()) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
      const int block = thread() % 2;
      const int token = thread() / 2 * args_.box_tokens;
      if (block < blocks && thread() / 2 < boxes(tile)) {
        linear::Box{args_.x, 2 * chunk + block, tile.row + token}.load(
            ring_.x(block) + token * kSliceBytes, {ring_.full().address()});
      }
#endif
      return;
    }
    const Matrix& x = args_.op.x;
    const int part = thread() % kRowThreads;
    const int input = chunk * kChunkInputs + 8 * part;
    const bool inside = input < x.cols;
    const std::byte* from = static_cast<const std::byte*>(x.data) + (inside ? 2 * input : 0);
    const auto stride = static_cast<unsigned>(2 * x.stride);
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      const int token = thread() / kRowThreads + i * kCopyRows;
      if (token >= tile.tokens) continue;
      ptx::copy_16(ring_.x(part / 8) + token * kSliceBytes + 16 * ((part ^ token) % 8),
                   from + std::uint64_t{rows_[i]} * stride, inside);
    }
    ring_.full().arrive_after_copies();
  }

  const TileArgs& args_;
  TileRing ring_;
  unsigned rows_[kCopies];  // of x, that this thread copies
};

}  // namespace tokenmill::q4

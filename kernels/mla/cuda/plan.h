#pragma once

// How a step's MLA is cut into work, once for all layers.
//
// Absorbed form: a tile is 32 cached lines of one row. All tiles of the step form one line, and
// each block takes an equal share of it, for 16 heads. So long rows are split and short ones are
// not.
//
// Expanded form: resident blocks claim items, each one head of a tile of 128 query rows.

#include <algorithm>

#include "device/cuda/cuda_stream.h"
#include "kernels/mla/mla.h"

namespace tokenmill::latent {

constexpr int kHeads = 16;
constexpr int kLines = 32;
constexpr int kSetUpTiles = 2;  // the time that starting a row takes; it comes before its tiles
constexpr int kMostParts = 96;  // of a row
constexpr int kMostBlocks = AttendAbsorbed::kPartialRows / (2 * kHeads);
constexpr int kQueryTileRows = 128;

struct alignas(16) QueryTile {
  int first_row;
  int rows;
  int cache_index;  // of the first row
  int context;      // where its span's position 0 is in the wide spans' contexts
};

struct PlanHeader {
  int quota;  // a share's length
  int query_tiles;
  unsigned next_item;           // wraps to 0 with its last use, for the next launch
  int first_rows[kMostBlocks];  // by share
};

struct Plan {
  Plan(void* memory, int rows)
      : header(static_cast<PlanHeader*>(memory)),
        tiles(reinterpret_cast<QueryTile*>(static_cast<std::byte*>(memory) + kHeaderBytes)),
        row_begins(reinterpret_cast<int*>(tiles + most_tiles(rows))) {}

  static constexpr int kHeaderBytes = 2048;
  static_assert(sizeof(PlanHeader) <= kHeaderBytes);
  static int most_tiles(int rows) { return rows / WideSpans::kLeastTokens; }

  PlanHeader* header;
  QueryTile* tiles;  // in the order of their rows
  int* row_begins;   // [rows + 1]: places in the line
};

inline int share_count(const MlaShape& shape, const DeviceProfile& gpu) {
  return std::max(std::min(2 * gpu.sms, kMostBlocks) / ceil_div(shape.heads, kHeads), 1);
}

}  // namespace tokenmill::latent

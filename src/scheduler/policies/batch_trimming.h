#pragma once

#include <algorithm>
#include <cstddef>

#include "base/portable.h"

namespace tokenmill {

// A GPU multiplies rows in tiles, and a tile with a few rows costs nearly what a full one does. So
// when a few decoding sequences would open another tile, that many sit the step out, in turns. All
// then get their tokens sooner on average.
class BatchTrimming {
 public:
  // With no `tile_rows`, none is ever skipped.
  explicit BatchTrimming(int tile_rows) : tile_rows_(tile_rows) {}

  // Starts a step in which `rows` of the sequences in `places` want one row each.
  void turn(int rows, std::size_t places) {
    first_ = places > 0 ? (first_ + skipping_) % places : 0;
    places_ = places;
    skipping_ = 0;
    if (tile_rows_ == 0) return;
    // A sixteenth of the rows at most, which bounds the loss where tiles matter less than assumed,
    // and a quarter of a tile.
    const int most = std::min(rows / tile_rows_, 4) * ceil_div(tile_rows_, 16);
    if (rows % tile_rows_ <= most) skipping_ = rows % tile_rows_;
  }

  bool skips(std::size_t place) const {
    return place + (place < first_ ? places_ : 0) - first_ < skipping_;
  }
  // Until this holds, those who are skipped are called back: others may have ended or found no
  // page.
  bool fills_tiles(int rows) const { return rows > 0 && rows % tile_rows_ == 0; }

 private:
  int tile_rows_;
  std::size_t places_ = 0;
  std::size_t first_ = 0;
  std::size_t skipping_ = 0;
};

}  // namespace tokenmill

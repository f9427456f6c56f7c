#pragma once

#include "base/portable.h"

namespace tokenmill::q4 {

// Which chunks of which tiles a block takes. Tiles go round the blocks whole. The chunks of those
// that would not fill a last round are shared out evenly, as in stream-K. A block does its one or
// two pieces of those first, and adds them to the other blocks' last, so that it seldom waits.
class Schedule {
 public:
  struct Rules {  // see `TilePlan`
    int least_chunks = 0;
    int split_cost = 0;
    int spare_percent = 0;
  };

  struct Piece {
    int tile;
    int first;  // chunks
    int end;
  };

  // The blocks that have a piece of one tile.
  struct Sharers {
    int tile;  // among those that are split
    int first;
    int count;
    int first_piece;  // the index of the first one's piece; the others' is 0
  };

  TM_PORTABLE Schedule(int tiles, int chunks, int blocks, int block, const Rules& rules)
      : chunks_(chunks), blocks_(blocks), block_(block), whole_(tiles) {
    const int rest = rules.least_chunks > 0 ? tiles % blocks : 0;
    const int units = rest * chunks;
    if (rest > 0 && units / rules.least_chunks > rest) {
      const int most = units / rules.least_chunks < blocks ? units / rules.least_chunks : blocks;
      // With as many blocks for each tile, none has two pieces.
      const int each = most / rest;
      const int even_time = ceil_div(chunks, each) + (each > 1 ? rules.split_cost : 0);
      const int uneven_time = ceil_div(units, most) + 2 * rules.split_cost;
      sharers_ = uneven_time * (100 + rules.spare_percent) < even_time * 100 ? most : each * rest;
      whole_ = tiles - rest;
      units_ = units;
      if (block < sharers_) {
        begin_ = start_of(block);
        end_ = start_of(block + 1);
        split_pieces_ = (end_ - 1) / chunks - begin_ / chunks + 1;
      }
    }
    pieces_ = split_pieces_ + (whole_ - block + blocks - 1) / blocks;
  }

  TM_PORTABLE int pieces() const { return pieces_; }
  TM_PORTABLE int split_pieces() const { return split_pieces_; }  // they come first
  TM_PORTABLE bool is_whole(const Piece& piece) const { return piece.end - piece.first == chunks_; }

  TM_PORTABLE Piece piece(int index) const {
    if (index >= split_pieces_) return {block_ + (index - split_pieces_) * blocks_, 0, chunks_};
    const int tile = begin_ / chunks_ + index;
    const int end = end_ - tile * chunks_;
    return {whole_ + tile, index == 0 ? begin_ - tile * chunks_ : 0, end < chunks_ ? end : chunks_};
  }

  TM_PORTABLE Sharers sharers(const Piece& piece) const {
    const int tile = piece.tile - whole_;
    const int first = block_of(tile * chunks_);
    return {tile, first, block_of((tile + 1) * chunks_ - 1) - first + 1,
            start_of(first) < tile * chunks_ ? 1 : 0};
  }

 private:
  // A unit is a chunk of a tile that is split.
  TM_PORTABLE int start_of(unsigned block) const { return block * units_ / sharers_; }
  TM_PORTABLE int block_of(unsigned unit) const { return ((unit + 1) * sharers_ - 1) / units_; }

  int chunks_;
  int blocks_;
  int block_;
  int whole_;  // tiles
  unsigned units_ = 0;
  unsigned sharers_ = 0;
  int begin_ = 0;  // the block's units
  int end_ = 0;
  int split_pieces_ = 0;
  int pieces_ = 0;
};

}  // namespace tokenmill::q4

#include "models/towers/frame_layout.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace tokenmill {
namespace {

struct PatchPlace {
  int row = 0;
  int column = 0;
};

struct TableTap {
  std::int32_t index = -1;
  float weight = 0;
};
using TableTaps = std::array<TableTap, FrameLayout::kTaps>;

// The two entries of the table's axis between which place `at` falls, on an axis of `size`.
std::array<TableTap, 2> bilinear_taps(const PositionTableSpec& table, int at, int size) {
  const int side = table.side;
  const auto place = static_cast<float>(at);
  const float source = table.kind == PositionTableSpec::kCropped
                           ? std::max((place + 0.5F) * side / size - 0.5F, 0.0F)
                           : place * (side - 1) / std::max(size - 1, 1);
  const int below = std::min(static_cast<int>(source), side - 1);
  const float beyond = source - static_cast<float>(below);
  return {{{below, 1 - beyond}, {std::min(below + 1, side - 1), beyond}}};
}

TableTaps position_taps(const TowerSpec& spec, PatchPlace place, int rows, int columns) {
  const int side = spec.positions.side;
  if (spec.positions.kind == PositionTableSpec::kFixed) {
    return {{{spec.class_tokens() + place.row * side + place.column, 1}}};
  }
  if (spec.positions.kind == PositionTableSpec::kPerAxis) {
    return {{{place.column, 1}, {side + place.row, 1}}};
  }
  TableTaps taps;
  if (spec.positions.kind == PositionTableSpec::kNone) return taps;
  if (spec.positions.kind == PositionTableSpec::kCropped) rows = columns = std::max(rows, columns);
  std::size_t next = 0;
  for (const TableTap& y : bilinear_taps(spec.positions, place.row, rows)) {
    for (const TableTap& x : bilinear_taps(spec.positions, place.column, columns)) {
      taps[next++] = {y.index * side + x.index, y.weight * x.weight};
    }
  }
  return taps;
}

std::vector<float> angles_of_axis(const GridRopeSpec& rope, int length) {
  std::vector<float> cosines;
  std::vector<float> sines;
  for (int position = 0; position < length; ++position) {
    for (const float frequency : rope.frequencies) {
      cosines.push_back(std::cos(static_cast<float>(position) * frequency));
      sines.push_back(std::sin(static_cast<float>(position) * frequency));
    }
  }
  cosines.insert(cosines.end(), sines.begin(), sines.end());
  return cosines;
}

}  // namespace

FrameLayout::FrameLayout(const TowerSpec& spec, int rows, int columns) {
  const int merge = spec.merge;
  const int square = merge * merge;
  const int down = rows / merge;
  const int across = columns / merge;
  const int window = spec.window > 0 ? spec.window : std::max(down, across);
  tokens.resize(static_cast<std::size_t>(down) * across);
  spans.push_back({.tokens = spec.class_tokens() + rows * columns});

  std::vector<PatchPlace> places;
  const auto add_token = [&](int y, int x) {
    tokens[y * across + x] = static_cast<int>(places.size()) / square;
    for (int i = 0; i < square; ++i) {
      const PatchPlace place{y * merge + i / merge, x * merge + i % merge};
      places.push_back(place);
      patches.push_back(spec.patches.in_squares ? (y * across + x) * square + i
                                                : place.row * columns + place.column);
    }
  };
  for (int top = 0; top < down; top += window) {
    for (int left = 0; left < across; left += window) {
      const auto first = static_cast<int>(places.size());
      for (int y = top; y < std::min(top + window, down); ++y) {
        for (int x = left; x < std::min(left + window, across); ++x) add_token(y, x);
      }
      spans.push_back({.first_row = first, .tokens = static_cast<int>(places.size()) - first});
    }
  }

  const auto add_taps = [&](const TableTaps& row) {
    for (const TableTap& tap : row) {
      taps.push_back(tap.index);
      tap_weights.push_back(tap.weight);
    }
  };
  for (int row = 0; row < spec.class_tokens(); ++row) {
    add_taps({{{spec.positions.kind == PositionTableSpec::kFixed ? row : -1, 1}}});
  }
  for (const PatchPlace place : places) add_taps(position_taps(spec, place, rows, columns));

  if (spec.rope.frequencies.empty()) return;
  const int length = std::max(rows, columns);
  axis_angles = angles_of_axis(spec.rope, length);
  for (auto [first, second] : places) {
    if (spec.rope.split) std::swap(first, second);
    angle_rows.insert(angle_rows.end(), {first, second, length + first, length + second});
  }
}

}  // namespace tokenmill

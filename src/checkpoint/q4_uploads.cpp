#include "checkpoint/q4_uploads.h"

#include <algorithm>

namespace tokenmill {
namespace {

// Reading so many bytes too many costs less than another call.
constexpr std::int64_t kLeastSkippedBytes = 2048;

// One side of a tensor, counted in cells: scales, or words of 8 nibbles.
struct CellAxis {
  CellAxis(const Slice& values, int cell)
      : cells{values.first / cell,
              ceil_div(values.first + values.count, cell) - values.first / cell,
              ceil_div(values.total, cell)},
        cell(cell) {}

  Slice cells;
  int cell;  // values in one
};

// A rectangle of one plane.
struct PlanePiece {
  const StoredTensor* tensor;
  std::int64_t cell_bytes;
  CellAxis rows;  // as stored
  CellAxis cols;

  std::int64_t stride() const { return cols.cells.count * cell_bytes; }
  std::int64_t bytes() const { return rows.cells.count * stride(); }

  void read(std::byte* host) const {
    const std::int64_t step = cols.cells.is_whole() ? rows.cells.count : 1;
    for (std::int64_t row = 0; row < rows.cells.count; row += step) {
      const std::int64_t cell = (rows.cells.first + row) * cols.cells.total + cols.cells.first;
      tensor->file->read(host + row * stride(), tensor->offset + cell * cell_bytes,
                         step * stride());
    }
  }
};

Upload piece_upload(const PlanePiece& piece, StoredQ4 from, Q4Plane plane,
                    const std::vector<RepackQ4>& ops) {
  const CellAxis& outputs = from.transposed ? piece.cols : piece.rows;
  const CellAxis& inputs = from.transposed ? piece.rows : piece.cols;
  from.stride = piece.stride();
  from.first_output = outputs.cells.first * outputs.cell;
  from.outputs = outputs.cells.count * outputs.cell;
  from.first_input = inputs.cells.first * inputs.cell;
  from.inputs = inputs.cells.count * inputs.cell;
  std::vector<RepackQ4> own;
  for (RepackQ4 op : ops) {
    const auto [first, end] = stored_span(op);
    if (end <= from.first_output || first >= from.first_output + from.outputs) continue;
    op.plane = plane;
    op.from = from;
    own.push_back(op);
  }
  return {.bytes = piece.bytes(),
          .read = [piece](std::byte* host) { piece.read(host); },
          .convert =
              [own](std::byte* scratch, Stream& stream) {
                for (RepackQ4 op : own) {
                  op.from.data = scratch;
                  run(op, stream);
                }
              }};
}

// `inputs` are groups, unless the plane has codes.
void add_plane_uploads(const StoredPlane& stored, Q4Plane plane, DType scales, const Slice& outputs,
                       const Slice& inputs, const std::vector<RepackQ4>& ops,
                       std::vector<Upload>& uploads) {
  const bool nibbles = plane != Q4Plane::kScales;
  const bool along_inputs = stored.packing == Q4Packing::kInputs;
  PlanePiece whole{stored.tensor,
                   nibbles ? 4 : size_of(scales),
                   {outputs, nibbles && !along_inputs ? 8 : 1},
                   {inputs, nibbles && along_inputs ? 8 : 1}};
  if (stored.transposed) std::swap(whole.rows, whole.cols);
  if (Slice& cols = whole.cols.cells;
      (cols.total - cols.count) * whole.cell_bytes < kLeastSkippedBytes) {
    cols = Slice::whole(cols.total);
  }
  // With an order any column may want any input, so a piece has all inputs of its outputs.
  const bool cuts_cols = stored.transposed && ops.front().to.order != nullptr;
  const Slice cut = (cuts_cols ? whole.cols : whole.rows).cells;
  const std::int64_t step =
      std::max<std::int64_t>(kUploadBytes / (whole.bytes() / cut.count) / 8, 1) * 8;
  const StoredQ4 from{.transposed = stored.transposed, .packing = stored.packing, .dtype = scales};
  for (std::int64_t done = 0; done < cut.count; done += step) {
    PlanePiece piece = whole;
    (cuts_cols ? piece.cols : piece.rows).cells = {cut.first + done,
                                                   std::min(step, cut.count - done), cut.total};
    uploads.push_back(piece_upload(piece, from, plane, ops));
  }
}

}  // namespace

std::vector<Upload> repacking_uploads(const PackedModule& module, std::int64_t outputs,
                                      const Slice& inputs, const std::vector<RepackQ4>& ops) {
  auto [first, end] = stored_span(ops.front());
  for (const RepackQ4& op : ops) {
    first = std::min(first, stored_span(op).first);
    end = std::max(end, stored_span(op).second);
  }
  const Slice rows{first, end - first, outputs};
  const Q4Format& format = module.format;
  Slice groups = Slice::whole(stored_group_count(format, inputs.total));
  if (format.group > 0 && ops.front().to.order == nullptr) {
    groups = CellAxis(inputs, format.group).cells;
  }
  std::vector<Upload> uploads;
  add_plane_uploads(module.codes, Q4Plane::kCodes, format.scales, rows, inputs, ops, uploads);
  add_plane_uploads(module.scales, Q4Plane::kScales, format.scales, rows, groups, ops, uploads);
  if (format.zeros) {
    add_plane_uploads(module.zeros, Q4Plane::kZeros, format.scales, rows, groups, ops, uploads);
  }
  return uploads;
}

}  // namespace tokenmill

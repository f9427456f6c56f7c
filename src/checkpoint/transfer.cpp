#include "checkpoint/transfer.h"

#include <algorithm>
#include <cstring>

#include "kernels/pointwise/pointwise.h"

namespace tokenmill {
namespace {

// A transfer's values as they are stored, packed at `memory`.
Matrix upload_values(const Transfer& transfer, void* memory) {
  return {memory, transfer.tensor->dtype(), transfer.rows.count, transfer.cols.count};
}

// Cuts transfers into whole rows that fit an upload buffer, or into the fewest rows possible.
std::vector<Transfer> cut_transfers(const std::vector<Transfer>& transfers, std::int64_t bytes) {
  std::vector<Transfer> pieces;
  for (const Transfer& transfer : transfers) {
    const Operand stored{upload_values(transfer, nullptr), transfer.scaling, transfer.scales};
    const std::int64_t unit = stored.scaling == Scaling::kBlock ? kScaleBlock : 1;
    const std::int64_t unit_bytes = unit * stored.values.cols * size_of(stored.values.dtype);
    const std::int64_t rows = unit * std::max<std::int64_t>(1, bytes / unit_bytes);
    for (std::int64_t row = 0; row < transfer.rows.count; row += rows) {
      Transfer& piece = pieces.emplace_back(transfer);
      piece.rows.first += row * transfer.row_step;
      piece.rows.count = std::min(rows, transfer.rows.count - row);
      piece.scales += scale_index(stored, row, 0);
      piece.out.values = transfer.out.values.row_range(row, piece.rows.count);
      piece.out.scales += scale_index(transfer.out, row, 0);
    }
  }
  return pieces;
}

// Some stored rows at a time, so that each line of the cache is written whole.
template <class Element>
void read_transposed(const Transfer& piece, const Matrix& host) {
  constexpr std::int64_t kBand = 64 / sizeof(Element);
  const std::int64_t stored_cols = piece.rows.total / piece.stacked;
  const std::int64_t matrix = piece.rows.first / stored_cols;
  const std::int64_t span = (host.rows - 1) * piece.row_step + 1;
  std::vector<Element> band(kBand * span);
  for (std::int64_t first = 0; first < host.cols; first += kBand) {
    const std::int64_t count = std::min(kBand, host.cols - first);
    for (std::int64_t i = 0; i < count; ++i) {
      const std::int64_t stored_row = matrix * piece.cols.total + piece.cols.first + first + i;
      const std::int64_t index = stored_row * stored_cols + piece.rows.first % stored_cols;
      piece.tensor->file->read(&band[i * span],
                               piece.tensor->offset + index * std::int64_t{sizeof(Element)},
                               span * std::int64_t{sizeof(Element)});
    }
    for (std::int64_t row = 0; row < host.rows; ++row) {
      auto* to = host.at<Element>(row, first);
      const Element* from = &band[row * piece.row_step];
      for (std::int64_t i = 0; i < count; ++i) to[i] = from[i * span];
    }
  }
}

// One read takes the rows between too.
void read_spaced_rows(const Transfer& piece, const Matrix& host) {
  const std::int64_t element = size_of(host.dtype);
  const std::int64_t row_bytes = piece.cols.total * element;
  std::vector<std::byte> span(((host.rows - 1) * piece.row_step + 1) * row_bytes);
  piece.tensor->file->read(span.data(), piece.tensor->offset + piece.rows.first * row_bytes,
                           std::ssize(span));
  for (std::int64_t row = 0; row < host.rows; ++row) {
    std::memcpy(host.at(row), &span[row * piece.row_step * row_bytes + piece.cols.first * element],
                host.cols * element);
  }
}

void read_piece(const Transfer& piece, const Matrix& host) {
  const StoredTensor& tensor = *piece.tensor;
  const std::int64_t element = size_of(host.dtype);
  if (piece.transposed) {
    if (element == 1) return read_transposed<std::uint8_t>(piece, host);
    if (element == 2) return read_transposed<std::uint16_t>(piece, host);
    return read_transposed<std::uint32_t>(piece, host);
  }
  if (piece.row_step > 1) return read_spaced_rows(piece, host);
  const std::int64_t rows_per_read = piece.cols.is_whole() ? host.rows : 1;
  for (std::int64_t row = 0; row < host.rows; row += rows_per_read) {
    const std::int64_t index = (piece.rows.first + row) * piece.cols.total + piece.cols.first;
    tensor.file->read(host.at(row), tensor.offset + index * element,
                      rows_per_read * host.cols * element);
  }
}

// Null unless its values lie there as they would be read.
const std::byte* resident_piece(const Transfer& piece) {
  const StoredTensor& tensor = *piece.tensor;
  const bool packed =
      !piece.transposed && piece.row_step == 1 && (piece.cols.is_whole() || piece.rows.count == 1);
  if (!packed || tensor.file->resident() == nullptr) return nullptr;
  const std::int64_t index = piece.rows.first * piece.cols.total + piece.cols.first;
  return tensor.file->resident() + tensor.offset + index * size_of(tensor.dtype());
}

// `scratch` has the stored values in its first slot, and room for their FP8 form in the second and
// for its row scales after that.
void convert_piece(const Transfer& piece, std::byte* scratch, std::int64_t slot_bytes,
                   Stream& stream) {
  const Matrix stored = upload_values(piece, scratch);
  Operand in{stored, piece.scaling, piece.scales};
  if (piece.round_to_fp8) {
    in = {{scratch + slot_bytes, DType::kFp8, stored.rows, stored.cols},
          Scaling::kRow,
          reinterpret_cast<float*>(scratch + 2 * slot_bytes)};
    run(QuantiseWeights{stored, in}, stream);
  }
  if (piece.out.values.dtype == DType::kFp8 && stored.dtype != DType::kFp8) {
    return run(QuantiseWeights{in.values, piece.out}, stream);
  }
  run(Convert{.in = in, .out = piece.out}, stream);
}

}  // namespace

void run_transfers(const std::vector<Transfer>& transfers, Device& device, Stream& stream,
                   std::int64_t upload_bytes) {
  const std::vector<Transfer> pieces = cut_transfers(transfers, upload_bytes);
  std::vector<Upload> uploads;
  for (const Transfer& piece : pieces) {
    const Matrix stored = upload_values(piece, nullptr);
    const Matrix& out = piece.out.values;
    const bool as_stored = stored.dtype == out.dtype && (out.rows == 1 || out.stride == out.cols) &&
                           !piece.round_to_fp8;
    const std::int64_t slot_bytes = round_up(stored.bytes(), 256);
    uploads.push_back(
        {.bytes = stored.bytes(),
         .read = [&piece](std::byte* host) { read_piece(piece, upload_values(piece, host)); },
         .target = as_stored ? out.data : nullptr,
         .convert = [&piece, slot_bytes](
                        std::byte* scratch,
                        Stream& on) { convert_piece(piece, scratch, slot_bytes, on); },
         .spare_bytes = piece.round_to_fp8 ? 2 * slot_bytes + 4 * stored.rows - stored.bytes() : 0,
         .resident = resident_piece(piece)});
  }
  run_uploads(uploads, device, stream);
}

}  // namespace tokenmill

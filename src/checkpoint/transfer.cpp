#include "checkpoint/transfer.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "kernels/pointwise/pointwise.h"
#include "kernels/refill/refill.h"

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

// The rectangle of a resident tensor that holds a piece, as it is stored.
Matrix resident_rectangle(const Transfer& piece) {
  const StoredTensor& tensor = *piece.tensor;
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): it is only read
  void* const data = const_cast<std::byte*>(tensor.file->resident()) + tensor.offset;
  const auto& [first, count, total] = piece.rows;
  if (!piece.transposed) {
    const Matrix all{data, tensor.dtype(), total, piece.cols.total};
    return {all.at(first, piece.cols.first), all.dtype, count, piece.cols.count,
            all.cols * piece.row_step};
  }
  const Matrix all{data, tensor.dtype(), piece.stacked * piece.cols.total, total / piece.stacked};
  return all.row_range(first / all.cols * piece.cols.total + piece.cols.first, piece.cols.count)
      .col_range(first % all.cols, (count - 1) * piece.row_step + 1);
}

// A transposed piece passes through the scratch at `spare`.
void fetch_piece(const Transfer& piece, std::byte* to, std::int64_t spare, Stream& stream) {
  const Matrix stored = resident_rectangle(piece);
  const Matrix copy{piece.transposed ? to + spare : to, stored.dtype, stored.rows, stored.cols};
  if (stored.stride == stored.cols || stored.rows == 1) {
    stream.copy(copy.data, stored.data, stored.bytes());
  } else {
    run(CopyRows{stored, copy}, stream);
  }
  if (piece.transposed) run(Transpose{copy, piece.row_step, upload_values(piece, to)}, stream);
}

bool copies_as_stored(const Transfer& piece, DType stored) {
  const Matrix& out = piece.out.values;
  return stored == out.dtype && (out.rows == 1 || out.stride == out.cols) && !piece.round_to_fp8;
}

// The rows of `divisors` that a piece uses, and how many scales those are.
std::pair<ScaleGrid, std::int64_t> divisors_of(const Transfer& piece) {
  ScaleGrid own = *piece.divisors;
  own.values += own.index(piece.rows.first, 0);
  own.first_row = piece.rows.first % own.block_rows;
  own.row_step = piece.row_step;
  const std::int64_t count = own.index(piece.rows.count - 1, 0) + own.across;
  own.first_col = piece.cols.first;
  return {own, count};
}

// Of the scratch that `convert_piece` needs.
std::int64_t conversion_bytes(const Transfer& piece, std::int64_t slot_bytes) {
  if (piece.divisors != nullptr) return 2 * slot_bytes + 4 * divisors_of(piece).second;
  return piece.round_to_fp8 ? 2 * slot_bytes + 4 * piece.rows.count : 0;
}

// `scratch` has the stored values in its first slot, and room for their FP8 form in the second and
// for its scales after that.
void convert_piece(const Transfer& piece, std::byte* scratch, std::int64_t slot_bytes,
                   Stream& stream) {
  const Matrix stored = upload_values(piece, scratch);
  const bool rounds = piece.round_to_fp8 || piece.divisors != nullptr;
  const Matrix rounded{rounds ? scratch + slot_bytes : nullptr, DType::kFp8, stored.rows,
                       stored.cols};
  auto* const scales = reinterpret_cast<float*>(rounds ? scratch + 2 * slot_bytes : nullptr);
  const bool to_fp8 = piece.out.values.dtype == DType::kFp8;
  Operand in{stored, piece.scaling, piece.scales};
  if (piece.divisors != nullptr) {
    auto [divisors, count] = divisors_of(piece);
    stream.copy(scales, std::exchange(divisors.values, scales), 4 * count);
    run(DivideToFp8{stored, divisors, to_fp8 ? piece.out.values : rounded}, stream);
    if (to_fp8) return;
    in.values = rounded;
  }
  if (copies_as_stored(piece, stored.dtype) && piece.divisors == nullptr) {
    return stream.copy(piece.out.values.data, scratch, stored.bytes());
  }
  if (piece.round_to_fp8) {
    in = {rounded, Scaling::kRow, scales};
    run(QuantiseWeights{stored, in}, stream);
  }
  if (to_fp8 && stored.dtype != DType::kFp8) {
    return run(QuantiseWeights{in.values, piece.out}, stream);
  }
  run(Convert{.in = in, .out = piece.out}, stream);
}

Upload upload_of(const Transfer& piece) {
  const Matrix stored = upload_values(piece, nullptr);
  const std::int64_t slot_bytes = round_up(stored.bytes(), 256);
  const bool resident = piece.tensor->file->resident() != nullptr;
  const bool turns = resident && piece.transposed;
  std::int64_t scratch_bytes = std::max(conversion_bytes(piece, slot_bytes), stored.bytes());
  const std::int64_t spare = round_up(scratch_bytes, 256);
  if (turns) scratch_bytes = spare + resident_rectangle(piece).bytes();
  const bool direct = copies_as_stored(piece, stored.dtype) && piece.divisors == nullptr && !turns;
  Upload upload{
      .bytes = stored.bytes(),
      .read = [&piece](std::byte* host) { read_piece(piece, upload_values(piece, host)); },
      .target = direct ? piece.out.values.data : nullptr,
      .convert = [&piece, slot_bytes](
                     std::byte* scratch,
                     Stream& on) { convert_piece(piece, scratch, slot_bytes, on); },
      .spare_bytes = scratch_bytes - stored.bytes()};
  if (resident) {
    upload.fetch = [&piece, spare](std::byte* to, Stream& on) {
      fetch_piece(piece, to, spare, on);
    };
  }
  return upload;
}

}  // namespace

void run_transfers(const std::vector<Transfer>& transfers, Device& device, Stream& stream,
                   std::int64_t upload_bytes) {
  const std::vector<Transfer> pieces = cut_transfers(transfers, upload_bytes);
  std::vector<Upload> uploads(pieces.size());
  std::ranges::transform(pieces, uploads.begin(), upload_of);
  run_uploads(uploads, device, stream);
}

}  // namespace tokenmill

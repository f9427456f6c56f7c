#include "checkpoint/transfer.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <mutex>
#include <thread>

#include "kernels/pointwise/convert.h"
#include "kernels/pointwise/quantise_weights.h"

namespace tokenmill {
namespace {

constexpr std::size_t kReaderThreads = 8;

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
      piece.rows.first += row;
      piece.rows.count = std::min(rows, transfer.rows.count - row);
      piece.scales += scale_index(stored, row, 0);
      piece.out.values = transfer.out.values.row_range(row, piece.rows.count);
      piece.out.scales += scale_index(transfer.out, row, 0);
    }
  }
  return pieces;
}

void read_piece(const Transfer& piece, const Matrix& host) {
  const StoredTensor& tensor = *piece.tensor;
  const std::int64_t element = size_of(host.dtype);
  if (piece.transposed) {
    std::vector<std::byte> column(host.rows * element);
    for (std::int64_t col = 0; col < host.cols; ++col) {
      const std::int64_t index = (piece.cols.first + col) * piece.rows.total + piece.rows.first;
      tensor.file->read(column.data(), tensor.offset + index * element, host.rows * element);
      for (std::int64_t row = 0; row < host.rows; ++row) {
        std::memcpy(host.at(row, col), &column[row * element], element);
      }
    }
    return;
  }
  const std::int64_t rows_per_read = piece.cols.is_whole() ? host.rows : 1;
  for (std::int64_t row = 0; row < host.rows; row += rows_per_read) {
    const std::int64_t index = (piece.rows.first + row) * piece.cols.total + piece.cols.first;
    tensor.file->read(host.at(row), tensor.offset + index * element,
                      rows_per_read * host.cols * element);
  }
}

class TransferRun {
 public:
  TransferRun(std::vector<Transfer> pieces, Device& device, Stream& stream)
      : pieces_(std::move(pieces)), device_(device), stream_(stream) {
    std::int64_t most_rows = 0;
    for (const Transfer& piece : pieces_) {
      slot_bytes_ = std::max(slot_bytes_, round_up(upload_values(piece, nullptr).bytes(), 256));
      most_rows = std::max(most_rows, piece.rows.count);
    }
    host_ = device.allocate_host(slot_bytes_ * readers(), "reading weights");
    // Stored values, their FP8 form, and its row scales. The stream's order lets all readers share.
    scratch_ = device.allocate(2 * slot_bytes_ + 4 * most_rows, "converting weights");
  }

  void run() {
    {
      std::vector<std::jthread> threads;
      threads.reserve(readers());
      for (int reader = 0; reader < readers(); ++reader) {
        threads.emplace_back([this, reader] { read(host_.data() + reader * slot_bytes_); });
      }
    }
    stream_.synchronize();
    if (error_) std::rethrow_exception(error_);
  }

 private:
  int readers() const { return static_cast<int>(std::min(kReaderThreads, pieces_.size())); }

  void read(std::byte* slot) {
    try {
      device_.bind_thread();
      const std::unique_ptr<Event> copied = device_.make_event();
      for (std::size_t index = next_++; index < pieces_.size(); index = next_++) {
        const Matrix host = upload_values(pieces_[index], slot);
        read_piece(pieces_[index], host);
        send(pieces_[index], host, *copied);
        copied->synchronize();
      }
    } catch (...) {
      next_ = pieces_.size();
      const std::scoped_lock lock(mutex_);
      if (!error_) error_ = std::current_exception();
    }
  }

  void send(const Transfer& piece, const Matrix& host, Event& copied) {
    const Matrix& out = piece.out.values;
    const bool as_stored =
        host.dtype == out.dtype && (out.rows == 1 || out.stride == out.cols) && !piece.round_to_fp8;
    const std::scoped_lock lock(mutex_);
    stream_.copy(as_stored ? out.data : scratch_.data(), host.data, host.bytes());
    stream_.record(copied);
    if (as_stored) return;
    Operand in{upload_values(piece, scratch_.data()), piece.scaling, piece.scales};
    if (piece.round_to_fp8) {
      const Operand fp8{{scratch_.data() + slot_bytes_, DType::kFp8, out.rows, out.cols},
                        Scaling::kRow,
                        reinterpret_cast<float*>(scratch_.data() + 2 * slot_bytes_)};
      tokenmill::run(QuantiseWeights{in.values, fp8}, stream_);
      in = fp8;
    }
    if (out.dtype == DType::kFp8 && host.dtype != DType::kFp8) {
      return tokenmill::run(QuantiseWeights{in.values, piece.out}, stream_);
    }
    tokenmill::run(Convert{.in = in, .out = piece.out}, stream_);
  }

  const std::vector<Transfer> pieces_;
  Device& device_;
  Stream& stream_;
  std::int64_t slot_bytes_ = 0;
  Buffer host_;
  Buffer scratch_;
  std::atomic<std::size_t> next_ = 0;
  std::mutex mutex_;  // for the stream and the error
  std::exception_ptr error_;
};

}  // namespace

void run_transfers(const std::vector<Transfer>& transfers, Device& device, Stream& stream,
                   std::int64_t upload_bytes) {
  TransferRun(cut_transfers(transfers, upload_bytes), device, stream).run();
}

}  // namespace tokenmill

// The ops that treat each row alone.

#include <algorithm>

#include "kernels/common/cuda/rows.cuh"
#include "kernels/pointwise/cuda/gate.cuh"
#include "kernels/pointwise/pointwise.h"

namespace tokenmill {
namespace linear {
namespace {

// A source gives a chunk in two steps, so that a thread's loads are all on their way at once.
template <class T, bool kSigmoidal>
struct GluSource {
  Matrix gate_up;
  Activation activation;
  Gate gate = Gate::of(activation);

  struct Loaded {
    Packed<T, kChunk> gate;
    Packed<T, kChunk> up;
  };
  __device__ Loaded load(std::int64_t row, int col) const {
    const T* first = static_cast<const T*>(gate_up.data) + row * gate_up.stride + col;
    return {read_packed<kChunk>(first), read_packed<kChunk>(first + gate_up.cols / 2)};
  }
  __device__ void compute(const Loaded& loaded, Chunk& values) const {
    Chunk up;
    unpack(loaded.gate, values);
    unpack(loaded.up, up);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      values[i] = kSigmoidal ? gate(values[i], up[i]) : activate(activation, values[i], up[i]);
    }
    unpack(pack<T>(values), values);
  }
};

// Aligned 16-bit rows. `ConvertSource` takes anything, and so waits for each load in turn.
template <class T>
struct HalfSource {
  Matrix in;

  using Loaded = Packed<T, kChunk>;
  __device__ Loaded load(std::int64_t row, int col) const {
    return read_packed<kChunk>(static_cast<const T*>(in.data) + row * in.stride + col);
  }
  __device__ static void compute(const Loaded& loaded, Chunk& values) { unpack(loaded, values); }
};

struct ConvertSource {
  Operand in;

  struct Loaded {
    Chunk values;
    float scale;
  };
  __device__ Loaded load(std::int64_t row, int col) const {
    Loaded loaded;
    loaded.scale = in.scaling == Scaling::kNone ? 1 : in.scales[scale_index(in, row, col)];
    load_values(in.values, row, col, loaded.values);
    return loaded;
  }
  __device__ static void compute(const Loaded& loaded, Chunk& values) {
#pragma unroll
    for (int i = 0; i < kChunk; ++i) values[i] = loaded.values[i] * loaded.scale;
  }
};

constexpr int kMapHeld = 2;

// The blocks along y share a row. A row scale needs one block per row, which computes twice
// whatever it cannot hold.
template <class Source>
__global__ void __launch_bounds__(kMostRowThreads)
    map_rows_kernel(const __grid_constant__ Source source, const __grid_constant__ Operand out) {
  const int cols = static_cast<int>(out.values.cols);
  const int step = static_cast<int>(blockDim.x) * kChunk;
  const int first = static_cast<int>(blockIdx.y * kMapHeld * step + threadIdx.x * kChunk);
  release_next_kernel();
  RowWriter writer(out);
  wait_for_previous_kernel();

  typename Source::Loaded loaded[kMapHeld] = {};
  Chunk held[kMapHeld];
#pragma unroll
  for (int i = 0; i < kMapHeld; ++i) {
    if (first + i * step < cols) loaded[i] = source.load(blockIdx.x, first + i * step);
  }
#pragma unroll
  for (int i = 0; i < kMapHeld; ++i) source.compute(loaded[i], held[i]);
  if (writer.needs_row_scale()) {
    float largest = 0;
#pragma unroll
    for (const Chunk& values : held) largest = largest_magnitude(values, largest);
    Chunk values;
#pragma unroll 1
    for (int col = first + kMapHeld * step; col < cols; col += step) {
      source.compute(source.load(blockIdx.x, col), values);
      largest = largest_magnitude(values, largest);
    }
    writer.set_row_scale(largest);
#pragma unroll 1
    for (int col = first + kMapHeld * step; col < cols; col += step) {
      source.compute(source.load(blockIdx.x, col), values);
      writer.write(values, col);
    }
  }
#pragma unroll
  for (int i = 0; i < kMapHeld; ++i) writer.write(held[i], first + i * step);
}

constexpr int kQuantiseWarps = 8;

// A block per row. In the search, a lane has a candidate and a warp has a share of the row.
__global__ void quantise_weights_kernel(const __grid_constant__ QuantiseWeights op) {
  static_assert(QuantiseWeights::kCandidates == 32);
  __shared__ float slots[32];
  __shared__ float errors[kQuantiseWarps][32];
  const auto for_chunks = [&](std::int64_t first, int step, const auto& body) {
    for (std::int64_t col = first * kChunk; col < op.in.cols; col += step * kChunk) {
      Chunk values;
      load_values(op.in, blockIdx.x, col, values);
      body(values, col);
    }
  };
  float largest = 0;
  for_chunks(threadIdx.x, blockDim.x, [&](const Chunk& values, std::int64_t) {
    largest = largest_magnitude(values, largest);
  });
  largest = reduce_block(largest, slots, Larger{});

  const int lane = threadIdx.x % 32;
  float scale = QuantiseWeights::candidate(largest, lane);
  float inverse = inverse_scale(scale);
  float squares = 0;
  for_chunks(threadIdx.x / 32, kQuantiseWarps, [&](const Chunk& values, std::int64_t) {
#pragma unroll
    for (const float stored : values) {
      const float value = __fmul_rn(stored, inverse);
      const float split = __fmul_rn(value, QuantiseWeights::kSplitter);
      const float error = split - (split - value) - value;
      squares += error * error;
    }
  });
  errors[threadIdx.x / 32][lane] = squares * scale * scale;
  __syncthreads();
  squares = 0;
  for (const auto& of_warp : errors) squares += of_warp[lane];
  const unsigned bits = __float_as_uint(squares);  // not negative, so they order as integers
  scale =
      __shfl_sync(kAllLanes, scale,
                  __ffs(__ballot_sync(kAllLanes, bits == __reduce_min_sync(kAllLanes, bits))) - 1);

  if (threadIdx.x == 0) op.out.scales[blockIdx.x] = scale;
  inverse = inverse_scale(scale);
  for_chunks(threadIdx.x, blockDim.x, [&](Chunk& values, std::int64_t col) {
#pragma unroll
    for (float& value : values) value *= inverse;
    store_values(values, op.out.values, blockIdx.x, col);
  });
}

__global__ void embed_kernel(const Embed op) {
  release_next_kernel();
  wait_for_previous_kernel();
  const int id = op.ids[blockIdx.x];
  const auto* source = op.table.at<const uint4>(id);
  auto* destination = op.out.at<uint4>(blockIdx.x);
  const std::int64_t count = op.out.cols * size_of(op.out.dtype) / sizeof(uint4);
  for (std::int64_t i = threadIdx.x; i < count; i += blockDim.x)
    destination[i] = id < 0 || id >= op.table.rows ? uint4{} : source[i];
}

__global__ void fill_random_kernel(const FillRandom op) {
  const std::uint64_t key = op.row_key(blockIdx.x);
  for (std::int64_t chunk = std::int64_t{blockIdx.y} * blockDim.x + threadIdx.x;
       chunk * kChunk < op.out.cols; chunk += std::int64_t{gridDim.y} * blockDim.x) {
    Chunk values;
    FillRandom::draw(key, 2 * chunk, values);
    FillRandom::draw(key, 2 * chunk + 1, values + 4);
#pragma unroll
    for (float& value : values) value = __fadd_rn(__fmul_rn(value, op.spread), op.mean);
    store_values(values, op.out, blockIdx.x, chunk * kChunk);
  }
}

template <class Source>
void map_rows(const Source& source, const Operand& out, CudaStream& stream) {
  const Matrix& shape = out.values;
  require(shape.cols < (1 << 27), "a row of {} values is too long for the GPU", shape.cols);
  const bool whole_rows = out.scaling == Scaling::kRow;
  const int threads = threads_for_row(shape.cols, kMapHeld, whole_rows ? kMostRowThreads : 128);
  const dim3 blocks(shape.rows, whole_rows ? 1 : ceil_div(shape.cols, threads * kMapHeld * kChunk));
  launch(map_rows_kernel<Source>, {.blocks = blocks, .threads = threads, .pdl = true}, stream,
         source, out);
}

}  // namespace
}  // namespace linear

void run_cuda(const Glu& op, CudaStream& stream) {
  validate(op);
  linear::require_whole_chunks(op.gate_up.col_range(0, op.out.values.cols), Glu::kName);
  with_half_type(op.gate_up.dtype, Glu::kName, [&]<class T>(T) {
    if (op.activation.is_sigmoidal()) {
      return linear::map_rows(linear::GluSource<T, true>{op.gate_up, op.activation}, op.out,
                              stream);
    }
    linear::map_rows(linear::GluSource<T, false>{op.gate_up, op.activation}, op.out, stream);
  });
}

void run_cuda(const Convert& op, CudaStream& stream) {
  validate(op);
  const Matrix& in = op.in.values;
  if (size_of(in.dtype) != 2 || !linear::has_whole_chunks(in)) {
    return linear::map_rows(linear::ConvertSource{op.in}, op.out, stream);
  }
  with_half_type(in.dtype, Convert::kName,
                 [&]<class T>(T) { linear::map_rows(linear::HalfSource<T>{in}, op.out, stream); });
}

void run_cuda(const QuantiseWeights& op, CudaStream& stream) {
  validate(op);
  launch(linear::quantise_weights_kernel,
         {.blocks = dim3(op.in.rows), .threads = 32 * linear::kQuantiseWarps}, stream, op);
}

void run_cuda(const Embed& op, CudaStream& stream) {
  validate(op);
  linear::require_whole_chunks(op.table, Embed::kName);
  linear::require_whole_chunks(op.out, Embed::kName);
  launch(linear::embed_kernel,
         {.blocks = dim3(op.out.rows),
          .threads = linear::threads_for_row(op.out.cols, 1, 512),
          .pdl = true},
         stream, op);
}

void run_cuda(const FillRandom& op, CudaStream& stream) {
  constexpr int kPerThread = 4;
  const int threads = linear::threads_for_row(op.out.cols, kPerThread, 256);
  const std::int64_t across = ceil_div(op.out.cols, threads * kPerThread * linear::kChunk);
  launch(linear::fill_random_kernel,
         {.blocks = dim3(op.out.rows, std::min<std::int64_t>(across, 1024)), .threads = threads},
         stream, op);
}

}  // namespace tokenmill

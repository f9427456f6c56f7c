#pragma once

#include <cstring>
#include <set>
#include <string>
#include <vector>

#include "checkpoint/weight_recipe.h"
#include "kernels/pointwise/pointwise.h"
#include "kernels/q4/repack.h"

namespace tokenmill {

// What a dummy tensor is drawn from.
struct DummyValues {
  float mean = 0;
  float deviation = 0;
};

// Ranks that hold the same part of a tensor draw the same values.
std::uint64_t dummy_seed(const std::string& name, const Slice& rows, const Slice& cols);

// A few floats that are computed from tensors and stay on the host. An update of the weights may
// change them between steps, so a layer reads them whenever it runs.
template <class T>
using Derived = std::shared_ptr<const T>;

// These are as in `WeightRecipe::Derivation`.
struct DerivedFrom {
  std::vector<std::string> modules{};
  std::vector<std::string> needs{};
};

// Gives layers their weights, from a checkpoint or at random. A model is built twice over it. The
// first time is a dry run: every tensor is checked and the memory is counted, and no pointer is
// real. After `reserve`, the second build gets its places in one allocation, which `finish` fills.
class WeightLoader {
 public:
  struct Options {
    bool dummy = false;
    bool quantize = false;  // what is not quantised to FP8 by rows, unless the checkpoint has FP8
  };

  WeightLoader(const ModelConfig& config, const Options& options, Device& device);
  // Over the tensors of an update. It allocates nothing, and `finish` fills what it is told to.
  WeightLoader(QuantizationScheme scheme, TensorIndex tensors, Device& device);

  bool dummy() const { return options_.dummy; }
  bool quantizes() const { return options_.quantize && !scheme_.has_fp8(); }
  const Device& device() const { return device_; }
  const QuantizationScheme& scheme() const { return scheme_; }
  // After the dry run: the formats' names, such as "awq" or "fp8+nvfp4". Empty for none.
  std::string quantization() const;

  // Adds the tensors that a folder inside the model's holds, as those of a module of its name.
  void add_folder(const std::string& name);

  // Null if the checkpoint lacks it, and always for dummy weights.
  const StoredTensor* find(const std::string& name) { return find_first({name}); }
  const StoredTensor& get(const std::string& name) { return get_first({name}); }
  // The same for the first of several names that is stored. An error gives the last.
  const StoredTensor* find_first(const std::vector<std::string>& names);
  const StoredTensor& get_first(const std::vector<std::string>& names);
  // Whether the checkpoint has this tensor, or one under this module.
  bool stores(const std::string& path) const;
  // Says that the tensors whose names start so have a use, on other ranks.
  void leave_to_others(const std::string& prefix);
  // Whether the checkpoint has both, with the same values.
  bool duplicates(const std::string& name, const std::string& other);

  Matrix allocate(std::int64_t rows, std::int64_t cols, DType dtype);
  std::byte* allocate_zeros(std::int64_t bytes);
  const std::int32_t* upload_indices(const std::vector<std::int32_t>& values);
  float* upload(std::vector<float> values);
  void upload(std::vector<float> values, const Matrix& out);  // to one row, of any type but FP8
  // Fills `transfer.out` from the named matrix. Dummy FP8 values span the type's whole range.
  void fill(const std::string& name, Transfer transfer, const DummyValues& dummy);
  // The same for a tensor of more dimensions, all but the last of which make the matrix's rows.
  void fill(const std::string& name, const Shape& shape, Transfer transfer,
            const DummyValues& dummy);
  // Fills `out`, one row, with 1 + the named vector, which is how `dummy` describes it too.
  void fill_one_plus(const std::string& name, const Matrix& out, const DummyValues& dummy);
  // Fills one row from a slice of the named vector.
  void fill_vector(const std::string& name, const Slice& slice, const Matrix& out,
                   const DummyValues& dummy);
  // Zeros for the columns, if any, that follow the values of a weight.
  void fill_padding(const Matrix& out);
  // Only if it `places`. These run after the uploads of values above.
  void add(const std::vector<Upload>& uploads);
  void add(const FillQ4& fill) { q4_fills_.push_back(fill); }

  template <class T, class Compute>
  Derived<T> derive(const DerivedFrom& from, const Compute& compute) {
    auto value = std::make_shared<T>(compute(*this));
    const auto again = [value, compute](WeightLoader& update) {
      const T fresh = compute(update);
      // NOLINTNEXTLINE(bugprone-suspicious-memory-comparison): a graph has frozen the bits
      if (std::memcmp(&fresh, value.get(), sizeof(T)) == 0) return;
      update.changes_derived_ = true;
      update.on_finish([value, fresh] { *value = fresh; });
    };
    note_derivation({{from.modules, again}, from.needs});
    return value;
  }

  // What the recipe cannot learn from the calls above; see `WeightRecipe`.
  void note_tensor(const std::string& name, std::optional<Shape> shape);
  void note_fp8(const std::string& name, const std::string& scale_group);
  void note_fixed(const std::string& module, const char* reason);
  void note_view(const std::string& name, WeightRecipe::View view);
  // Two names for one tensor, of which one has been filled.
  void note_tie(const std::string& name, const std::string& other);
  void note_rule(WeightRecipe::Rule rule);
  // All that is built from now on only drafts.
  void note_drafter() { drafts_ = !dry_run_; }

  // For the rules of an update: adds or replaces a tensor; leaves a change on the host to `finish`.
  void put(const StoredTensor& tensor) { tensors_[tensor.name] = tensor; }
  void on_finish(std::function<void()> change) { changes_.push_back(std::move(change)); }
  const TensorIndex& tensors() const { return tensors_; }
  bool changes_derived() const { return changes_derived_; }
  void add(const Transfer& transfer) { transfers_.push_back(transfer); }

  // Counts a quantised layer by how it will run. One that is skipped will not.
  void count_fp8_layer(bool dequantised) {
    (dequantised ? dequantised_layers_ : fp8_layers_) += skips_ ? 0 : 1;
  }
  void count_q4_layer(bool dequantised) { unpacked_layers_ += dequantised && !skips_ ? 1 : 0; }

  // While it skips, layers are checked as in a dry run, and take no memory.
  bool skips() const { return skips_; }
  void set_skipping(bool skips) { skips_ = skips; }
  // Whether what is being built will run.
  bool places() const { return !dry_run_ && !skips_; }

  std::int64_t bytes() const { return bytes_; }
  // After the dry run of a whole model: throws `CheckpointError` if the config leaves out weights
  // of the decoder's layers, because the model would then not be the one that was trained. Other
  // tensors that nothing has asked for, such as a vision tower's, are only logged.
  void check_unused() const;
  std::vector<std::string> unused_tensors() const;
  bool cut_short() const { return cut_short_; }
  // Ends the dry run, with `OutOfMemory` if the weights do not fit.
  void reserve();
  // Fills the weights and hands over their memory. The stream is idle afterwards.
  Buffer finish(Stream& stream);
  // After that.
  WeightRecipe take_recipe();

 private:
  void fill_dummy(const std::string& name, const Transfer& transfer, const DummyValues& dummy);
  void note_derivation(WeightRecipe::Derivation derivation);

  Options options_;
  Device& device_;
  std::string folder_;
  bool cut_short_;  // the caller chose the number of layers
  QuantizationScheme scheme_;
  TensorIndex tensors_;
  std::set<std::string> used_;
  std::map<std::pair<std::string, std::string>, bool> duplicates_;

  bool dry_run_ = true;
  bool skips_ = false;
  std::int64_t bytes_ = 0;
  int fp8_layers_ = 0;
  int dequantised_layers_ = 0;
  int unpacked_layers_ = 0;
  Buffer memory_;
  std::vector<Matrix> zeroed_;
  std::vector<std::pair<Matrix, std::vector<float>>> uploads_;
  std::vector<FillRandom> fills_;
  std::vector<FillQ4> q4_fills_;
  std::vector<Transfer> transfers_;
  std::vector<Upload> q4_uploads_;
  std::vector<std::function<void()>> changes_;
  bool changes_derived_ = false;
  bool drafts_ = false;
  WeightRecipe recipe_;
};

}  // namespace tokenmill

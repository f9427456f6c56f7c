#include "checkpoint/q4_weights.h"

#include <algorithm>

#include "checkpoint/q4_uploads.h"

namespace tokenmill {
namespace {

constexpr int kLeastIntegerGroup = 32;

// Kernels need each group to be a run of columns that starts at a multiple of its size.
bool needs_column_order(const PackedModule& module, const Slice& inputs) {
  const Q4Format& stored = module.format;
  if (stored.codes != Q4Codes::kInteger) return inputs.first % stored.group != 0;
  return !module.groups.empty() ||
         q4_integer_group(stored.group, inputs.first) < kLeastIntegerGroup;
}

// A rank has some of the inputs of each scattered group, and the least group pads those least.
Q4Format held_q4_format(Q4Format format, const Slice& inputs, bool ordered) {
  if (format.codes != Q4Codes::kInteger) return format;
  format.group = ordered && !inputs.is_whole()
                     ? kLeastIntegerGroup
                     : std::max(kLeastIntegerGroup, q4_integer_group(format.group, inputs.first));
  return format;
}

// As `Q4Weight::order` and `RepackQ4::groups`, of one expert.
struct SortedColumns {
  std::vector<std::int32_t> order{};
  std::vector<std::int32_t> groups{};
};

// The inputs by their stored groups, each padded to a multiple of `held_group`.
SortedColumns sort_columns(const PackedModule& module, const Slice& inputs, int held_group) {
  std::vector<std::vector<std::int32_t>> members(stored_group_count(module.format, inputs.total));
  for (int own = 0; own < inputs.count; ++own) {
    const std::int64_t input = inputs.first + own;
    members[module.groups.empty() ? input / module.format.group : module.groups[input]].push_back(
        own);
  }
  SortedColumns columns;
  for (int group = 0; group < std::ssize(members); ++group) {
    columns.order.insert(columns.order.end(), members[group].begin(), members[group].end());
    columns.order.resize(round_up(std::ssize(columns.order), held_group), -1);
    columns.groups.resize(columns.order.size() / held_group, group);
  }
  return columns;
}

// Of all experts in turn, each padded to the longest.
SortedColumns sort_expert_columns(const LinearSpec& spec, const std::vector<PackedModule>& modules,
                                  const Q4Weight& weight) {
  std::vector<SortedColumns> experts;
  std::size_t most = 0;
  std::int64_t end = 0;
  for (std::size_t i = 0; i < modules.size(); ++i) {
    end += spec.parts[i].outputs.count;
    while (std::ssize(experts) * weight.outputs < end) {
      experts.push_back(sort_columns(modules[i], spec.inputs, weight.format.group));
      most = std::max(most, experts.back().groups.size());
    }
  }
  SortedColumns all;
  for (SortedColumns& own : experts) {
    own.order.resize(most * weight.format.group, -1);
    own.groups.resize(most, 0);
    all.order.insert(all.order.end(), own.order.begin(), own.order.end());
    all.groups.insert(all.groups.end(), own.groups.begin(), own.groups.end());
  }
  return all;
}

// `groups` are those of all experts, if the weight has an order.
RepackQ4 repack_part(const LinearPart& part, const PackedModule& module, const Slice& inputs,
                     const Q4Weight& to, std::int64_t row, const std::int32_t* groups) {
  return {.to = to,
          .first_row = row,
          .rows = part.outputs.count,
          .first_output = part.outputs.first,
          .output_step = part.step,
          .first_input = inputs.first,
          .stored_group = module.format.group,
          .groups = groups == nullptr ? nullptr
                                      : groups + row / to.outputs * (to.inputs / to.format.group),
          .zero_offset = module.zero_offset};
}

// Neighbouring parts whose rows meet in their tensor, like gate and up rows that alternate, are
// read together.
void fill_q4_weight(const LinearSpec& spec, const std::vector<PackedModule>& modules,
                    const Q4Weight& weight, const std::int32_t* groups, WeightLoader& loader) {
  std::vector<RepackQ4> ops;
  std::int64_t row = 0;
  for (std::size_t i = 0; i < modules.size(); ++i) {
    const LinearPart& part = spec.parts[i];
    ops.push_back(repack_part(part, modules[i], spec.inputs, weight, row, groups));
    row += part.outputs.count;
    if (i + 1 < modules.size() && spec.parts[i + 1].module == part.module) {
      const auto [first, end] = stored_span(ops.back());
      const std::int64_t next = spec.parts[i + 1].outputs.first;
      if (next >= first && next <= end) continue;
    }
    loader.add(repacking_uploads(modules[i], part.outputs.total, spec.inputs, ops));
    ops.clear();
  }
}

}  // namespace

bool fit_one_q4_weight(const LinearSpec& spec, const std::vector<PackedModule>& modules) {
  // Only stacked parts span experts, and their groups are never scattered.
  const std::size_t per_expert = std::max<std::size_t>(modules.size() / spec.experts, 1);
  for (std::size_t i = 0; i < modules.size(); ++i) {
    if (!modules[i].present() || modules[i].format != modules.front().format) return false;
    if (modules[i].groups != modules[i - i % per_expert].groups) return false;
  }
  return true;
}

Weight load_q4_weight(const LinearSpec& spec, const std::vector<PackedModule>& modules, DType dtype,
                      float deviation, WeightLoader& loader) {
  const bool ordered = std::ranges::any_of(
      modules, [&](const PackedModule& module) { return needs_column_order(module, spec.inputs); });
  Q4Weight weight{.format = held_q4_format(modules.front().format, spec.inputs, ordered),
                  .experts = spec.experts,
                  .outputs = spec.outputs() / spec.experts,
                  .inputs = spec.inputs.count};
  if (weight.format.codes == Q4Codes::kInteger && loader.device().kind() == DeviceKind::kCuda) {
    weight.format.scales = dtype;
  }
  const std::int32_t* groups = nullptr;
  if (ordered) {
    const SortedColumns columns = sort_expert_columns(spec, modules, weight);
    weight.inputs = std::ssize(columns.order) / weight.experts;
    weight.order = loader.upload_indices(columns.order);
    groups = loader.upload_indices(columns.groups);
  }
  if (weight.format == kNvFp4) {
    std::vector<float> scales;
    for (std::size_t i = 0; i < modules.size(); ++i) {
      scales.insert(scales.end(), spec.parts[i].outputs.count, modules[i].output_scale);
    }
    weight.output_scales = loader.upload(std::move(scales));
  }
  validate(weight, spec.parts.front().module.c_str());
  const bool padded = weight.inputs != spec.inputs.count || weight.inputs % q4::kChunkInputs != 0 ||
                      weight.outputs % q4::kStripRows != 0;
  weight.data = padded ? loader.allocate_zeros(q4_bytes(weight))
                       : loader.allocate(1, q4_bytes(weight), DType::kFp8).at<std::byte>(0);
  if (loader.places() && !loader.dummy()) fill_q4_weight(spec, modules, weight, groups, loader);
  std::int64_t row = 0;
  for (std::size_t i = 0; loader.places() && loader.dummy() && i < modules.size(); ++i) {
    const LinearPart& part = spec.parts[i];
    loader.add(FillQ4{weight, row, part.outputs.count,
                      dummy_seed(part.module, part.outputs, spec.inputs), deviation});
    row += part.outputs.count;
  }
  return {.format = {.element = dtype, .q4 = weight.format},
          .outputs = spec.outputs(),
          .inputs = spec.inputs.count,
          .q4 = weight};
}

void dequantise_part(const LinearPart& part, const PackedModule& module, const Slice& inputs,
                     const Matrix& out, ThreadPool& pool) {
  const bool ordered = needs_column_order(module, inputs);
  Q4Weight weight{.format = held_q4_format(module.format, inputs, ordered),
                  .outputs = out.rows,
                  .inputs = inputs.count};
  SortedColumns columns;
  if (ordered) {
    columns = sort_columns(module, inputs, weight.format.group);
    weight.inputs = std::ssize(columns.order);
    weight.order = columns.order.data();
  }
  const std::vector<float> output_scales(out.rows, module.output_scale);
  weight.output_scales = output_scales.data();
  std::vector<std::byte> packed(q4_bytes(weight));
  weight.data = packed.data();
  const RepackQ4 op =
      repack_part(part, module, inputs, weight, 0, ordered ? columns.groups.data() : nullptr);
  CpuStream stream(pool);
  for (const Upload& upload : repacking_uploads(module, part.outputs.total, inputs, {op})) {
    std::vector<std::byte> stored(upload.bytes);
    upload.read(stored.data());
    upload.convert(stored.data(), stream);
  }
  run(DequantiseQ4{.in = weight, .out = out}, stream);
}

std::vector<Upload> dequantising_uploads(const LinearPart& part, const PackedModule& module,
                                         const Slice& inputs, const Matrix& out) {
  const std::int64_t step = ceil_div(kUploadBytes, out.cols * size_of(out.dtype));
  std::vector<Upload> uploads;
  for (std::int64_t row = 0; row < out.rows; row += step) {
    LinearPart piece = part;
    piece.outputs.first += row * part.step;
    piece.outputs.count = std::min(step, out.rows - row);
    const Matrix rows = out.row_range(row, piece.outputs.count);
    const auto read = [=](std::byte* host) {
      ThreadPool pool(1);
      dequantise_part(piece, module, inputs, {host, rows.dtype, rows.rows, rows.cols}, pool);
    };
    uploads.push_back({.bytes = rows.bytes(), .read = read, .target = rows.data});
  }
  return uploads;
}

}  // namespace tokenmill

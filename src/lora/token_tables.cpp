#include "lora/token_tables.h"

#include <algorithm>

#include "base/error.h"
#include "kernels/common/cpu/rows.h"
#include "lora/fetched_rows.h"

namespace tokenmill {
namespace {

// The tokens that the module's tensors have rows for, or 0 if none has a row for each.
std::int64_t stated_tokens(const PeftModule& module, bool embedding) {
  if (module.base != nullptr && !module.base->stored.shape.empty()) {
    return module.base->stored.shape.front();
  }
  const PeftTensor* factor = embedding ? module.down : module.up;
  return factor != nullptr && factor->stored.shape.size() == 2
             ? factor->stored.shape[embedding ? 1 : 0]
             : 0;
}

void read_trained_rows(const PeftFiles& files, const std::vector<std::int64_t>* tokens,
                       std::int64_t width, TokenTable& table) {
  require<CheckpointError>(tokens != nullptr,
                           "{} has {}, and trainable_token_indices does not say for which tokens",
                           files.origin, table.trained->stored.name);
  files.require_shape(table.trained, {std::ssize(*tokens), width});
  for (std::int64_t row = 0; row < std::ssize(*tokens); ++row)
    table.trained_rows[(*tokens)[row]] = row;
}

// For each of this rank's tokens, what its bias has more than the model's.
std::vector<float> bias_changes(const TokenTable& table, const AdapterTarget& target, DType dtype,
                                Stream& stream) {
  const Slice& held = target.held_tokens();
  if (table.bias == nullptr || held.count == 0) return std::vector<float>(held.count);
  const Matrix& bias = target.tokens->bias;
  std::vector<float> model(std::max(bias.cols, held.total));
  FetchedRows({{bias.dtype}, 1, bias.cols, bias.data}, 0, 1, stream).load(0, model.data());
  std::vector<float> changes = table.bias->read(held.first, held.count);
  round_values(changes.data(), held.count, dtype);
  for (std::int64_t i = 0; i < held.count; ++i) changes[i] -= model[held.first + i];
  return changes;
}

}  // namespace

std::pair<const PeftTensor*, std::vector<float>> TokenTable::read(std::int64_t token) const {
  const auto found = trained_rows.find(token);
  const PeftTensor* tensor = found != trained_rows.end() ? trained : whole;
  const std::int64_t row = found != trained_rows.end() ? found->second : token;
  const std::int64_t width = tensor->stored.shape[1];
  return {tensor, tensor->read(row * width, width)};
}

AdapterVocabulary::AdapterVocabulary(const PeftFiles& files, std::span<const PeftModule> modules,
                                     std::span<const AdapterTarget> targets) {
  // A model may have further embeddings, after its first.
  int embedding = -1;
  int head = -1;
  for (int index = 0; index < std::ssize(targets); ++index) {
    if (!targets[index].tokens) continue;
    tables_[index] = {};
    names_[index] = targets[index].module;
    if (!targets[index].embedding) head = index;
    if (targets[index].embedding && embedding < 0) embedding = index;
  }
  const AdapterTarget& last = targets[head >= 0 ? head : embedding];  // an encoder has no head
  model_size_ = static_cast<int>(last.held_tokens().total);
  const bool tied = last.tokens->tied;

  std::int64_t stated = 0;
  for (const PeftModule& module : modules) {
    const int index = module.targets.front();
    if (!targets[index].tokens) continue;
    names_[index] = module.name;
    tables_[index] = {.whole = module.base, .bias = module.bias, .trained = module.trained};
    if (index != embedding && index != head) continue;
    stated = std::max(stated, stated_tokens(module, targets[index].embedding));
  }
  std::int64_t past_trained = 0;
  for (auto& [index, table] : tables_) {
    const auto* tokens = files.config.trainable_tokens(names_[index], index == embedding);
    // PEFT may save a tied head's trainable rows too, which are the embedding's.
    if (index == head && tied && tokens == nullptr) table.trained = nullptr;
    if (table.trained == nullptr) continue;
    read_trained_rows(files, tokens, targets[index].weight.inputs, table);
    if (table.trained_rows.empty()) continue;
    past_trained = std::max(past_trained, table.trained_rows.rbegin()->first + 1);
  }
  const std::int64_t size = stated > 0 ? stated : std::max<std::int64_t>(model_size_, past_trained);
  const std::int64_t room = last.tokens->most_added;
  require<CheckpointError>(size <= model_size_ + room,
                           "{} adds {} tokens to the model's {}, and lora_extra_vocab_size is {}; "
                           "raise it",
                           files.origin, size - model_size_, model_size_, room);
  require<CheckpointError>(past_trained <= size,
                           "{}: trainable_token_indices has {}, and its vocabulary has {} tokens",
                           files.origin, past_trained - 1, size);
  size_ = static_cast<int>(size);

  if (tied) follow_tie(embedding, head, files.config);
  for (const auto& [index, table] : tables_) {
    require<CheckpointError>(
        table.trained != nullptr ||
            files.config.trainable_tokens(names_[index], index == embedding) == nullptr,
        "{} lacks the rows of {} that trainable_token_indices names", files.origin, names_[index]);
    check(files, index, targets[index]);
  }
}

// Both read one tensor, until `modules_to_save` gives either a copy.
void AdapterVocabulary::follow_tie(int embedding, int head, const PeftConfig& config) {
  TokenTable& input = tables_[embedding];
  TokenTable& output = tables_[head];
  const bool copied = config.saves_whole(names_[embedding]) || config.saves_whole(names_[head]);
  if (copied && !config.keeps_tie()) return;
  if (input.whole == nullptr) input.whole = output.whole;
  if (output.whole == nullptr) output.whole = input.whole;
  if (output.trained != nullptr) return;
  output.trained = input.trained;
  output.trained_rows = input.trained_rows;
}

void AdapterVocabulary::check(const PeftFiles& files, int index,
                              const AdapterTarget& target) const {
  const TokenTable& table = tables_.at(index);
  const std::string& name = names_.at(index);
  const std::int64_t tokens = resized(target).held_tokens().total;
  const std::int64_t added = tokens - target.held_tokens().total;
  files.require_shape(table.whole, {tokens, target.weight.inputs});
  files.require_shape(table.bias, {tokens});
  require<CheckpointError>(table.whole != nullptr || !files.config.saves_whole(name),
                           "{} lacks the weight of {}, which modules_to_save names", files.origin,
                           name);
  const std::int64_t trained =
      std::distance(table.trained_rows.lower_bound(tokens - added), table.trained_rows.end());
  require<CheckpointError>(table.whole != nullptr || trained >= added,
                           "{} adds {} tokens, and lacks their rows of {}; train it with that in "
                           "modules_to_save, or save "
                           "it with save_embedding_layers=True",
                           files.origin, added, name);
  const bool biased = target.tokens->bias.present();
  require<CheckpointError>(biased || table.bias == nullptr,
                           "{} has a bias for {}, and the model has none", files.origin, name);
  // PEFT drops the bias of a head that it ties to a copy of the embedding.
  const bool untold = added > 0 || (files.config.keeps_tie() && table.whole != nullptr);
  require<CheckpointError>(
      !biased || table.bias != nullptr || !untold,
      "{} lacks the bias of {}; train it with that in modules_to_save, without "
      "ensure_weight_tying",
      files.origin, name);
}

AdapterTarget AdapterVocabulary::resized(const AdapterTarget& target) const {
  if (size_ == model_size_) return target;
  AdapterTarget own = target;
  Slice& held = own.embedding ? own.inputs : own.outputs.front();
  held = {held.first,
          std::clamp<std::int64_t>(size_ - held.first, 0, held.count + target.tokens->added),
          size_};
  if (!own.embedding) own.width = held.count;
  return own;
}

std::vector<OwnRow> find_own_rows(const TokenTable& table, const AdapterTarget& target, DType dtype,
                                  Stream& stream, const std::atomic<bool>& stop) {
  const Slice& held = target.held_tokens();
  const Matrix& weight = target.weight.values();
  const std::int64_t in_model = std::min(held.count, weight.rows);
  std::vector<bool> differs(in_model);
  differs.resize(held.count, true);
  const std::int64_t most = FetchedRows::most_rows(target.weight);
  std::vector<float> model(weight.cols);
  for (std::int64_t first = 0; table.whole != nullptr && first < in_model; first += most) {
    require<EngineStopped>(!stop, "the engine has stopped");
    const std::int64_t count = std::min(most, in_model - first);
    const FetchedRows fetched(target.weight, first, count, stream);
    const std::vector<float> saved =
        table.whole->read((held.first + first) * weight.cols, count * weight.cols);
    for (std::int64_t row = 0; row < count; ++row) {
      fetched.load(row, model.data());
      differs[first + row] = !table.whole->is_copy(
          std::span(saved).subspan(row * weight.cols, weight.cols), model, dtype);
    }
  }
  for (const auto& [token, row] : table.trained_rows) {
    if (token >= held.first && token < held.first + held.count) differs[token - held.first] = true;
  }
  const std::vector<float> biases = bias_changes(table, target, dtype, stream);
  std::vector<OwnRow> rows;
  for (int token = 0; token < held.count; ++token) {
    if (!differs[token] && biases[token] == 0) continue;
    require<CheckpointError>(
        table.whole != nullptr || table.trained_rows.contains(held.first + token),
        "an adapter changes the bias of {}, and lacks its weight", target.module);
    rows.push_back({token, biases[token]});
  }
  return rows;
}

}  // namespace tokenmill

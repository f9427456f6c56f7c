#include "checkpoint/torch_file.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <string_view>

#include "base/error.h"

namespace tokenmill {
namespace {

constexpr std::int64_t kMaxTorchIndexBytes = 1 << 20;  // of the archive's directory, or the pickle
constexpr std::int64_t kMaxTorchCount = std::int64_t{1} << 48;

void require_torch(bool condition, const File& file, const std::string& problem) {
  require<CheckpointError>(
      condition,
      "{} cannot be read: {:.200}; download it again, or convert it to model.safetensors",
      file.path(), problem);
}

// Reads through a small part of a file.
class FilePart {
 public:
  FilePart(const File& file, std::int64_t offset, std::int64_t bytes) : file_(file) {
    require_torch(
        offset >= 0 && bytes >= 0 && bytes <= kMaxTorchIndexBytes && offset <= file.size() - bytes,
        file, "a part of it is missing or too large");
    bytes_ = file.read(offset, bytes);
  }

  std::int64_t position() const { return position_; }
  bool ended() const { return position_ == std::ssize(bytes_); }
  std::string take(std::int64_t count) {
    require_torch(count >= 0 && count <= std::ssize(bytes_) - position_, file_,
                  "a part of it is cut short");
    position_ += count;
    return bytes_.substr(position_ - count, count);
  }
  std::string line() {
    std::string line;
    while (!line.ends_with('\n')) line += take(1);
    line.pop_back();
    return line;
  }
  // Little-endian, and never negative.
  std::int64_t number(std::int64_t bytes) {
    std::uint64_t value = 0;
    require_torch(bytes <= 8, file_, "a number in it is too large");
    std::memcpy(&value, take(bytes).data(), bytes);
    require_torch(value <= kMaxTorchCount, file_, "a number in it is too large");
    return static_cast<std::int64_t>(value);
  }

 private:
  const File& file_;
  std::string bytes_;
  std::int64_t position_ = 0;
};

struct ZipMember {
  std::int64_t offset = 0;
  std::int64_t bytes = 0;
};
using ZipIndex = std::map<std::string, ZipMember>;

// torch.save writes no comment, so the closing records are at fixed places.
ZipMember find_zip_directory(const File& file) {
  constexpr int kEndBytes = 22;
  constexpr int kLocatorBytes = 20;
  FilePart end(file, file.size() - kEndBytes - kLocatorBytes, kEndBytes + kLocatorBytes);
  const bool wide = end.take(kLocatorBytes).starts_with("PK\6\7");
  require_torch(end.take(12).starts_with("PK\5\6"), file,
                "it is not a whole zip archive, as torch.save writes");
  const std::int64_t bytes = end.number(4);
  if (!wide) return {end.number(4), bytes};
  FilePart locator(file, file.size() - kEndBytes - kLocatorBytes + 8, 8);
  FilePart wide_end(file, locator.number(8) + 40, 16);
  const std::int64_t wide_bytes = wide_end.number(8);
  return {wide_end.number(8), wide_bytes};
}

// By name, without the folder that all share.
ZipIndex read_zip_index(const File& file) {
  const ZipMember place = find_zip_directory(file);
  FilePart directory(file, place.offset, place.bytes);
  ZipIndex members;
  while (!directory.ended()) {
    require_torch(directory.take(10).starts_with("PK\1\2"), file, "its directory is damaged");
    require_torch(directory.number(2) == 0, file, "it is compressed");
    directory.take(8);
    std::int64_t packed = directory.number(4);
    std::int64_t bytes = directory.number(4);
    const std::int64_t name_bytes = directory.number(2);
    const std::int64_t extra_bytes = directory.number(2);
    const std::int64_t comment_bytes = directory.number(2);
    directory.take(8);
    std::int64_t header = directory.number(4);
    const std::string name = directory.take(name_bytes);
    const std::int64_t end = directory.position() + extra_bytes + comment_bytes;
    if (extra_bytes > 0 && directory.number(2) == 1) {  // the numbers that need more than 32 bits
      directory.take(2);
      for (std::int64_t* number : {&bytes, &packed, &header}) {
        if (*number == 0xffffffff) *number = directory.number(8);
      }
    }
    directory.take(end - directory.position());
    FilePart local(file, header + 26, 4);
    std::int64_t offset = header + 30 + local.number(2);
    offset += local.number(2);
    require_torch(offset + bytes <= file.size(), file, "it is truncated");
    members[name.substr(name.find('/') + 1)] = {offset, bytes};
  }
  return members;
}

struct TorchStorageType {
  std::string_view global;
  const char* type;
  int bytes;
};
constexpr std::array<TorchStorageType, 7> kTorchStorageTypes{{{"torch.FloatStorage", "F32", 4},
                                                              {"torch.HalfStorage", "F16", 2},
                                                              {"torch.BFloat16Storage", "BF16", 2},
                                                              {"torch.LongStorage", "I64", 8},
                                                              {"torch.IntStorage", "I32", 4},
                                                              {"torch.ByteStorage", "U8", 1},
                                                              {"torch.BoolStorage", "BOOL", 1}}};

// Follows the instructions that a pickled state dict needs. A call is only noted, as a value.
class StateDictReader {
 public:
  explicit StateDictReader(const std::string& path)
      : file_(std::make_shared<const File>(path)), members_(read_zip_index(*file_)) {}

  TensorIndex read() {
    if (const auto order = members_.find("byteorder"); order != members_.end()) {
      expect(FilePart(*file_, order->second.offset, 1).take(1) == "l", "it is not little-endian");
    }
    const ZipMember& place = member("data.pkl");
    FilePart pickle(*file_, place.offset, place.bytes);
    for (auto code = pickle.number(1); code != '.'; code = pickle.number(1)) follow(code, pickle);
    const Value& dictionary = values_[pop(1)[0]];
    TensorIndex tensors;
    for (std::size_t i = 0; i + 1 < dictionary.entries.size(); i += 2) {
      const std::string& name = values_[dictionary.entries[i]].text;
      expect(name.size() <= kMaxNameBytes, "a tensor's name is too long");
      tensors[name] = tensor_of(name, values_[dictionary.entries[i + 1]]);
    }
    return tensors;
  }

 private:
  static constexpr std::size_t kMaxNameBytes = 1024;

  // Values refer to each other by their index in `values_`.
  struct Value {
    std::int64_t number = 0;
    std::string text{};          // of a string, or the name of a global
    std::vector<int> items{};    // of a tuple; for a call, the function and its arguments' tuple
    std::vector<int> entries{};  // of a dictionary: keys and values in turn
  };

  void expect(bool condition, const std::string& problem) const {
    require_torch(condition, *file_, problem);
  }

  const ZipMember& member(const std::string& name) const {
    expect(members_.contains(name), "it lacks " + name);
    return members_.at(name);
  }

  void push(Value value) {
    stack_.push_back(static_cast<int>(values_.size()));
    values_.push_back(std::move(value));
  }
  std::vector<int> pop(std::int64_t count) {
    expect(count >= 0 && count <= std::ssize(stack_), "its pickle is damaged");
    std::vector<int> popped(stack_.end() - count, stack_.end());
    stack_.resize(stack_.size() - count);
    return popped;
  }
  std::vector<int> pop_to_mark() {
    expect(!marks_.empty(), "its pickle is damaged");
    const std::int64_t count = std::ssize(stack_) - marks_.back();
    marks_.pop_back();
    return pop(count);
  }
  int top() const {
    expect(!stack_.empty(), "its pickle is damaged");
    return stack_.back();
  }
  void add_entries(const std::vector<int>& added) {
    std::vector<int>& entries = values_[top()].entries;
    entries.insert(entries.end(), added.begin(), added.end());
  }

  void push_global(FilePart& pickle) {
    std::string name = pickle.line();
    name += "." + pickle.line();
    expect(name == "collections.OrderedDict" || name == kRebuildTensor ||
               name == kRebuildParameter ||
               std::ranges::count(kTorchStorageTypes, name, &TorchStorageType::global) > 0,
           "it names " + name + ", which is no part of a plain state dict");
    push({.text = std::move(name)});
  }

  // The names are those of Python's pickletools.
  void follow(std::int64_t code, FilePart& pickle) {
    switch (code) {
      case 0x80:  // PROTO
        return static_cast<void>(pickle.take(1));
      case '(':  // MARK
        return marks_.push_back(std::ssize(stack_));
      case '}':   // EMPTY_DICT
      case ')':   // EMPTY_TUPLE
      case 'N':   // NONE
      case 0x88:  // NEWTRUE
      case 0x89:  // NEWFALSE
        return push({});
      case 'K':  // BININT1
        return push({.number = pickle.number(1)});
      case 'M':  // BININT2
        return push({.number = pickle.number(2)});
      case 'J':  // BININT
        return push({.number = pickle.number(4)});
      case 0x8a:  // LONG1
        return push({.number = pickle.number(pickle.number(1))});
      case 'X':  // BINUNICODE
        return push({.text = pickle.take(pickle.number(4))});
      case 'c':  // GLOBAL
        return push_global(pickle);
      case 't':  // TUPLE
        return push({.items = pop_to_mark()});
      case 0x85:  // TUPLE1
      case 0x86:  // TUPLE2
      case 0x87:  // TUPLE3
        return push({.items = pop(code - 0x84)});
      case 'R':  // REDUCE
        return push({.items = pop(2)});
      case 'Q':  // BINPERSID: the tuple that names a storage stands for it
        return;
      case 'b':  // BUILD: a state dict's attributes, which say nothing about its tensors
        return static_cast<void>(pop(1));
      case 's':  // SETITEM
        return add_entries(pop(2));
      case 'u':  // SETITEMS
        return add_entries(pop_to_mark());
      case 'q':  // BINPUT
      case 'r':  // LONG_BINPUT
        memo_[pickle.number(code == 'q' ? 1 : 4)] = top();
        return;
      case 'h':    // BINGET
      case 'j': {  // LONG_BINGET
        const auto known = memo_.find(pickle.number(code == 'h' ? 1 : 4));
        expect(known != memo_.end(), "its pickle is damaged");
        return stack_.push_back(known->second);
      }
      default:
        expect(false,
               text("its pickle has instruction {:#x}, which no plain state dict needs", code));
    }
  }

  const Value& item(const Value& tuple, std::size_t index) const {
    expect(index < tuple.items.size(), "it holds something other than tensors");
    return values_[tuple.items[index]];
  }

  StoredTensor tensor_of(const std::string& name, const Value& value) const {
    const Value& call = item(value, 0).text == kRebuildParameter ? item(item(value, 1), 0) : value;
    expect(item(call, 0).text == kRebuildTensor, name + " is not a tensor");
    const Value& arguments = item(call, 1);     // the storage, an offset, the sizes, the strides
    const Value& storage = item(arguments, 0);  // a tag, the type, the member's name
    const auto* type =
        std::ranges::find(kTorchStorageTypes, item(storage, 1).text, &TorchStorageType::global);
    expect(type != kTorchStorageTypes.end(), name + " has no known type");
    const ZipMember& data = member("data/" + item(storage, 2).text);
    const std::int64_t skipped = item(arguments, 1).number * type->bytes;
    StoredTensor tensor{
        .name = name, .type = type->type, .file = file_, .offset = data.offset + skipped};
    tensor.shape.resize(item(arguments, 2).items.size());
    expect(tensor.shape.size() <= 8, name + " has too many dimensions");
    std::int64_t count = 1;
    for (std::size_t axis = tensor.shape.size(); axis-- > 0;) {
      const std::int64_t size = tensor.shape[axis] = item(item(arguments, 2), axis).number;
      expect(size <= 1 || item(item(arguments, 3), axis).number == count,
             name + " is not contiguous");
      expect(!__builtin_mul_overflow(count, size, &count) && count <= kMaxTorchCount,
             name + " is too large");
    }
    tensor.bytes = count * type->bytes;
    expect(skipped + tensor.bytes <= data.bytes, name + " is larger than its storage");
    return tensor;
  }

  static constexpr std::string_view kRebuildTensor = "torch._utils._rebuild_tensor_v2";
  static constexpr std::string_view kRebuildParameter = "torch._utils._rebuild_parameter";

  std::shared_ptr<const File> file_;
  ZipIndex members_;
  std::vector<Value> values_;
  std::vector<int> stack_;
  std::vector<std::int64_t> marks_;
  std::map<std::int64_t, int> memo_;
};

}  // namespace

TensorIndex read_torch_file(const std::string& path) { return StateDictReader(path).read(); }

}  // namespace tokenmill

#pragma once

#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "base/error.h"

// Values as bytes, between processes of one build.

// Lets a struct that is not trivially copyable travel. It must name every member, so one that is
// added later stops the build instead of staying behind.
// NOLINTBEGIN(bugprone-macro-parentheses): `Type` is a type
#define TM_WIRE_MEMBERS(Type, ...)        \
  inline auto wire_members(Type& value) { \
    auto& [__VA_ARGS__] = value;          \
    return std::tie(__VA_ARGS__);         \
  }
// NOLINTEND(bugprone-macro-parentheses)

namespace tokenmill {

using Bytes = std::vector<std::byte>;

template <class T, template <class...> class Template>
inline constexpr bool kIsA = false;
template <template <class...> class Template, class... Args>
inline constexpr bool kIsA<Template<Args...>, Template> = true;

template <class T>
void write_wire(const T& value, Bytes& bytes) {
  [[maybe_unused]] const auto append = [&](const void* data, std::size_t size) {
    bytes.resize(bytes.size() + size);
    if (size > 0) std::memcpy(&bytes[bytes.size() - size], data, size);
  };
  [[maybe_unused]] const auto write = [&](const auto&... parts) {
    (write_wire(parts, bytes), ...);
  };
  if constexpr (std::ranges::range<T>) {  // a span arrives as a vector
    using Item = typename T::value_type;
    write(value.size());
    if constexpr (std::ranges::contiguous_range<T> && std::is_trivially_copyable_v<Item>) {
      append(value.data(), value.size() * sizeof(Item));
    } else {
      for (const Item& item : value) write(item);
    }
  } else if constexpr (kIsA<T, std::pair>) {
    write(value.first, value.second);
  } else if constexpr (std::is_trivially_copyable_v<T>) {
    append(&value, sizeof(value));
  } else if constexpr (kIsA<T, std::optional> || kIsA<T, std::shared_ptr>) {
    write(static_cast<bool>(value));
    if (value) write(*value);
  } else if constexpr (!kIsA<T, std::function>) {  // callbacks stay with the engine
    std::apply(write, wire_members(const_cast<T&>(value)));
  }
}

class WireReader {
 public:
  explicit WireReader(Bytes bytes) : bytes_(std::move(bytes)) {}

  template <class T>
  T read() {
    T value{};
    read_into(value);
    return value;
  }

 private:
  void require_left(std::size_t count) const {
    require<Error>(count <= bytes_.size() - used_, "a message between ranks is cut short");
  }
  void take(void* data, std::size_t size) {
    require_left(size);
    if (size > 0) std::memcpy(data, &bytes_[std::exchange(used_, used_ + size)], size);
  }

  template <class T>
  void read_into(T& value) {
    if constexpr (kIsA<T, std::map>) {
      for (auto count = read<std::size_t>(); count > 0; --count) {
        read_into(value[read<typename T::key_type>()]);
      }
    } else if constexpr (std::ranges::range<T>) {
      using Item = typename T::value_type;
      const auto count = read<std::size_t>();
      require_left(count);
      if constexpr (requires { value.resize(count); }) value.resize(count);
      require<Error>(count == value.size(), "a message between ranks has an array of another size");
      if constexpr (std::is_trivially_copyable_v<Item>) {
        take(value.data(), count * sizeof(Item));
      } else {
        for (Item& item : value) read_into(item);
      }
    } else if constexpr (std::is_trivially_copyable_v<T>) {
      take(&value, sizeof(value));
    } else if constexpr (kIsA<T, std::optional>) {
      if (read<bool>()) value = read<typename T::value_type>();
    } else if constexpr (kIsA<T, std::shared_ptr>) {
      using Item = std::remove_const_t<typename T::element_type>;
      if (read<bool>()) value = std::make_shared<Item>(read<Item>());
    } else if constexpr (!kIsA<T, std::function>) {
      std::apply([&](auto&... members) { (read_into(members), ...); }, wire_members(value));
    }
  }

  Bytes bytes_;
  std::size_t used_ = 0;
};

template <class... T>
Bytes to_wire(const T&... values) {
  Bytes bytes;
  (write_wire(values, bytes), ...);
  return bytes;
}

template <class T>
T from_wire(Bytes bytes) {
  return WireReader(std::move(bytes)).read<T>();
}

}  // namespace tokenmill

#pragma once

// Python dictionaries to the engine's structs, by the tables of fields. Keys are the members'
// names. An absent key, or None, leaves the member's default, and an unknown one is an error.

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <string>
#include <string_view>
#include <vector>

#include "fields/fields.h"
#include "tokenmill/engine.h"

namespace tokenmill::bindings {

namespace py = pybind11;

template <class T>
void read_into(T& to, py::handle from, std::string_view name);

template <HasFields T>
void read_member(T& to, const std::string& key, py::handle from, std::string_view owner) {
  bool known = false;
  for_each_field<T>([&](const auto& row) {
    if (row.name != key) return;
    known = true;
    read_into(to.*row.member, from, key);
  });
  require(known, "{} has no field {}", owner, key);
}

// A callback is left to the caller, which knows the Python object behind it.
template <class T>
void read_into(T& to, py::handle from, std::string_view name) try {
  if (from.is_none()) return;
  if constexpr (HasFields<T>) {
    for (const auto& [key, value] : py::dict(py::reinterpret_borrow<py::object>(from))) {
      read_member(to, py::str(key), value, name);
    }
  } else if constexpr (kIsA<T, std::optional>) {
    read_into(to.emplace(), from, name);
  } else if constexpr (requires {
                         requires HasFields<typename T::value_type> ||
                             std::is_enum_v<typename T::value_type>;
                       }) {
    for (const py::handle item : from) read_into(to.emplace_back(), item, name);
  } else if constexpr (std::is_enum_v<T>) {
    const auto names = names_of(to);
    const auto named = names.find(from.cast<std::string>());
    if (named == names.end()) throw py::cast_error();
    to = named->second;
  } else if constexpr (kIsA<T, std::chrono::duration>) {
    to = T(from.cast<typename T::rep>());
  } else if constexpr (kIsA<T, std::shared_ptr>) {
    to = from.cast<std::shared_ptr<std::remove_const_t<typename T::element_type>>>();
  } else if constexpr (!kIsA<T, std::function>) {
    to = from.cast<T>();
  }
} catch (const py::cast_error&) {
  fail("{} cannot be {}", name, std::string(py::repr(from)));
}

template <class T>
T read_fields(py::handle from, std::string_view name) {
  T to;
  read_into(to, from, name);
  return to;
}

// `tensors` maps names to C-contiguous float32 arrays.
inline std::shared_ptr<AdapterWeights> read_adapter_weights(std::string config,
                                                            const py::dict& tensors) {
  auto to = std::make_shared<AdapterWeights>();
  to->config = std::move(config);
  for (const auto& [name, array] : tensors) {
    const py::buffer_info view = array.cast<py::buffer>().request();
    const auto* values = static_cast<const float*>(view.ptr);
    to->tensors[name.cast<std::string>()] = {{view.shape.begin(), view.shape.end()},
                                             {values, values + view.size}};
  }
  return to;
}

inline std::shared_ptr<SegmentContent> read_segment_content(const py::str& kind,
                                                            const py::buffer& values,
                                                            const std::array<int, 3>& grid,
                                                            float frame_step, std::string digest) {
  auto to = std::make_shared<SegmentContent>();
  read_into(to->kind, kind, "a segment's kind");
  const py::buffer_info view = values.request();
  require(view.format == "f" && PyBuffer_IsContiguous(view.view(), 'C') != 0,
          "a segment's values must be float32, and C-contiguous");
  const auto* first = static_cast<const float*>(view.ptr);
  to->values.assign(first, first + view.size);
  to->grid = {grid[0], grid[1], grid[2]};
  to->frame_step = frame_step;
  to->digest = std::move(digest);
  return to;
}

// `pictures` holds the RGB bytes of each.
inline std::shared_ptr<SegmentContent> read_pixels(const std::vector<py::bytes>& pictures,
                                                   const std::array<float, 3>& scale,
                                                   const std::array<float, 3>& shift,
                                                   const std::array<int, 3>& grid, float frame_step,
                                                   std::string digest) {
  Pixels pixels{.scale = scale, .shift = shift};
  if (!pictures.empty()) pixels.bytes.reserve(pictures.size() * py::len(pictures.front()));
  for (const py::bytes& one : pictures) {
    const auto picture = static_cast<std::string_view>(one);
    const auto* first = reinterpret_cast<const std::uint8_t*>(picture.data());
    pixels.bytes.insert(pixels.bytes.end(), first, first + picture.size());
  }
  return std::make_shared<SegmentContent>(SegmentContent{.kind = SegmentKind::kPixels,
                                                         .grid = {grid[0], grid[1], grid[2]},
                                                         .frame_step = frame_step,
                                                         .digest = std::move(digest),
                                                         .pixels = std::move(pixels)});
}

inline std::vector<Token> read_prompt(const py::list& prompt) {
  std::vector<Token> tokens;
  tokens.reserve(prompt.size());
  for (const py::handle item : prompt) {
    const long value = PyLong_AsLong(item.ptr());
    const bool failed = value == -1 && PyErr_Occurred() != nullptr;
    if (failed || value != static_cast<Token>(value) || PyBool_Check(item.ptr())) {
      PyErr_Clear();
      throw InvalidArgument(std::string(py::repr(item)) + " at position " +
                            std::to_string(tokens.size()) + " of the prompt is not a token id");
    }
    tokens.push_back(static_cast<Token>(value));
  }
  return tokens;
}

}  // namespace tokenmill::bindings

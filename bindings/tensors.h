#pragma once

// A trainer's tensors as the engine takes them, with no copy and without their library.

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "base/error.h"
#include "checkpoint/safetensors.h"
#include "tokenmill/weights.h"

namespace tokenmill::bindings {

namespace py = pybind11;

// How the content of a "dltensor" capsule begins, by DLPack's ABI.
struct DlpackTensor {
  enum class Device : std::int32_t { kHost = 1, kCuda = 2, kPinnedHost = 3 };
  enum class Code : std::uint8_t { kFloat = 2, kBrainFloat = 4, kFp8E4M3 = 10, kFp8E8M0 = 14 };

  const std::byte* data;
  Device device;
  std::int32_t device_index;
  std::int32_t dimensions;
  Code code;
  std::uint8_t bits;
  std::uint16_t lanes;
  const std::int64_t* shape;
  const std::int64_t* strides;  // in elements; null if it is row-major
  std::uint64_t byte_offset;

  std::string dtype() const {
    if (lanes != 1) return "vector";
    if (code == Code::kFp8E4M3) return "F8_E4M3";
    if (code == Code::kFp8E8M0) return "F8_E8M0";
    if (code == Code::kBrainFloat) return text("BF{}", int{bits});
    if (code == Code::kFloat) return text("F{}", int{bits});
    return text("DLPack code {}", static_cast<int>(code));
  }

  bool is_row_major() const {
    std::int64_t step = 1;
    for (int i = dimensions - 1; strides != nullptr && i >= 0; step *= shape[i--]) {
      if (shape[i] > 1 && strides[i] != step) return false;
    }
    return true;
  }
};

// It keeps their memory alive, and must be destroyed with the GIL.
class BorrowedTensors {
 public:
  explicit BorrowedTensors(const std::vector<std::pair<std::string, py::object>>& named) {
    for (const auto& [name, object] : named) {
      WeightTensor& tensor = tensors_.emplace_back(WeightTensor{name});
      try {
        borrow(object, tensor);
      } catch (const py::error_already_set& error) {
        if (!error.matches(PyExc_Exception)) throw;
        fail("{} cannot be read: {}", name, std::string(py::str(error.value())));
      } catch (const py::cast_error&) {
        fail("{} must be a tensor, an array, or a tuple of dtype, shape and bytes", name);
      }
    }
  }

  const std::vector<WeightTensor>& tensors() const { return tensors_; }

 private:
  void borrow(const py::object& object, WeightTensor& tensor) {
    if (PyObject_CheckBuffer(object.ptr()) != 0) return borrow_array(object, tensor);
    if (py::hasattr(object, "__dlpack__")) return borrow_dlpack(object, tensor);
    const auto [dtype, shape, bytes] = object.cast<std::tuple<std::string, Shape, py::object>>();
    const Py_buffer& view = contiguous_view(bytes);
    auto size = static_cast<double>(stored_element_bytes(dtype));
    for (const std::int64_t count : shape) size *= static_cast<double>(count);
    require(size == static_cast<double>(view.len),
            "{} has {} bytes, and its type and shape take {}", tensor.name, view.len, size);
    tensor = {tensor.name, dtype, shape, view.buf};
  }

  const Py_buffer& contiguous_view(const py::object& object) {
    PyObject* view = PyMemoryView_GetContiguous(object.ptr(), PyBUF_READ, 'C');
    if (view == nullptr) throw py::error_already_set();
    owners_.push_back(py::reinterpret_steal<py::object>(view));
    return *PyMemoryView_GET_BUFFER(view);
  }

  void borrow_array(const py::object& array, WeightTensor& tensor) {
    const Py_buffer& view = contiguous_view(array);
    std::string_view format = view.format;
    if (format.find_first_of("@=<") == 0) format.remove_prefix(1);
    const bool is_float = format == "e" || format == "f" || format == "d";
    tensor.dtype = is_float ? text("F{}", 8 * view.itemsize) : text("'{}'", format);
    tensor.shape.assign(view.shape, view.shape + view.ndim);
    tensor.data = view.buf;
  }

  // The capsule is never marked as used, so it frees the tensor itself.
  void borrow_dlpack(py::object object, WeightTensor& tensor) {
    require(!py::hasattr(object, "full_tensor"), "{} is sharded; give its full_tensor()",
            tensor.name);
    for (const char* method : {"detach", "contiguous"}) {  // torch's
      if (py::hasattr(object, method)) object = object.attr(method)();
    }
    const py::object& capsule = owners_.emplace_back(object.attr("__dlpack__")());
    const auto* view = static_cast<DlpackTensor*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor"));
    if (view == nullptr) throw py::error_already_set();
    using enum DlpackTensor::Device;
    require(view->device == kHost || view->device == kPinnedHost || view->device == kCuda,
            "{} is neither in the host's memory nor in a CUDA GPU's", tensor.name);
    require(view->is_row_major(), "{} is not contiguous", tensor.name);
    tensor.dtype = view->dtype();
    tensor.shape.assign(view->shape, view->shape + view->dimensions);
    tensor.data = view->data + view->byte_offset;
    if (view->device == kCuda) tensor.gpu = view->device_index;
  }

  std::vector<py::object> owners_;
  std::vector<WeightTensor> tensors_;
};

}  // namespace tokenmill::bindings

#include "array.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <string>
#include <utility>
#include <vector>

#include "burnish/error.h"

namespace burnish::python {
namespace {

namespace nb = nanobind;
using Code = nb::dlpack::dtype_code;

/// DLPack numbers its 8-bit floats from here, in the order in which DType has them.
constexpr int kFirstFloat8Code = 10;

/// The other narrow types would be packed in DLPack, so they cross it as their bytes.
Code dlpack_code(DType dtype) {
  if (dtype > DType::float8_e8m0fnu) return Code::UInt;
  if (dtype >= DType::float8_e4m3fn) {
    return static_cast<Code>(kFirstFloat8Code + static_cast<int>(dtype) -
                             static_cast<int>(DType::float8_e4m3fn));
  }
  switch (dtype) {
    case DType::float16:
    case DType::float32:
    case DType::float64:
      return Code::Float;
    case DType::bfloat16:
      return Code::Bfloat;
    case DType::uint8:
    case DType::uint16:
    case DType::uint32:
    case DType::uint64:
      return Code::UInt;
    case DType::boolean:
      return Code::Bool;
    default:
      return Code::Int;
  }
}

nb::dlpack::dtype dlpack_dtype(DType dtype) {
  return {static_cast<std::uint8_t>(dlpack_code(dtype)),
          static_cast<std::uint8_t>(8 * size_of(dtype)), 1};
}

DType dtype_of(nb::dlpack::dtype type) {
  for (int index = 0; index <= static_cast<int>(DType::float8_e8m0fnu); ++index) {
    if (dlpack_dtype(static_cast<DType>(index)) == type) return static_cast<DType>(index);
  }
  throw InputError("its DLPack type (code " + std::to_string(type.code) + ", " +
                   std::to_string(type.bits) + " bits) is not supported; convert it first");
}

Device device_of(int type, int index) {
  if (type == nb::device::cpu::value || type == nb::device::cuda_host::value) return Device::cpu();
  if (type == nb::device::cuda::value || type == nb::device::cuda_managed::value) {
    return Device::cuda(index);
  }
  throw InputError("its DLPack device type " + std::to_string(type) +
                   " is not supported; move it to the CPU or a CUDA device");
}

std::pair<int, int> dlpack_device(const Array& array) {
  const Device device = array.view.device;
  return {device.kind == Device::Kind::cuda ? nb::device::cuda::value : nb::device::cpu::value,
          device.index};
}

template <class Imported>
Array import_array(Imported source, bool read_only) {
  const std::size_t rank = source.ndim();
  TensorView view{const_cast<void*>(static_cast<const void*>(source.data())),
                  dtype_of(source.dtype()), Shape(source.shape_ptr(), source.shape_ptr() + rank),
                  Shape(source.stride_ptr(), source.stride_ptr() + rank),
                  device_of(source.device_type(), source.device_id())};
  return {std::move(view), std::make_shared<Imported>(std::move(source)), read_only};
}

Array from_capsule(nb::handle capsule) {
  if (nb::ndarray<> writable; nb::try_cast(capsule, writable, false)) {
    return import_array(std::move(writable), false);
  }
  if (nb::ndarray<nb::ro> constant; nb::try_cast(capsule, constant, false)) {
    return import_array(std::move(constant), true);
  }
  throw InputError("its __dlpack__ method did not return an unused DLPack capsule");
}

template <class Framework>
nb::object export_array(const Array& array, DType dtype) {
  const std::vector<std::size_t> shape(array.view.shape.begin(), array.view.shape.end());
  const Shape& strides = array.view.strides;
  const auto [type, index] = dlpack_device(array);
  return nb::cast(nb::ndarray<Framework>(
      array.view.data, shape.size(), shape.data(), nb::find(array),
      strides.empty() ? nullptr : strides.data(), dlpack_dtype(dtype), type, index));
}

}  // namespace

void define_array(nb::module_& module) {
  nb::class_<Array>(module, "Array", "A tensor that any DLPack consumer takes without a copy.")
      .def_static("_borrow",
                  [](std::uintptr_t address, const std::string& dtype, Shape shape, Shape strides,
                     int gpu, bool read_only) {
                    return Array{
                        {reinterpret_cast<void*>(address), parse_dtype(dtype), std::move(shape),
                         std::move(strides), gpu < 0 ? Device::cpu() : Device::cuda(gpu)},
                        nullptr,
                        read_only};
                  })
      .def_static("_from_capsule", &from_capsule)
      .def_prop_ro("dtype", [](const Array& self) { return to_string(self.view.dtype); })
      .def_prop_ro("shape", [](const Array& self) { return nb::tuple(nb::cast(self.view.shape)); })
      .def_prop_ro("device", [](const Array& self) { return to_string(self.view.device); })
      .def_prop_ro(
          "address",
          [](const Array& self) { return reinterpret_cast<std::uintptr_t>(self.view.data); })
      .def_ro("_read_only", &Array::read_only)
      .def_prop_ro("_strides", [](const Array& self) { return self.view.strides; })
      .def_prop_ro("_gpu",
                   [](const Array& self) {
                     const Device device = self.view.device;
                     return device.kind == Device::Kind::cuda ? device.index : -1;
                   })
      .def("_numpy",
           [](const Array& self) {
             const DType dtype = self.view.dtype;
             // NumPy lacks these types, so the caller views their bits through ml_dtypes.
             return export_array<nb::numpy>(self, dtype == DType::bfloat16 ? DType::uint16
                                                  : dtype > DType::boolean ? DType::uint8
                                                                           : dtype);
           })
      .def("__dlpack_device__", &dlpack_device)
      .def(
          "__dlpack__",
          [](const Array& self, const nb::kwargs& options) {
            // The elements are complete before an Array is handed out, so any stream may read them.
            if (options.contains("stream")) nb::del(options["stream"]);
            return export_array<nb::array_api>(self, self.view.dtype).attr("__dlpack__")(**options);
          })
      .def("__repr__", [](const Array& self) {
        return "<burnish.Array " + to_string(self.view.dtype) + " " + to_string(self.view.shape) +
               " on " + to_string(self.view.device) + ">";
      });
}

}  // namespace burnish::python

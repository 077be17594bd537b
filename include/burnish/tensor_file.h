#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "burnish/export.h"
#include "burnish/tensor.h"

namespace burnish {

/// Reads a NumPy .npy file or an ONNX TensorProto (.pb).
BURNISH_API Tensor load_tensor(const std::filesystem::path& path);

/// Reads the arrays of a NumPy .npz file, plain or compressed.
BURNISH_API std::map<std::string, Tensor> load_tensors(const std::filesystem::path& path);

/// Writes a .npy file atomically. NumPy has no bfloat16, so that is written as float32.
BURNISH_API void save_tensor(const std::filesystem::path& path, const Tensor& tensor);

/// Writes a .npz file in the same way.
BURNISH_API void save_tensors(const std::filesystem::path& path,
                              const std::map<std::string, Tensor>& tensors);

/// Reads a file that holds nothing but the elements, as `numpy.ndarray.tofile` writes them.
BURNISH_API Tensor load_raw_tensor(const std::filesystem::path& path, DType dtype,
                                   const Shape& shape);

/// The tensor as `dtype`. It throws InputError unless that is harmless: a real number may be
/// rounded to another real type but must stay finite, and any other value must stay as it is.
BURNISH_API Tensor convert_harmlessly(const Tensor& tensor, DType dtype);

}  // namespace burnish

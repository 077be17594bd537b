// NumPy's .npy format.
#pragma once

#include <string>
#include <string_view>

#include "burnish/tensor.h"

namespace burnish {

constexpr std::string_view kNpyMagic = "\x93NUMPY";

Tensor parse_npy(std::string_view bytes);
/// What precedes the elements in a .npy file.
std::string npy_header(DType dtype, const Shape& shape);

}  // namespace burnish

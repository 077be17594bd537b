#include "core/npy.h"

#include <algorithm>
#include <cstring>

#include "core/fail.h"
#include "core/tensor.h"
#include "core/text.h"

namespace burnish {
namespace {

/// NumPy's type code, without the byte order.
std::string type_code(DType dtype) {
  return fmt::format("{}{}", short_name(dtype).front(), size_of(dtype));
}

DType parse_type_code(std::string_view code) {
  for (int i = 0; i <= static_cast<int>(DType::boolean); ++i) {
    const auto dtype = static_cast<DType>(i);
    if (dtype != DType::bfloat16 && type_code(dtype) == code) return dtype;
  }
  fail("its element type \"{}\" is not a plain number; save a numeric array", code);
}

std::string_view between(std::string_view header, std::string_view open, char close) {
  const size_t start = header.find(open);
  const size_t end =
      start == std::string_view::npos ? start : header.find(close, start + open.size());
  if (end == std::string_view::npos) fail("its header is damaged; save it again with numpy.save");
  return header.substr(start + open.size(), end - start - open.size());
}

}  // namespace

Tensor parse_npy(std::string_view bytes) {
  const auto require = [&](size_t size) {
    if (bytes.size() < size) fail("it is truncated; save it again with numpy.save");
  };
  require(12);
  const size_t length_bytes = bytes[6] == 1 ? 2 : 4;
  std::uint32_t length = 0;
  std::memcpy(&length, bytes.data() + 8, length_bytes);
  const size_t start = 8 + length_bytes + length;
  require(start);
  std::string header(bytes.substr(8 + length_bytes, length));
  std::erase(header, ' ');

  const std::string_view descr = between(header, "'descr':'", '\'');
  const DType dtype = parse_type_code(descr.substr(std::min<size_t>(1, descr.size())));
  Shape shape;
  for (const std::string_view size : split(between(header, "'shape':(", ')'), ',')) {
    if (!size.empty()) shape.push_back(parse_integer(size));
  }
  require(start + element_count(shape) * size_of(dtype));

  Shape strides;
  if (header.find("'fortran_order':True") != std::string::npos) {
    strides = dense_strides({shape.rbegin(), shape.rend()});
    std::ranges::reverse(strides);
  }
  // Any byte but 0 is true.
  const DType stored = dtype == DType::boolean ? DType::uint8 : dtype;
  const Tensor tensor =
      dense_copy({const_cast<char*>(bytes.data() + start), stored, shape, strides});
  if (descr.starts_with('>')) {
    for (size_t at = 0; at < tensor.bytes(); at += size_of(dtype)) {
      std::reverse(tensor.data<char>() + at, tensor.data<char>() + at + size_of(dtype));
    }
  }
  return tensor.converted(dtype);
}

std::string npy_header(DType dtype, const Shape& shape) {
  std::string text = fmt::format("{{'descr': '{}{}', 'fortran_order': False, 'shape': ({}{}), }}",
                                 size_of(dtype) == 1 ? '|' : '<', type_code(dtype),
                                 fmt::join(shape, ", "), shape.size() == 1 ? "," : "");
  constexpr int64_t kPrefix = 10;
  text.resize(round_up(kPrefix + std::ssize(text) + 1, 64) - kPrefix - 1, ' ');
  text += '\n';
  const std::string version_and_length{1, 0, static_cast<char>(text.size() & 0xFFU),
                                       static_cast<char>(text.size() >> 8U)};
  return std::string(kNpyMagic) + version_and_length + text;
}

}  // namespace burnish

#include "onnx/tensor_reader.h"

#include <algorithm>
#include <array>

#include "core/fail.h"
#include "core/narrow.h"
#include "core/tensor.h"
#include "core/text.h"
#include "onnx/external_data.h"

namespace burnish::onnx {
namespace {

using protozero::pbf_reader;
using Wire = protozero::pbf_wire_type;

struct OnnxType {
  const char* name;
  std::optional<DType> dtype;
};

// TensorProto.DataType, by number.
constexpr std::array<OnnxType, 29> kTypes{{
    {"not a tensor", {}},
    {"float", DType::float32},
    {"uint8", DType::uint8},
    {"int8", DType::int8},
    {"uint16", DType::uint16},
    {"int16", DType::int16},
    {"int32", DType::int32},
    {"int64", DType::int64},
    {"string", {}},
    {"bool", DType::boolean},
    {"float16", DType::float16},
    {"double", DType::float64},
    {"uint32", DType::uint32},
    {"uint64", DType::uint64},
    {"complex64", {}},
    {"complex128", {}},
    {"bfloat16", DType::bfloat16},
    {"float8e4m3fn", DType::float8_e4m3fn},
    {"float8e4m3fnuz", DType::float8_e4m3fnuz},
    {"float8e5m2", DType::float8_e5m2},
    {"float8e5m2fnuz", DType::float8_e5m2fnuz},
    {"uint4", DType::uint4},
    {"int4", DType::int4},
    {"float4e2m1", DType::float4_e2m1fn},
    {"float8e8m0", DType::float8_e8m0fnu},
    {"uint2", DType::uint2},
    {"int2", DType::int2},
    {"float6e2m3", DType::float6_e2m3fn},
    {"float6e3m2", DType::float6_e3m2fn},
}};

bool is_listed(int64_t code) { return code >= 0 && code < std::ssize(kTypes); }

/// In a file, elements of less than a byte follow one another without gaps, lowest bit first.
size_t packed_bytes(DType dtype, int64_t count) { return ceil_div(count * bit_width(dtype), 8); }

Tensor unpack(const Tensor& packed, DType dtype, const Shape& shape) {
  Tensor tensor(dtype, shape);
  const auto* bytes = packed.data<std::uint8_t>();
  const int64_t width = bit_width(dtype);
  for (int64_t i = 0; i < tensor.size(); ++i) {
    const int64_t first = i * width;
    const unsigned pair = bytes[first / 8] | bytes[(first + width - 1) / 8] << 8U;
    tensor.data<std::uint8_t>()[i] = (pair >> (first % 8)) & ((1U << width) - 1);
  }
  return tensor;
}

/// A view of the bytes where they are aligned for their type, and else a copy made on demand.
ir::WeightRef view_bytes(DType dtype, const Shape& shape, std::string_view bytes,
                         std::shared_ptr<const void> owner) {
  constexpr size_t kCopyNowBytes = size_t{1} << 18U;
  const size_t needed = packed_bytes(dtype, element_count(shape));
  if (bytes.size() != needed) {
    fail("it holds {} bytes, but {} {} needs {}; the file is damaged, so export it again",
         bytes.size(), to_string(dtype), to_string(shape), needed);
  }
  if (dtype == DType::boolean) {
    return ir::resident_weight(Tensor(DType::uint8, shape, bytes.data(), owner).converted(dtype));
  }
  if (bit_width(dtype) < 8) {
    const Tensor packed(DType::uint8, {std::ssize(bytes)}, bytes.data(), std::move(owner));
    const auto unpacked = [=] { return unpack(packed, dtype, shape); };
    return needed <= kCopyNowBytes ? ir::resident_weight(unpacked())
                                   : ir::lazy_weight(dtype, shape, unpacked);
  }
  const Tensor stored(dtype, shape, bytes.data(), std::move(owner));
  if (reinterpret_cast<std::uintptr_t>(bytes.data()) % size_of(dtype) == 0) {
    return ir::resident_weight(stored);
  }
  const auto copy = [stored] { return dense_copy(stored.view()); };
  return needed <= kCopyNowBytes ? ir::resident_weight(copy())
                                 : ir::lazy_weight(dtype, shape, copy);
}

}  // namespace

std::optional<DType> dtype_from_code(int64_t code) {
  return is_listed(code) ? kTypes[code].dtype : std::nullopt;
}

std::string type_name(int64_t code) {
  return is_listed(code) ? kTypes[code].name : fmt::format("number {}", code);
}

pbf_reader& expect(pbf_reader& field, Wire type) {
  if (field.wire_type() != type) throw protozero::unknown_pbf_wire_type_exception();
  return field;
}

int64_t read_integer(pbf_reader& field) { return expect(field, Wire::varint).get_int64(); }

std::string_view read_bytes(pbf_reader& field) {
  // protozero reads lengths as 32 bits, which is all that protobuf allows.
  const protozero::data_view view = expect(field, Wire::length_delimited).get_view();
  return {view.data(), view.size()};
}

pbf_reader read_message(pbf_reader& field) {
  return expect(field, Wire::length_delimited).get_message();
}

void append_integers(pbf_reader& field, std::vector<int64_t>& values) {
  if (field.wire_type() != Wire::length_delimited) return values.push_back(read_integer(field));
  for (const int64_t value : field.get_packed_int64()) values.push_back(value);
}

void append_floats(pbf_reader& field, std::vector<double>& values) {
  if (field.wire_type() != Wire::length_delimited) {
    return values.push_back(expect(field, Wire::fixed32).get_float());
  }
  for (const float value : field.get_packed_float()) values.push_back(value);
}

struct TensorReader::Fields {
  Shape shape;
  std::optional<std::string_view> raw;
  std::vector<int64_t> integers;
  std::vector<double> reals;
  std::map<std::string, std::string> external;
  bool is_external = false;
};

TensorData TensorReader::read(pbf_reader message) {
  enum : std::uint8_t {
    kDims = 1,
    kDataType = 2,
    kFloatData = 4,
    kInt32Data = 5,
    kInt64Data = 7,
    kName = 8,
    kRawData = 9,
    kDoubleData = 10,
    kUint64Data = 11,
    kExternalData = 13,
    kDataLocation = 14,
  };
  TensorData tensor;
  Fields fields;
  while (message.next()) {
    switch (message.tag()) {
      case kDims:
        append_integers(message, fields.shape);
        break;
      case kDataType:
        tensor.type_code = read_integer(message);
        break;
      case kFloatData:
        append_floats(message, fields.reals);
        break;
      case kInt32Data:
      case kInt64Data:
      case kUint64Data:
        append_integers(message, fields.integers);
        break;
      case kName:
        tensor.name = read_bytes(message);
        break;
      case kRawData:
        fields.raw = read_bytes(message);
        break;
      case kDoubleData:
        if (message.wire_type() != Wire::length_delimited) {
          fields.reals.push_back(expect(message, Wire::fixed64).get_double());
          break;
        }
        for (const double value : message.get_packed_double()) fields.reals.push_back(value);
        break;
      case kExternalData: {
        std::array<std::string, 2> pair;
        for (pbf_reader entry = read_message(message); entry.next();) {
          // Reading a field may clear its tag.
          std::string& part = pair[entry.tag() == 1 ? 0 : 1];
          part = read_bytes(entry);
        }
        fields.external[pair[0]] = pair[1];
        break;
      }
      case kDataLocation:
        fields.is_external = read_integer(message) == 1;
        break;
      default:
        message.skip();
    }
  }
  if (const std::optional<DType> dtype = dtype_from_code(tensor.type_code)) {
    tensor.weight = with_location(fmt::format("tensor \"{}\"", tensor.name),
                                  [&] { return decode(fields, *dtype); });
  }
  return tensor;
}

ir::WeightRef TensorReader::decode(const Fields& fields, DType dtype) {
  const int64_t count = element_count(fields.shape);
  if (fields.is_external) {
    std::map<std::string, std::string> keys = fields.external;
    const std::shared_ptr<const MappedFile> file = open_external(keys["location"]);
    const size_t offset = keys.contains("offset") ? parse_integer(keys["offset"]) : 0;
    const size_t length =
        keys.contains("length") ? parse_integer(keys["length"]) : packed_bytes(dtype, count);
    if (offset > file->bytes().size() || length > file->bytes().size() - offset) {
      fail(
          "its data lies past the end of \"{}\", which is truncated or a Git LFS pointer; fetch "
          "that file again",
          keys["location"]);
    }
    return view_bytes(dtype, fields.shape, file->bytes().substr(offset, length), file);
  }
  if (fields.raw) return view_bytes(dtype, fields.shape, *fields.raw, owner_);

  // 16-bit floats and narrow types are listed as the integers that have their bits. Elements of 2
  // and 4 bits share bytes there too, and those of 6 bits do not.
  const bool packed = bit_width(dtype) <= 4;
  const bool real = is_float(dtype) && !is_half(dtype);
  const size_t listed = real ? fields.reals.size() : fields.integers.size();
  if (std::cmp_not_equal(listed, packed ? packed_bytes(dtype, count) : count)) {
    fail("it lists {} values, but its shape is {}; the file is damaged, so export it again", listed,
         to_string(fields.shape));
  }
  const Tensor tensor =
      packed ? Tensor(DType::uint8, {static_cast<int64_t>(listed)}) : Tensor(dtype, fields.shape);
  const DType bits = is_narrow(dtype) ? DType::uint8 : is_half(dtype) ? DType::uint16 : dtype;
  convert_elements(real ? DType::float64 : DType::int64,
                   real ? static_cast<const void*>(fields.reals.data()) : fields.integers.data(),
                   bits, tensor.data(), tensor.size());
  return ir::resident_weight(packed ? unpack(tensor, dtype, fields.shape) : tensor);
}

std::shared_ptr<const MappedFile> TensorReader::open_external(const std::string& location) {
  if (!model_) {
    fail("its data is in the separate file \"{}\"; pass the model's path, not its bytes", location);
  }
  std::shared_ptr<const MappedFile>& file = files_[location];
  if (!file) file = std::make_shared<MappedFile>(find_external_data(*model_, location));
  return file;
}

}  // namespace burnish::onnx

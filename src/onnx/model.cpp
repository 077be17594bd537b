// Reads ModelProto. The field numbers are those of onnx.proto.
#include "onnx/model.h"

#include "core/fail.h"
#include "core/file_kind.h"
#include "core/tensor.h"
#include "onnx/tensor_reader.h"

namespace burnish::onnx {
namespace {

using protozero::pbf_reader;

/// The last field `tag` of a message, which must be a message too.
std::optional<pbf_reader> child(pbf_reader message, protozero::pbf_tag_type tag) {
  std::optional<pbf_reader> found;
  while (message.next(tag)) found = read_message(message);
  return found;
}

Axis read_axis(pbf_reader message) {
  enum : std::uint8_t { kValue = 1, kParam = 2 };
  Axis axis;
  while (message.next()) {
    switch (message.tag()) {
      case kValue:
        axis.size = read_integer(message);
        break;
      case kParam:
        axis.name = read_bytes(message);
        break;
      default:
        message.skip();
    }
  }
  return axis;
}

ValueInfo read_value_info(pbf_reader message) {
  enum : std::uint8_t {
    kName = 1,
    kType = 2,
    kTensorType = 1,
    kElemType = 1,
    kShape = 2,
    kDim = 1
  };
  ValueInfo info;
  for (pbf_reader field = message; field.next(kName);) info.name = read_bytes(field);
  const std::optional<pbf_reader> type = child(message, kType);
  const std::optional<pbf_reader> tensor = type ? child(*type, kTensorType) : std::nullopt;
  if (!tensor) return info;
  for (pbf_reader field = *tensor; field.next(kElemType);) info.type_code = read_integer(field);
  if (std::optional<pbf_reader> shape = child(*tensor, kShape)) {
    std::vector<Axis>& axes = info.shape.emplace();
    while (shape->next(kDim)) axes.push_back(read_axis(read_message(*shape)));
  }
  return info;
}

std::pair<std::string, Attribute> read_attribute(pbf_reader message, TensorReader& tensors) {
  enum : std::uint8_t {
    kName = 1,
    kF = 2,
    kI = 3,
    kS = 4,
    kT = 5,
    kFloats = 7,
    kInts = 8,
    kType = 20
  };
  std::string name;
  Attribute value;
  std::vector<double> reals;
  std::vector<int64_t> integers;
  int64_t type = 0;
  while (message.next()) {
    switch (message.tag()) {
      case kName:
        name = read_bytes(message);
        break;
      case kF:
        value = double{expect(message, protozero::pbf_wire_type::fixed32).get_float()};
        break;
      case kI:
        value = read_integer(message);
        break;
      case kS:
        value = std::string(read_bytes(message));
        break;
      case kT:
        value = tensors.read(read_message(message));
        break;
      case kFloats:
        append_floats(message, reals);
        break;
      case kInts:
        append_integers(message, integers);
        break;
      case kType:
        type = read_integer(message);
        break;
      default:
        message.skip();
    }
  }
  // A writer may leave out a zero or an empty list, and then only the type says what was meant.
  enum : std::uint8_t {
    kFloatType = 1,
    kIntType = 2,
    kStringType = 3,
    kFloatsType = 6,
    kIntsType = 7
  };
  if (std::holds_alternative<std::monostate>(value)) {
    if (type == kFloatType) value = 0.0;
    if (type == kIntType) value = int64_t{0};
    if (type == kStringType) value = std::string();
    if (type == kFloatsType || !reals.empty()) value = reals;
    if (type == kIntsType || !integers.empty()) value = integers;
  }
  return {std::move(name), std::move(value)};
}

std::string read_domain(pbf_reader& field) {
  const std::string_view domain = read_bytes(field);
  return domain == "ai.onnx" ? "" : std::string(domain);
}

Node read_node(pbf_reader message, TensorReader& tensors) {
  enum : std::uint8_t {
    kInput = 1,
    kOutput = 2,
    kName = 3,
    kOpType = 4,
    kAttribute = 5,
    kDomain = 7
  };
  Node node;
  while (message.next()) {
    switch (message.tag()) {
      case kInput:
        node.inputs.emplace_back(read_bytes(message));
        break;
      case kOutput:
        node.outputs.emplace_back(read_bytes(message));
        break;
      case kName:
        node.name = read_bytes(message);
        break;
      case kOpType:
        node.op_type = read_bytes(message);
        break;
      case kAttribute:
        node.attributes.insert(read_attribute(read_message(message), tensors));
        break;
      case kDomain:
        node.domain = read_domain(message);
        break;
      default:
        message.skip();
    }
  }
  return node;
}

void read_graph(pbf_reader message, TensorReader& tensors, Model& model) {
  enum : std::uint8_t { kNode = 1, kInitializer = 5, kInput = 11, kOutput = 12, kSparse = 15 };
  while (message.next()) {
    switch (message.tag()) {
      case kNode:
        model.nodes.push_back(read_node(read_message(message), tensors));
        break;
      case kInitializer:
        model.initializers.push_back(tensors.read(read_message(message)));
        break;
      case kInput:
        model.inputs.push_back(read_value_info(read_message(message)));
        break;
      case kOutput:
        model.outputs.push_back(read_value_info(read_message(message)));
        break;
      case kSparse:
        fail<UnsupportedError>("it has sparse initializers; export it with dense ones");
      default:
        message.skip();
    }
  }
}

void read_opset(pbf_reader message, Model& model) {
  enum : std::uint8_t { kDomain = 1, kVersion = 2 };
  std::string domain;
  for (pbf_reader field = message; field.next(kDomain);) domain = read_domain(field);
  while (domain.empty() && message.next(kVersion)) model.opset = read_integer(message);
}

Model parse(std::string_view bytes, TensorReader tensors) {
  enum : std::uint8_t { kGraph = 7, kOpsetImport = 8 };
  if (const std::optional<std::string> kind = explain_file_kind(bytes)) {
    fail("not an ONNX model: {}", *kind);
  }
  // Writers put ir_version first, so a file that starts otherwise was never a model.
  const bool starts_as_model = bytes.front() == '\x08';
  Model model;
  bool has_graph = false;
  bool has_opsets = false;
  try {
    for (pbf_reader message(bytes.data(), bytes.size()); message.next();) {
      if (message.tag() == kGraph) {
        read_graph(read_message(message), tensors, model);
        has_graph = true;
      } else if (message.tag() == kOpsetImport) {
        read_opset(read_message(message), model);
        has_opsets = true;
      } else {
        message.skip();
      }
    }
  } catch (const protozero::exception&) {
    has_graph = false;
  }
  if (!has_graph && !starts_as_model) fail("not an ONNX model; export one with torch.onnx.export");
  if (!has_graph || !has_opsets) {
    fail("the ONNX file is truncated or damaged ({} bytes); download or export it again",
         bytes.size());
  }
  for (const auto& entry : tensors.external_files()) model.files.push_back(entry.second);
  return model;
}

}  // namespace

Model read_model(const std::filesystem::path& path) {
  const auto file = std::make_shared<const MappedFile>(path);
  Model model = with_location(
      path.string(), [&] { return parse(file->bytes(), TensorReader(file, path.parent_path())); });
  model.origin = path.string();
  model.files.push_back(file);
  return model;
}

Model read_model_bytes(std::string bytes) {
  const auto owner = std::make_shared<const std::string>(std::move(bytes));
  Model model = with_location("model", [&] { return parse(*owner, TensorReader(owner, {})); });
  model.origin = "model";
  return model;
}

Tensor read_tensor(std::string_view bytes) {
  TensorData tensor;
  try {
    tensor = TensorReader(nullptr, {}).read(pbf_reader(bytes.data(), bytes.size()));
  } catch (const protozero::exception&) {
    tensor = {};
  }
  if (!tensor.weight) fail("it is neither a .npy file nor a numeric TensorProto; use numpy.save");
  return dense_copy(tensor.weight->load().view());
}

}  // namespace burnish::onnx

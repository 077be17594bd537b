// Reads ModelProto. The field numbers are those of onnx.proto.
#include "onnx/model.h"

#include <algorithm>
#include <cstring>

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

ValueInfo read_type(pbf_reader type) {
  enum : std::uint8_t {
    kTensorType = 1,
    kSequenceType = 4,
    kOptionalType = 9,
    kElemType = 1,
    kShape = 2,
    kDim = 1
  };
  const auto unwrap = [&](protozero::pbf_tag_type tag) {
    const std::optional<pbf_reader> wrapper = child(type, tag);
    if (wrapper) type = child(*wrapper, kElemType).value_or(pbf_reader());
    return wrapper.has_value();
  };
  ValueInfo info;
  info.is_optional = unwrap(kOptionalType);
  info.is_sequence = unwrap(kSequenceType);
  const std::optional<pbf_reader> tensor = child(type, kTensorType);
  if (!tensor) return info;
  for (pbf_reader field = *tensor; field.next(kElemType);) info.type_code = read_integer(field);
  if (std::optional<pbf_reader> shape = child(*tensor, kShape)) {
    std::vector<Axis>& axes = info.shape.emplace();
    while (shape->next(kDim)) axes.push_back(read_axis(read_message(*shape)));
  }
  return info;
}

ValueInfo read_value_info(pbf_reader message) {
  enum : std::uint8_t { kName = 1, kType = 2 };
  ValueInfo info = read_type(child(message, kType).value_or(pbf_reader()));
  while (message.next(kName)) info.name = read_bytes(message);
  return info;
}

/// Where each value of a sparse tensor lies in the dense one.
Shape dense_positions(const Tensor& indices, const Shape& shape, int64_t count) {
  const Shape ranges = indices.shape().size() == 2 ? shape : Shape{element_count(shape)};
  if (indices.dtype() != DType::int64 || indices.size() != count * std::ssize(ranges)) {
    fail("its indices do not match its {} values; the file is damaged, so export it again", count);
  }
  const Shape given = to_integers(indices);
  Shape positions(count);
  for (size_t i = 0; i < given.size(); ++i) {
    const int64_t range = ranges[i % ranges.size()];
    if (given[i] < 0 || given[i] >= range) {
      fail("its index {} is outside the shape {}; the file is damaged, so export it again",
           given[i], to_string(shape));
    }
    int64_t& position = positions[i / ranges.size()];
    position = position * range + given[i];
  }
  return positions;
}

TensorData read_sparse_tensor(pbf_reader message, TensorReader& tensors) {
  enum : std::uint8_t { kValues = 1, kIndices = 2, kDims = 3 };
  TensorData tensor = tensors.read(child(message, kValues).value_or(pbf_reader()));
  const TensorData indices = tensors.read(child(message, kIndices).value_or(pbf_reader()));
  if (!tensor.weight) return tensor;
  Shape shape;
  while (message.next(kDims)) append_integers(message, shape);
  const Tensor values = tensor.weight->load();
  const Shape positions = with_location(fmt::format("sparse tensor \"{}\"", tensor.name), [&] {
    if (element_count(shape) > kLargestMadeConstant) {
      fail("it stands for {} elements, and the limit is {}; export the model again",
           element_count(shape), kLargestMadeConstant);
    }
    return dense_positions(indices.weight ? indices.weight->load() : integer_tensor({0}, {}), shape,
                           values.size());
  });
  tensor.weight = ir::lazy_weight(values.dtype(), shape, [values, positions, shape] {
    Tensor dense = filled(values.dtype(), shape, make_scalar(0, values.dtype()));
    const size_t width = size_of(values.dtype());
    for (size_t i = 0; i < positions.size(); ++i) {
      std::memcpy(dense.data<char>() + positions[i] * width, values.data<char>() + i * width,
                  width);
    }
    return dense;
  });
  return tensor;
}

std::string read_domain(pbf_reader& field) {
  const std::string_view domain = read_bytes(field);
  return domain == "ai.onnx" ? "" : std::string(domain);
}

void read_opset(pbf_reader message, int64_t& standard, Opsets& others) {
  enum : std::uint8_t { kDomain = 1, kVersion = 2 };
  std::string domain;
  for (pbf_reader field = message; field.next(kDomain);) domain = read_domain(field);
  while (message.next(kVersion)) {
    (domain.empty() ? standard : others[domain]) = read_integer(message);
  }
}

void read_graph(pbf_reader message, TensorReader& tensors, int depth, Graph& graph);

std::pair<std::string, Attribute> read_attribute(pbf_reader message, TensorReader& tensors,
                                                 int depth) {
  enum : std::uint8_t {
    kName = 1,
    kF = 2,
    kI = 3,
    kS = 4,
    kT = 5,
    kG = 6,
    kFloats = 7,
    kInts = 8,
    kStrings = 9,
    kTp = 14,
    kType = 20,
    kReference = 21,
    kSparseTensor = 22
  };
  std::string name;
  std::string reference;
  Attribute value;
  std::vector<double> reals;
  std::vector<int64_t> integers;
  std::vector<std::string> strings;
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
      case kG: {
        const auto graph = std::make_shared<Graph>();
        read_graph(read_message(message), tensors, depth + 1, *graph);
        value = Subgraph(graph);
        break;
      }
      case kFloats:
        append_floats(message, reals);
        break;
      case kInts:
        append_integers(message, integers);
        break;
      case kStrings:
        strings.emplace_back(read_bytes(message));
        break;
      case kTp:
        value = read_type(read_message(message));
        break;
      case kType:
        type = read_integer(message);
        break;
      case kReference:
        reference = read_bytes(message);
        break;
      case kSparseTensor:
        value = read_sparse_tensor(read_message(message), tensors);
        break;
      default:
        message.skip();
    }
  }
  if (!reference.empty()) return {std::move(name), AttributeReference{std::move(reference), type}};
  // A writer may leave out a zero or an empty list, and then only the type says what was meant.
  enum : std::uint8_t {
    kFloatType = 1,
    kIntType = 2,
    kStringType = 3,
    kFloatsType = 6,
    kIntsType = 7,
    kStringsType = 8
  };
  if (std::holds_alternative<std::monostate>(value)) {
    if (type == kFloatType) value = 0.0;
    if (type == kIntType) value = int64_t{0};
    if (type == kStringType) value = std::string();
    if (type == kFloatsType || !reals.empty()) value = reals;
    if (type == kIntsType || !integers.empty()) value = integers;
    if (type == kStringsType || !strings.empty()) value = strings;
  }
  return {std::move(name), std::move(value)};
}

Node read_node(pbf_reader message, TensorReader& tensors, int depth) {
  enum : std::uint8_t {
    kInput = 1,
    kOutput = 2,
    kName = 3,
    kOpType = 4,
    kAttribute = 5,
    kDomain = 7,
    kOverload = 8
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
        node.attributes.insert(read_attribute(read_message(message), tensors, depth));
        break;
      case kDomain:
        node.domain = read_domain(message);
        break;
      case kOverload:
        node.overload = read_bytes(message);
        break;
      default:
        message.skip();
    }
  }
  if (node.op_type == "Constant" && node.attributes.contains("sparse_value")) {
    node.attributes["value"] = std::move(node.attributes.extract("sparse_value").mapped());
  }
  return node;
}

void read_graph(pbf_reader message, TensorReader& tensors, int depth, Graph& graph) {
  enum : std::uint8_t { kNode = 1, kInitializer = 5, kInput = 11, kOutput = 12, kSparse = 15 };
  if (depth > kDeepestNesting) {
    fail<UnsupportedError>("its subgraphs are nested more than {} deep; export a flatter model",
                           kDeepestNesting);
  }
  while (message.next()) {
    switch (message.tag()) {
      case kNode:
        graph.nodes.push_back(read_node(read_message(message), tensors, depth));
        break;
      case kInitializer:
        graph.initializers.push_back(tensors.read(read_message(message)));
        break;
      case kInput:
        graph.inputs.push_back(read_value_info(read_message(message)));
        break;
      case kOutput:
        graph.outputs.push_back(read_value_info(read_message(message)));
        break;
      case kSparse:
        graph.initializers.push_back(read_sparse_tensor(read_message(message), tensors));
        break;
      default:
        message.skip();
    }
  }
}

Function read_function(pbf_reader message, TensorReader& tensors) {
  enum : std::uint8_t {
    kName = 1,
    kInput = 4,
    kOutput = 5,
    kNeeded = 6,
    kNode = 7,
    kOpsetImport = 9,
    kDomain = 10,
    kDefault = 11,
    kOverload = 13
  };
  Function function;
  while (message.next()) {
    switch (message.tag()) {
      case kName:
        function.name = read_bytes(message);
        break;
      case kInput:
        function.body.inputs.emplace_back().name = read_bytes(message);
        break;
      case kOutput:
        function.body.outputs.emplace_back().name = read_bytes(message);
        break;
      case kNode:
        function.body.nodes.push_back(read_node(read_message(message), tensors, 0));
        break;
      case kNeeded:
        function.needed_attributes.emplace_back(read_bytes(message));
        break;
      case kOpsetImport:
        read_opset(read_message(message), function.opset, function.opsets);
        break;
      case kDomain:
        function.domain = read_domain(message);
        break;
      case kDefault:
        function.defaults.insert(read_attribute(read_message(message), tensors, 0));
        break;
      case kOverload:
        function.overload = read_bytes(message);
        break;
      default:
        message.skip();
    }
  }
  return function;
}

Model parse(std::string_view bytes, TensorReader tensors) {
  enum : std::uint8_t { kProducer = 2, kVersion = 3, kGraph = 7, kOpsetImport = 8, kFunction = 25 };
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
        read_graph(read_message(message), tensors, 0, model);
        has_graph = true;
      } else if (message.tag() == kOpsetImport) {
        read_opset(read_message(message), model.opset, model.opsets);
        has_opsets = true;
      } else if (message.tag() == kFunction) {
        model.functions.push_back(read_function(read_message(message), tensors));
      } else if (message.tag() == kProducer || message.tag() == kVersion) {
        model.producer += (model.producer.empty() ? "" : " ") + std::string(read_bytes(message));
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

std::string name_of(const Node& node) {
  const auto output = std::ranges::find_if_not(node.outputs, &std::string::empty);
  return node.name.empty() && output != node.outputs.end() ? *output : node.name;
}

std::string full_type(const Node& node) {
  return node.domain.empty() ? node.op_type : node.domain + "." + node.op_type;
}

Model read_model(const std::filesystem::path& path) {
  const auto file = std::make_shared<const MappedFile>(path);
  Model model =
      with_location(path.string(), [&] { return parse(file->bytes(), TensorReader(file, path)); });
  model.origin = path.string();
  model.path = path;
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

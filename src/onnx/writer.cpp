// Writes ModelProto. The field numbers are those of onnx.proto.
#include <algorithm>
#include <array>
#include <protozero/pbf_writer.hpp>

#include "core/fail.h"
#include "core/narrow.h"
#include "core/overloaded.h"
#include "core/tensor.h"
#include "onnx/model.h"

namespace burnish::onnx {
namespace {

enum : std::uint8_t { kModelGraph = 7, kGraphOutput = 12 };

/// A serialized message. Unlike protozero's nested writers, it keeps a child that has no fields.
class Message {
 public:
  Message& add(protozero::pbf_tag_type tag, std::string_view bytes) {
    protozero::pbf_writer(bytes_).add_bytes(tag, bytes.data(), bytes.size());
    return *this;
  }
  Message& add(protozero::pbf_tag_type tag, const Message& child) { return add(tag, child.bytes_); }
  Message& add(protozero::pbf_tag_type tag, int64_t number) {
    protozero::pbf_writer(bytes_).add_int64(tag, number);
    return *this;
  }
  Message& add(protozero::pbf_tag_type tag, double number) {
    protozero::pbf_writer(bytes_).add_float(tag, static_cast<float>(number));
    return *this;
  }
  template <class T>
  Message& add(protozero::pbf_tag_type tag, const std::vector<T>& values) {
    for (const T& value : values) add(tag, value);
    return *this;
  }
  Message& add_unless_empty(protozero::pbf_tag_type tag, std::string_view text) {
    return text.empty() ? *this : add(tag, text);
  }

  const std::string& bytes() const { return bytes_; }

 private:
  std::string bytes_;
};

/// Elements of less than a byte follow one another without gaps, lowest bit first. A boolean
/// is 0 or 1.
Tensor packed(const Tensor& tensor) {
  const int64_t width = bit_width(tensor.dtype());
  if (tensor.dtype() == DType::boolean)
    return Tensor(DType::uint8, tensor.shape(), tensor.data(), nullptr).converted(DType::boolean);
  if (width >= 8) return tensor;
  const Tensor bits = filled(DType::uint8, {ceil_div(tensor.size() * width, 8)}, {});
  for (int64_t i = 0; i < tensor.size() * width; ++i) {
    const unsigned bit = tensor.data<std::uint8_t>()[i / width] >> (i % width) & 1U;
    bits.data<std::uint8_t>()[i / 8] |= bit << (i % 8);
  }
  return bits;
}

Message type_of(const ValueInfo& value) {
  enum : std::uint8_t { kTensor = 1, kSequence = 4, kOptional = 9, kElement = 1, kShape = 2 };
  enum : std::uint8_t { kDim = 1, kValue = 1, kParam = 2 };
  Message tensor = Message().add(kElement, value.type_code);
  if (value.shape) {
    Message shape;
    for (const Axis& axis : *value.shape) {
      shape.add(kDim, axis.size >= 0 ? Message().add(kValue, axis.size)
                                     : Message().add_unless_empty(kParam, axis.name));
    }
    tensor.add(kShape, shape);
  }
  Message type = Message().add(kTensor, tensor);
  if (value.is_sequence) type = Message().add(kSequence, Message().add(kElement, type));
  return value.is_optional ? Message().add(kOptional, Message().add(kElement, type)) : type;
}

Message value_info(const ValueInfo& value) {
  enum : std::uint8_t { kName = 1, kType = 2 };
  Message message = Message().add(kName, value.name);
  return value.type_code == 0 ? message : message.add(kType, type_of(value));
}

void add_opsets(Message& message, protozero::pbf_tag_type tag, int64_t standard,
                const Opsets& others) {
  enum : std::uint8_t { kDomain = 1, kVersion = 2 };
  if (standard != 0) message.add(tag, Message().add(kDomain, "").add(kVersion, standard));
  for (const auto& [domain, version] : others)
    message.add(tag, Message().add(kDomain, domain).add(kVersion, version));
}

/// The first version of the format that has all that this opset can need.
int64_t ir_version(int64_t opset) {
  constexpr int64_t kOldest = 8;
  constexpr std::array kFirstOpsets{19, 21, 23, 24, 25, 28};
  return kOldest + (std::ranges::upper_bound(kFirstOpsets, opset) - kFirstOpsets.begin());
}

class Writer {
 public:
  Writer(const std::filesystem::path& path, const Model& model)
      : data_path_(path.string() + ".data"), opsets_(model.opsets) {}

  Message write(const Model& model) {
    enum : std::uint8_t { kIrVersion = 1, kProducer = 2, kOpset = 8, kFunction = 25 };
    Message message = Message().add(kIrVersion, ir_version(model.opset)).add(kProducer, "burnish");
    message.add(kModelGraph, graph(model));
    for (const Function& each : model.functions)
      message.add(kFunction, function(each, model.opset));
    add_opsets(message, kOpset, model.opset, opsets_);
    if (data_) data_->commit();
    return message;
  }

 private:
  Message tensor(const TensorData& held) {
    enum : std::uint8_t {
      kDims = 1,
      kType = 2,
      kName = 8,
      kRaw = 9,
      kExternal = 13,
      kLocation = 14
    };
    constexpr size_t kMostInside = size_t{1} << 30U;
    constexpr size_t kLeastOutside = 1024;
    if (!held.weight)
      fail<UnsupportedError>("tensor \"{}\" is {}, which Burnish cannot write", held.name,
                             type_name(held.type_code));
    const Tensor values = packed(held.weight->load());
    const std::string_view bytes(values.data<char>(), values.bytes());
    Message message = Message().add(kDims, held.weight->shape).add(kType, held.type_code);
    message.add_unless_empty(kName, held.name);
    if (bytes.size() < kLeastOutside || inside_ + bytes.size() <= kMostInside) {
      inside_ += bytes.size();
      return message.add(kRaw, bytes);
    }
    if (!data_) data_.emplace(data_path_);
    data_->append(std::string(-data_->size() % 64, '\0'));
    for (const auto& [key, value] : {std::pair{"location", data_path_.filename().string()},
                                     {"offset", std::to_string(data_->size())},
                                     {"length", std::to_string(bytes.size())}})
      message.add(kExternal, Message().add(1, key).add(2, value));
    data_->append(bytes);
    return message.add(kLocation, int64_t{1});
  }

  Message attribute(const std::string& name, const Attribute& value) {
    enum : std::uint8_t { kName = 1, kType = 20, kReference = 21 };
    Message message = Message().add(kName, name);
    // Each kind's field is one after its number in AttributeType.
    const auto set = [&](int64_t kind, const auto& content) {
      message.add(static_cast<protozero::pbf_tag_type>(kind + 1), content).add(kType, kind);
    };
    std::visit(
        Overloaded{[&](std::monostate) {
                     fail<UnsupportedError>(
                         "attribute \"{}\" is of a kind that Burnish cannot write", name);
                   },
                   [&](double real) { set(1, real); }, [&](int64_t integer) { set(2, integer); },
                   [&](const std::string& text) { set(3, text); },
                   [&](const TensorData& held) { set(4, tensor(held)); },
                   [&](const Subgraph& body) { set(5, graph(*body)); },
                   [&](const std::vector<double>& reals) { set(6, reals); },
                   [&](const std::vector<int64_t>& integers) { set(7, integers); },
                   [&](const std::vector<std::string>& texts) { set(8, texts); },
                   [&](const ValueInfo& type) { set(13, type_of(type)); },
                   [&](const AttributeReference& reference) {
                     message.add(kReference, reference.name).add(kType, reference.kind);
                   }},
        value);
    return message;
  }

  Message node(const Node& written) {
    enum : std::uint8_t {
      kInput = 1,
      kOutput = 2,
      kName = 3,
      kOp = 4,
      kAttribute = 5,
      kDomain = 7,
      kOverload = 8
    };
    Message message = Message().add(kInput, written.inputs).add(kOutput, written.outputs);
    message.add_unless_empty(kName, written.name).add(kOp, written.op_type);
    for (const auto& [name, value] : written.attributes)
      message.add(kAttribute, attribute(name, value));
    // A Network names no version for the other domains that it uses.
    if (!written.domain.empty()) opsets_.try_emplace(written.domain, 1);
    return message.add_unless_empty(kDomain, written.domain)
        .add_unless_empty(kOverload, written.overload);
  }

  Message graph(const Graph& written) {
    enum : std::uint8_t { kNode = 1, kName = 2, kInitializer = 5, kInput = 11 };
    Message message;
    for (const Node& each : written.nodes) message.add(kNode, node(each));
    message.add(kName, "graph");
    for (const TensorData& each : written.initializers) message.add(kInitializer, tensor(each));
    for (const ValueInfo& each : written.inputs) message.add(kInput, value_info(each));
    for (const ValueInfo& each : written.outputs) message.add(kGraphOutput, value_info(each));
    return message;
  }

  Message function(const Function& written, int64_t model_opset) {
    enum : std::uint8_t {
      kName = 1,
      kInput = 4,
      kOutput = 5,
      kNeeded = 6,
      kNode = 7,
      kOpset = 9,
      kDomain = 10,
      kDefault = 11,
      kOverload = 13
    };
    Message message = Message().add(kName, written.name).add(kNeeded, written.needed_attributes);
    for (const ValueInfo& each : written.body.inputs) message.add(kInput, each.name);
    for (const ValueInfo& each : written.body.outputs) message.add(kOutput, each.name);
    for (const Node& each : written.body.nodes) message.add(kNode, node(each));
    add_opsets(message, kOpset, written.opset == 0 ? model_opset : written.opset, written.opsets);
    for (const auto& [name, value] : written.defaults)
      message.add(kDefault, attribute(name, value));
    return message.add(kDomain, written.domain).add_unless_empty(kOverload, written.overload);
  }

  std::filesystem::path data_path_;
  Opsets opsets_;
  std::optional<AtomicFile> data_;
  size_t inside_ = 0;
};

}  // namespace

void write_model(const std::filesystem::path& path, const Model& model) {
  AtomicFile file(path);
  with_location(path.string(), [&] { file.append(Writer(path, model).write(model).bytes()); });
  file.commit();
}

std::string outputs_to_append(const std::vector<std::string>& names) {
  Message graph;
  for (const std::string& name : names) graph.add(kGraphOutput, value_info({name}));
  return Message().add(kModelGraph, graph).bytes();
}

}  // namespace burnish::onnx

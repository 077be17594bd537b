#include "builder/engine_file.h"

#include "builder/container.h"
#include "builder/sections.h"
#include "core/bands.h"
#include "core/fail.h"
#include "core/file_kind.h"
#include "core/narrow.h"
#include "core/tensor.h"

namespace burnish::builder {
namespace {

void require_engine_magic(std::string_view bytes) {
  if (bytes.empty()) fail("not a Burnish engine: it is empty; copy it again, or rebuild it");
  // The container reports a file that ends inside the magic as truncated.
  if (bytes.starts_with(kEngineMagic) || kEngineMagic.starts_with(bytes)) return;
  if (const auto kind = explain_file_kind(bytes)) fail("not a Burnish engine: {}", *kind);
  // An ONNX model starts with its ir_version field.
  fail("not a Burnish engine{} make one with \"burnish build MODEL.onnx -o MODEL.engine\"",
       bytes.front() == '\x08' ? ": it looks like an ONNX model;" : ";");
}

/// A file holds two 4-bit elements in each byte, the first in its low half.
Tensor as_stored(const Tensor& tensor) {
  if (bit_width(tensor.dtype()) != 4) return tensor;
  const Tensor pairs = filled(DType::uint8, {ceil_div(tensor.size(), 2)}, {});
  auto* bytes = pairs.data<std::uint8_t>();
  const auto* codes = tensor.data<std::uint8_t>();
  for (int64_t i = 0, count = tensor.size(); i < count; ++i)
    bytes[i / 2] |= (codes[i] & 0xFU) << (i % 2 * 4);
  return pairs;
}

ir::WeightRef from_pairs(const Tensor& pairs, DType dtype, const Shape& shape) {
  return ir::lazy_weight(dtype, shape, [=] {
    Tensor tensor(dtype, shape);
    const auto* bytes = pairs.data<std::uint8_t>();
    auto* codes = tensor.data<std::uint8_t>();
    for_each_band(tensor.size(), 1, [&](int64_t first, int64_t count) {
      for (int64_t i = first; i < first + count; ++i) codes[i] = bytes[i / 2] >> (i % 2 * 4) & 0xFU;
    });
    return tensor;
  });
}

}  // namespace

EngineFile read_engine_file(const std::filesystem::path& path) {
  const auto file = std::make_shared<const MappedFile>(path);
  return with_location(path.string(), [&] {
    require_engine_magic(file->bytes());
    const Container container(file->bytes());
    const std::vector<std::string_view> weights = container.all(SectionKind::weight);
    const auto weight = [&](size_t index, DType dtype, const Shape& shape) {
      const bool paired = bit_width(dtype) == 4;
      const int64_t count = paired ? ceil_div(element_count(shape), 2) : element_count(shape);
      if (index >= weights.size() || weights[index].size() != count * size_of(dtype))
        fail_damaged(fmt::format("weight {} does not match its shape", index));
      const char* data = weights[index].data();
      if (dtype == DType::boolean)
        return ir::resident_weight(Tensor(DType::uint8, shape, data, file).converted(dtype));
      return paired ? from_pairs(Tensor(DType::uint8, {count}, data, file), dtype, shape)
                    : ir::resident_weight(Tensor(dtype, shape, data, file));
    };
    EngineFile engine{decode_model(container.only(SectionKind::model), weight), {}};
    engine.model.files.push_back(file);
    for (const std::string_view section : container.all(SectionKind::tuning)) {
      engine.tuning.merge(decode_tuning(section));
    }
    return engine;
  });
}

void write_engine_file(const std::filesystem::path& path, const PortableModel& model,
                       const Tuning& tuning) {
  ContainerWriter writer(path, kEngineMagic, model.sections.size() + 2);
  writer.add(SectionKind::model, model.encoded);
  for (const ir::WeightRef& weight : model.sections) {
    model.require_unchanged_files();
    const Tensor tensor = as_stored(weight->load());
    writer.add(SectionKind::weight, {tensor.data<char>(), tensor.bytes()});
  }
  model.require_unchanged_files();
  writer.add(SectionKind::tuning, encode_tuning(tuning));
  writer.commit();
}

}  // namespace burnish::builder

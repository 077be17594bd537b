#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <protozero/pbf_reader.hpp>
#include <vector>

#include "onnx/model.h"

namespace burnish::onnx {

/// Throws unless the current field has this wire type, which protozero only asserts.
protozero::pbf_reader& expect(protozero::pbf_reader& field, protozero::pbf_wire_type type);
std::int64_t read_integer(protozero::pbf_reader& field);
std::string_view read_bytes(protozero::pbf_reader& field);
protozero::pbf_reader read_message(protozero::pbf_reader& field);
/// Repeated fields may be packed or not.
void append_integers(protozero::pbf_reader& field, std::vector<std::int64_t>& values);
void append_floats(protozero::pbf_reader& field, std::vector<double>& values);

/// Reads TensorProtos, and maps each external data file once.
class TensorReader {
 public:
  /// `owner` keeps the messages' bytes alive. External data needs the `model`'s path.
  TensorReader(std::shared_ptr<const void> owner, std::optional<std::filesystem::path> model)
      : owner_(std::move(owner)), model_(std::move(model)) {}

  TensorData read(protozero::pbf_reader message);
  const auto& external_files() const { return files_; }

 private:
  struct Fields;
  ir::WeightRef decode(const Fields& fields, DType dtype);
  std::shared_ptr<const MappedFile> open_external(const std::string& location);

  std::shared_ptr<const void> owner_;
  std::optional<std::filesystem::path> model_;
  std::map<std::string, std::shared_ptr<const MappedFile>> files_;
};

}  // namespace burnish::onnx

#include "input_files.h"

#include <fmt/format.h>

#include <algorithm>
#include <fstream>

namespace burnish::cli {
namespace {

namespace fs = std::filesystem;

bool starts_with(const fs::path& file, std::string_view magic) {
  std::error_code ignored;
  if (!fs::is_regular_file(file, ignored)) return false;
  std::string head(magic.size(), '\0');
  std::ifstream(file, std::ios::binary).read(head.data(), std::ssize(head));
  return head == magic;
}

/// Raw bytes may begin with anything, so only their name tells them.
bool is_raw(const fs::path& file) {
  const fs::path ending = file.extension();
  return (ending == ".bin" || ending == ".raw" || ending == ".dat") &&
         !starts_with(file, "\x93NUMPY");
}

bool is_archive(const fs::path& file) { return !is_raw(file) && starts_with(file, "PK"); }

Shape raw_shape(const fs::path& file, const TensorInfo& input, const Arguments& arguments) {
  const std::map<std::string, Shape> requested = requested_shapes(arguments);
  if (requested.contains(input.name)) return requested.at(input.name);
  Shape shape = input.shape;
  if (std::ranges::count(shape, -1) > 1) {
    throw InputError(fmt::format("{}: raw bytes do not give the shape of \"{}\"; add --shape",
                                 file.string(), input.name));
  }
  std::uintmax_t slice = size_of(input.dtype);
  for (const std::int64_t size : shape) slice *= std::max<std::int64_t>(size, 1);
  std::error_code error;
  const std::uintmax_t slices = fs::file_size(file, error) / slice;
  std::ranges::replace(shape, -1, error ? 1 : std::max<std::int64_t>(slices, 1));
  return shape;
}

Tensor member_of(const fs::path& file, const std::string& name) {
  const Tensors members = load_tensors(file);
  if (members.contains(name)) return members.at(name);
  if (members.size() == 1) return members.begin()->second;
  std::vector<std::string> names;
  for (const auto& member : members) names.push_back(member.first);
  throw InputError(fmt::format("{}: it has no array \"{}\" among [{}]; save it under that name",
                               file.string(), name, fmt::join(names, ", ")));
}

Tensor in_type_of(const TensorInfo& input, const Tensor& tensor, const fs::path& file) {
  try {
    return convert_harmlessly(tensor, input.dtype);
  } catch (const InputError& error) {
    throw InputError(fmt::format("{}: input \"{}\": {}", file.string(), input.name, error.what()));
  }
}

}  // namespace

Tensors read_inputs(const Arguments& arguments, const Engine& engine) {
  const std::vector<TensorInfo> inputs = engine.inputs();
  const auto input_named = [&](const std::string& name) {
    return *std::ranges::find(inputs, name, &TensorInfo::name);
  };
  Tensors tensors;
  std::vector<std::string> single;
  for (const std::string& value : arguments.inputs) {
    if (inputs.size() == 1 || !is_archive(value)) {
      single.push_back(value);
      continue;
    }
    for (const auto& [name, tensor] : load_tensors(value)) {
      check_name("--input " + value, name, inputs);
      tensors[name] = in_type_of(input_named(name), tensor, value);
    }
  }
  for (const auto& [name, file] : named_files("--input", single, inputs)) {
    const TensorInfo input = input_named(name);
    tensors[name] =
        is_raw(file)
            ? load_raw_tensor(file, input.dtype, raw_shape(file, input, arguments))
            : in_type_of(input, is_archive(file) ? member_of(file, name) : load_tensor(file), file);
  }
  return tensors;
}

}  // namespace burnish::cli

#include "burnish/tensor_file.h"

#include "core/dtype.h"
#include "core/fail.h"
#include "core/file.h"
#include "core/npy.h"
#include "core/tensor.h"
#include "core/zip.h"
#include "onnx/model.h"

namespace burnish {
namespace {

Tensor for_numpy(const Tensor& tensor) {
  const DType dtype = tensor.dtype();
  const bool real = dtype == DType::bfloat16 || is_narrow_float(dtype);
  return tensor.converted(real ? DType::float32 : is_narrow(dtype) ? DType::int8 : dtype);
}

}  // namespace

Tensor load_tensor(const std::filesystem::path& path) {
  const MappedFile file(path);
  const std::string_view bytes = file.bytes();
  return with_location(path.string(), [&] {
    if (bytes.starts_with(kZipMagic)) {
      fail("it is a zip archive, such as a .npz file; save each array with numpy.save");
    }
    return bytes.starts_with(kNpyMagic) ? parse_npy(bytes) : onnx::read_tensor(bytes);
  });
}

std::map<std::string, Tensor> load_tensors(const std::filesystem::path& path) {
  const MappedFile file(path);
  std::map<std::string, Tensor> tensors;
  with_location(path.string(), [&] {
    if (!file.bytes().starts_with("PK")) fail("it is not a .npz file; save it with numpy.savez");
    for_each_member(file.bytes(), [&](const std::string& member, std::string_view bytes) {
      const std::string name = member.substr(0, member.rfind(".npy"));
      if (!bytes.starts_with(kNpyMagic))
        fail("its member \"{}\" is not an array; save it with numpy.savez", member);
      tensors[name] =
          with_location(fmt::format("array \"{}\"", name), [&] { return parse_npy(bytes); });
    });
  });
  return tensors;
}

void save_tensor(const std::filesystem::path& path, const Tensor& tensor) {
  const Tensor stored = for_numpy(tensor);
  AtomicFile file(path);
  file.append(npy_header(stored.dtype(), stored.shape()));
  file.append({stored.data<char>(), stored.bytes()});
  file.commit();
}

void save_tensors(const std::filesystem::path& path, const std::map<std::string, Tensor>& tensors) {
  ZipWriter archive(path);
  for (const auto& [name, tensor] : tensors) {
    const Tensor stored = for_numpy(tensor);
    archive.add(name + ".npy", npy_header(stored.dtype(), stored.shape()),
                {stored.data<char>(), stored.bytes()});
  }
  archive.commit();
}

Tensor load_raw_tensor(const std::filesystem::path& path, DType dtype, const Shape& shape) {
  const MappedFile file(path);
  const size_t needed = element_count(shape) * size_of(dtype);
  if (file.bytes().size() != needed) {
    fail("{}: it has {} bytes, but {} of {} takes {}; {}", path.string(), file.bytes().size(),
         to_string(shape), to_string(dtype), needed,
         file.bytes().starts_with(kNpyMagic) ? "it is a .npy file, so write it with tofile instead"
                                             : "check the shape and the type");
  }
  // Any byte but 0 is true.
  const Tensor bytes(dtype == DType::boolean ? DType::uint8 : dtype, shape, file.bytes().data(),
                     nullptr);
  return dense_copy(bytes.view()).converted(dtype);
}

}  // namespace burnish

#include "burnish/tensor_file.h"

#include "core/dtype.h"
#include "core/fail.h"
#include "core/file.h"
#include "core/npy.h"
#include "core/zip.h"
#include "onnx/model.h"

namespace burnish {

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
  const DType dtype = tensor.dtype();
  const bool real = dtype == DType::bfloat16 || is_narrow_float(dtype);
  const Tensor stored = tensor.converted(real               ? DType::float32
                                         : is_narrow(dtype) ? DType::int8
                                                            : dtype);
  AtomicFile file(path);
  file.append(npy_header(stored.dtype(), stored.shape()));
  file.append({stored.data<char>(), stored.bytes()});
  file.commit();
}

}  // namespace burnish

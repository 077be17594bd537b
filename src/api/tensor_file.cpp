#include "burnish/tensor_file.h"

#include "core/fail.h"
#include "core/file.h"
#include "core/npy.h"
#include "onnx/model.h"

namespace burnish {

Tensor load_tensor(const std::filesystem::path& path) {
  const MappedFile file(path);
  const std::string_view bytes = file.bytes();
  return with_location(path.string(), [&] {
    if (bytes.starts_with("PK\x03\x04")) {
      fail("it is a zip archive, such as a .npz file; save each array with numpy.save");
    }
    return bytes.starts_with(kNpyMagic) ? parse_npy(bytes) : onnx::read_tensor(bytes);
  });
}

void save_tensor(const std::filesystem::path& path, const Tensor& tensor) {
  const Tensor stored =
      tensor.dtype() == DType::bfloat16 ? tensor.converted(DType::float32) : tensor;
  AtomicFile file(path);
  file.append(npy_header(stored.dtype(), stored.shape()));
  file.append({stored.data<char>(), stored.bytes()});
  file.commit();
}

}  // namespace burnish

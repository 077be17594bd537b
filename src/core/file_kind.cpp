#include "core/file_kind.h"

#include <array>

namespace burnish {
namespace {

using namespace std::string_view_literals;

struct Signature {
  std::size_t offset;
  std::string_view bytes;
  const char* explanation;
};

constexpr const char* kCheckpoint =
    "it is a PyTorch checkpoint or another zip archive; export the model with torch.onnx.export";
constexpr const char* kPickle =
    "it is a Python pickle, such as a PyTorch checkpoint; export the model with torch.onnx.export";
constexpr const char* kPlan =
    "it is a TensorRT plan, which only TensorRT can read; use the ONNX model it was built from";
constexpr const char* kWebPage = "it is a web page; download the raw file instead";

constexpr std::array kSignatures{
    Signature{0, "version https://git-lfs",
              "it is a Git LFS pointer, not the file itself; run \"git lfs pull\" to fetch it"},
    Signature{0, "PK\x03\x04", kCheckpoint},
    Signature{0, "\x80\x02", kPickle},
    Signature{0, "\x80\x03", kPickle},
    Signature{0, "\x80\x04", kPickle},
    Signature{0, "\x80\x05", kPickle},
    Signature{0, "ptrt", kPlan},
    Signature{0, "ftrt", kPlan},
    Signature{0, kEngineMagic, "it is a Burnish engine; load it instead of building from it"},
    Signature{0, kTimingCacheMagic, "it is a Burnish timing cache; pass it as the timing cache"},
    Signature{0, "GGUF", "it is a GGUF file; export the original model to ONNX"},
    Signature{0, "\x89HDF", "it is an HDF5 file, such as a Keras model; convert it to ONNX"},
    Signature{0, "\x93NUMPY", "it is a NumPy array; pass it as an input"},
    Signature{0, "\x1f\x8b", "it is compressed with gzip; unpack it first"},
    Signature{0, "<!DOCTYPE", kWebPage},
    Signature{0, "<!doctype", kWebPage},
    Signature{0, "<html", kWebPage},
    Signature{4, "TFL3", "it is a TensorFlow Lite model; convert it to ONNX"},
    Signature{4, "ORTM", "it is in ONNX Runtime's own format; use the .onnx file it was made from"},
    Signature{
        5, "\0\0\0{\""sv,
        "it is a safetensors file, which holds weights but no graph; export the model to ONNX"},
};

}  // namespace

std::optional<std::string> explain_file_kind(std::string_view bytes) {
  if (bytes.empty()) return "it is empty; download or export it again";
  for (const Signature& signature : kSignatures) {
    if (bytes.size() > signature.offset &&
        bytes.substr(signature.offset).starts_with(signature.bytes)) {
      return signature.explanation;
    }
  }
  return std::nullopt;
}

}  // namespace burnish

// Each reader of a file format, as a function of the file's bytes, for tests and fuzzers.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <string_view>

namespace burnish::readers {

/// A file in memory.
class MemoryFile {
 public:
  explicit MemoryFile(std::string_view bytes);
  MemoryFile(const MemoryFile&) = delete;
  MemoryFile& operator=(const MemoryFile&) = delete;
  ~MemoryFile();

  std::filesystem::path path() const { return "/proc/self/fd/" + std::to_string(descriptor_); }

 private:
  int descriptor_;
};

/// Gives whether the bytes were accepted. It throws nothing that a bad file should cause.
using Reader = std::function<bool(std::string_view)>;

/// "onnx", "engine", "cache", "tensor" and "log". The checksums of an engine or a cache are mended
/// first, so that damage reaches what lies behind them.
const std::map<std::string, Reader>& all();

}  // namespace burnish::readers

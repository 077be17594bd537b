#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "core/file.h"

namespace burnish {

constexpr std::string_view kZipMagic = "PK\x03\x04";

/// Calls `visit(name, contents)` for each member of a zip archive, stored or deflated.
void for_each_member(std::string_view archive,
                     const std::function<void(const std::string&, std::string_view)>& visit);

/// Writes members uncompressed. The file is replaced on `commit`.
class ZipWriter {
 public:
  explicit ZipWriter(const std::filesystem::path& path) : file_(path) {}

  /// The member holds `head` and then `body`.
  void add(const std::string& name, std::string_view head, std::string_view body);
  void commit();

 private:
  AtomicFile file_;
  std::string directory_;
  std::size_t count_ = 0;
};

}  // namespace burnish

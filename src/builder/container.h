// The checksummed sections that engine files and timing caches are made of.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "core/file.h"

namespace burnish::builder {

/// It rises only when an older reader would misread a file.
constexpr std::uint32_t kFormatVersion = 2;

/// Readers skip the kinds that they do not know.
enum class SectionKind : std::uint8_t { model = 1, weight = 2, tuning = 3 };

class ContainerWriter {
 public:
  ContainerWriter(const std::filesystem::path& path, std::string_view magic, std::size_t sections);

  void add(SectionKind kind, std::string_view bytes);
  /// Until this is called, the file at `path` is as it was.
  void commit();

 private:
  AtomicFile file_;
  std::string_view magic_;
  std::size_t sections_;
  std::string table_;
};

class Container {
 public:
  /// Checks every byte after the magic. It throws UnsupportedError for a newer format, and
  /// InputError for damage.
  explicit Container(std::string_view file);

  /// In the file's order. Each starts a multiple of 64 bytes into the file.
  std::vector<std::string_view> all(SectionKind kind) const;
  std::string_view only(SectionKind kind) const;

 private:
  struct Section {
    std::uint64_t kind = 0;
    std::string_view bytes;
  };
  std::vector<Section> sections_;
};

[[noreturn]] void fail_damaged(std::string_view detail);

}  // namespace burnish::builder

// Reading files by mapping them, and writing them atomically.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string_view>

namespace burnish {

class MappedFile {
 public:
  explicit MappedFile(const std::filesystem::path& path);
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile();

  std::string_view bytes() const { return {static_cast<const char*>(data_), size_}; }

  /// Throws if the file was rewritten in place, which changes what the mapping shows.
  void require_unchanged() const;

 private:
  std::filesystem::path path_;
  int descriptor_ = -1;
  void* data_ = nullptr;
  std::size_t size_ = 0;
  std::int64_t modified_ = 0;
};

/// Writes beside the target and renames on `commit`. Without a commit nothing is left behind.
class AtomicFile {
 public:
  explicit AtomicFile(const std::filesystem::path& path);
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();

  void append(std::string_view bytes);
  void overwrite(std::size_t offset, std::string_view bytes);
  std::size_t size() const { return size_; }
  void commit();

 private:
  [[noreturn]] void fail_with_errno() const;

  std::filesystem::path path_;
  std::filesystem::path temporary_;
  int descriptor_ = -1;
  bool named_ = false;
  std::size_t size_ = 0;
};

/// Keeps other threads and processes from locking `path`, even while it is replaced by renaming.
/// It creates the file if there is none. Where locks do not work, or another holder keeps its lock
/// for many seconds, it goes on without one.
class FileLock {
 public:
  explicit FileLock(const std::filesystem::path& path);
  FileLock(const FileLock&) = delete;
  FileLock& operator=(const FileLock&) = delete;
  ~FileLock();

 private:
  int descriptor_ = -1;
};

}  // namespace burnish

#include "core/file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <random>
#include <system_error>
#include <thread>

#include "core/fail.h"

namespace burnish {
namespace {

std::string errno_text() { return std::generic_category().message(errno); }

std::int64_t modification_time(const struct stat& status) {
  return status.st_mtim.tv_sec * 1'000'000'000 + status.st_mtim.tv_nsec;
}

std::string descriptor_path(int descriptor) { return fmt::format("/proc/self/fd/{}", descriptor); }

}  // namespace

MappedFile::MappedFile(const std::filesystem::path& path)
    : path_(path), descriptor_(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  if (descriptor_ < 0) fail("{}: cannot open it: {}; check the path", path.string(), errno_text());
  const auto refuse = [&](const std::string& reason) {
    close(descriptor_);
    fail("{}: {}", path.string(), reason);
  };
  struct stat status{};
  if (fstat(descriptor_, &status) != 0) refuse(errno_text());
  if (S_ISDIR(status.st_mode)) refuse("it is a folder; name the file inside it");
  if (!S_ISREG(status.st_mode)) refuse("it is not a regular file; save the data to a file first");
  size_ = static_cast<std::size_t>(status.st_size);
  modified_ = modification_time(status);
  if (size_ == 0) return;
  data_ = mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, descriptor_, 0);
  if (data_ == MAP_FAILED) refuse("cannot map it: " + errno_text());
}

MappedFile::~MappedFile() {
  if (data_ != nullptr) munmap(data_, size_);
  close(descriptor_);
}

void MappedFile::require_unchanged() const {
  struct stat status{};
  if (fstat(descriptor_, &status) != 0 || static_cast<std::size_t>(status.st_size) != size_ ||
      modification_time(status) != modified_) {
    fail("{}: the file was rewritten while its weights were in use; open it again", path_.string());
  }
}

AtomicFile::AtomicFile(const std::filesystem::path& path) : path_(path) {
  std::error_code ignored;
  if (std::filesystem::is_symlink(path, ignored) && std::filesystem::exists(path, ignored)) {
    path_ = std::filesystem::canonical(path);
  }
  if (std::filesystem::exists(path_, ignored) &&
      !std::filesystem::is_regular_file(path_, ignored)) {
    fail("{}: cannot write it: it is a folder or a device; name a file", path.string());
  }
  const std::filesystem::path folder = path_.has_parent_path() ? path_.parent_path() : ".";
  temporary_ = folder / fmt::format(".burnish-{:08x}.tmp", std::random_device{}());
  // A file with no name vanishes even if the process is killed.
  descriptor_ = open(folder.c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, 0666);
  if (descriptor_ >= 0 && access(descriptor_path(descriptor_).c_str(), F_OK) == 0) return;
  if (descriptor_ >= 0) close(descriptor_);
  descriptor_ = open(temporary_.c_str(), O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, 0666);
  if (descriptor_ < 0) fail_with_errno();
  named_ = true;
}

AtomicFile::~AtomicFile() {
  close(descriptor_);
  if (named_) unlink(temporary_.c_str());
}

void AtomicFile::append(std::string_view bytes) {
  overwrite(size_, bytes);
  size_ += bytes.size();
}

void AtomicFile::overwrite(std::size_t offset, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written =
        pwrite(descriptor_, bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (written < 0 && errno == EINTR) continue;
    if (written < 0) fail_with_errno();
    bytes.remove_prefix(written);
    offset += written;
  }
}

void AtomicFile::commit() {
  if (fsync(descriptor_) != 0) fail_with_errno();
  if (!named_ && linkat(AT_FDCWD, descriptor_path(descriptor_).c_str(), AT_FDCWD,
                        temporary_.c_str(), AT_SYMLINK_FOLLOW) != 0) {
    fail_with_errno();
  }
  named_ = true;
  if (rename(temporary_.c_str(), path_.c_str()) != 0) fail_with_errno();
  named_ = false;
  // The new name outlasts a power cut only once its folder is written too.
  const int folder = open(temporary_.parent_path().c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (folder < 0) return;
  fsync(folder);
  close(folder);
}

void AtomicFile::fail_with_errno() const {
  fail("{}: cannot write it: {}; check that its folder exists, is writable and has room",
       path_.string(), errno_text());
}

FileLock::FileLock(const std::filesystem::path& path) {
  using namespace std::chrono_literals;
  const auto deadline = std::chrono::steady_clock::now() + 30s;
  while (std::chrono::steady_clock::now() < deadline) {
    const int descriptor = open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NONBLOCK, 0666);
    if (descriptor < 0) return;
    const int error = flock(descriptor, LOCK_EX | LOCK_NB) == 0 ? 0 : errno;
    struct stat held{};
    struct stat named{};
    if (error == 0 && fstat(descriptor, &held) == 0 && stat(path.c_str(), &named) == 0 &&
        held.st_ino == named.st_ino) {
      descriptor_ = descriptor;
      return;
    }
    close(descriptor);
    if (error != 0 && error != EWOULDBLOCK && error != EINTR) return;
    std::this_thread::sleep_for(2ms);
  }
}

FileLock::~FileLock() {
  if (descriptor_ < 0) return;
  // A child that was forked meanwhile shares the descriptor, so closing alone would not unlock.
  flock(descriptor_, LOCK_UN);
  close(descriptor_);
}

}  // namespace burnish

#include "core/paged_copy.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdlib>
#include <string>

namespace burnish {
namespace {

/// A file in memory would spare none, and a page that a network fails to deliver kills the process.
bool has_room_on_disk(const std::string& folder, size_t bytes) {
  constexpr size_t kMargin = 10;
  constexpr std::array<std::uint64_t, 5> kDisks{EXT4_SUPER_MAGIC, XFS_SUPER_MAGIC,
                                                BTRFS_SUPER_MAGIC, F2FS_SUPER_MAGIC,
                                                OVERLAYFS_SUPER_MAGIC};
  struct statfs disk{};
  rlimit largest{};
  return statfs(folder.c_str(), &disk) == 0 &&
         std::ranges::count(kDisks, static_cast<std::uint64_t>(disk.f_type)) > 0 &&
         disk.f_bavail * disk.f_bsize / kMargin >= bytes &&
         getrlimit(RLIMIT_FSIZE, &largest) == 0 && largest.rlim_cur >= bytes;
}

}  // namespace

std::shared_ptr<void> paged_copy(std::string_view bytes, const std::function<void()>& after_piece) {
  // The system may keep what one call wrote as one page, and map all of that for a single read.
  constexpr size_t kWrite = size_t{64} << 10U;
  constexpr size_t kPiece = size_t{2} << 20U;
  const char* chosen = secure_getenv("TMPDIR");
  const std::string folder = chosen != nullptr && *chosen != 0 ? chosen : "/var/tmp";
  if (!has_room_on_disk(folder, bytes.size())) return nullptr;
  std::string name = folder + "/burnish-XXXXXX";
  const int descriptor = mkostemp(name.data(), O_CLOEXEC);
  if (descriptor < 0) return nullptr;
  const std::unique_ptr<const int, void (*)(const int*)> closer(
      &descriptor, [](const int* open) { close(*open); });
  unlink(name.c_str());
  for (size_t done = 0; done < bytes.size(); done += kWrite) {
    const std::string_view part = bytes.substr(done, kWrite);
    if (write(descriptor, part.data(), part.size()) != std::ssize(part)) return nullptr;
    if ((done + kWrite) % kPiece == 0) after_piece();
  }
  void* data = mmap(nullptr, bytes.size(), PROT_READ, MAP_SHARED, descriptor, 0);
  if (data == MAP_FAILED) return nullptr;
  return {data, [size = bytes.size()](void* mapping) { munmap(mapping, size); }};
}

}  // namespace burnish

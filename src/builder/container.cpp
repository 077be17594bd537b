#include "builder/container.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <string>

#include "core/fail.h"
#include "core/hash.h"
#include "core/thread_pool.h"

namespace burnish::builder {
namespace {

using std::size_t;
using std::uint64_t;

static_assert(std::endian::native == std::endian::little, "the format is little-endian");

constexpr size_t kMagicBytes = 8;
constexpr size_t kAlignment = 64;

/// It follows the magic, and the section table follows it.
struct Header {
  std::uint32_t version = kFormatVersion;
  std::uint32_t sections = 0;
  uint64_t file_bytes = 0;
  uint64_t checksum = 0;
};

struct Entry {
  uint64_t kind = 0;
  uint64_t offset = 0;
  uint64_t bytes = 0;
  uint64_t checksum = 0;
};

constexpr size_t kTableOffset = kMagicBytes + sizeof(Header);

template <class T>
std::string to_bytes(const T& value) {
  std::string bytes(sizeof(T), '\0');
  std::memcpy(bytes.data(), &value, sizeof(T));
  return bytes;
}

template <class T>
T from_bytes(std::string_view bytes, size_t offset) {
  T value;
  std::memcpy(&value, bytes.data() + offset, sizeof(T));
  return value;
}

uint64_t header_checksum(std::string_view magic, Header header, std::string_view table) {
  header.checksum = 0;
  return checksum(std::string(magic).append(to_bytes(header)).append(table));
}

size_t padding_after(size_t offset) { return (kAlignment - offset % kAlignment) % kAlignment; }

[[noreturn]] void fail_checksum(size_t section) {
  fail_damaged(fmt::format("section {} fails its checksum", section));
}

}  // namespace

void fail_damaged(std::string_view detail) {
  fail("the file is damaged ({}); copy it again, or rebuild it", detail);
}

ContainerWriter::ContainerWriter(const std::filesystem::path& path, std::string_view magic,
                                 size_t sections)
    : file_(path), magic_(magic), sections_(sections) {
  file_.append(std::string(kTableOffset + sections * sizeof(Entry), '\0'));
}

void ContainerWriter::add(SectionKind kind, std::string_view bytes) {
  file_.append(std::string(padding_after(file_.size()), '\0'));
  table_ +=
      to_bytes(Entry{static_cast<uint64_t>(kind), file_.size(), bytes.size(), checksum(bytes)});
  file_.append(bytes);
}

void ContainerWriter::commit() {
  if (table_.size() != sections_ * sizeof(Entry)) {
    fail<Error>("{} sections were announced, and {} written", sections_,
                table_.size() / sizeof(Entry));
  }
  Header header{.sections = static_cast<std::uint32_t>(sections_), .file_bytes = file_.size()};
  header.checksum = header_checksum(magic_, header, table_);
  file_.overwrite(0, std::string(magic_) + to_bytes(header) + table_);
  file_.commit();
}

Container::Container(std::string_view file) {
  if (file.size() < kTableOffset) {
    fail("the file is truncated: it ends inside its header; copy it again, or rebuild it");
  }
  const auto header = from_bytes<Header>(file, kMagicBytes);
  if (header.version > kFormatVersion) {
    fail<UnsupportedError>(
        "the file has format version {}, and this Burnish reads up to {}; upgrade Burnish, or "
        "rebuild the file",
        header.version, kFormatVersion);
  }
  const std::string_view table = file.substr(kTableOffset, header.sections * sizeof(Entry));
  const bool whole_table = table.size() == header.sections * sizeof(Entry);
  const bool intact =
      whole_table && header.checksum == header_checksum(file.substr(0, kMagicBytes), header, table);
  if (file.size() < header.file_bytes && (intact || !whole_table)) {
    fail("the file is truncated: it has {} of its {} bytes; copy it again, or rebuild it",
         file.size(), header.file_bytes);
  }
  if (!intact) fail_damaged("its header fails its checksum");

  std::vector<uint64_t> checksums;
  size_t end = kTableOffset + table.size();
  for (size_t i = 0; i < header.sections; ++i) {
    const auto entry = from_bytes<Entry>(table, i * sizeof(Entry));
    if (entry.offset != end + padding_after(end) || entry.offset > file.size() ||
        entry.bytes > file.size() - entry.offset) {
      fail_damaged(fmt::format("section {} is misplaced", i));
    }
    const std::string_view bytes = file.substr(entry.offset, entry.bytes);
    const std::string_view padding = file.substr(end, entry.offset - end);
    if (padding.find_first_not_of('\0') != std::string_view::npos) fail_checksum(i);
    checksums.push_back(entry.checksum);
    sections_.push_back({entry.kind, bytes});
    end = entry.offset + entry.bytes;
  }
  if (end != file.size()) fail_damaged("other data follows its last section");

  constexpr size_t kBytesPerThread = size_t{16} << 20U;
  std::vector<uint64_t> found(sections_.size());
  ThreadPool pool(
      static_cast<int>(std::min<size_t>(usable_cores(), 1 + file.size() / kBytesPerThread)));
  pool.run(std::ssize(found),
           [&](int64_t i, int /*thread*/) { found[i] = checksum(sections_[i].bytes); });
  for (size_t i = 0; i < found.size(); ++i) {
    if (found[i] != checksums[i]) fail_checksum(i);
  }
}

std::vector<std::string_view> Container::all(SectionKind kind) const {
  std::vector<std::string_view> found;
  for (const Section& section : sections_) {
    if (section.kind == static_cast<uint64_t>(kind)) found.push_back(section.bytes);
  }
  return found;
}

std::string_view Container::only(SectionKind kind) const {
  const std::vector<std::string_view> found = all(kind);
  if (found.size() != 1) fail_damaged("a section is missing or repeated");
  return found.front();
}

}  // namespace burnish::builder

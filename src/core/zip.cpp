#include "core/zip.h"

#define ZLIB_CONST
#include <zlib.h>

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "core/fail.h"

namespace burnish {
namespace {

using Size = std::uint64_t;

[[noreturn]] void fail_damaged() {
  fail("it is truncated or damaged; save it again with numpy.savez");
}

std::string_view part(std::string_view bytes, Size at, Size size) {
  if (at > bytes.size() || size > bytes.size() - at) fail_damaged();
  return bytes.substr(at, size);
}

Size number(std::string_view bytes, Size at, Size size) {
  Size value = 0;
  std::memcpy(&value, part(bytes, at, size).data(), size);
  return value;
}

std::string inflated(std::string_view packed, Size size) {
  constexpr Size kBestRatio = 1032;
  constexpr Size kLargestStep = 1U << 30U;
  if (size / kBestRatio > packed.size()) fail_damaged();
  std::string bytes(size, '\0');
  z_stream stream{};
  if (inflateInit2(&stream, -MAX_WBITS) != Z_OK) throw std::bad_alloc();
  stream.next_in = reinterpret_cast<const Bytef*>(packed.data());
  stream.next_out = reinterpret_cast<Bytef*>(bytes.data());
  int status = Z_OK;
  while (status == Z_OK) {
    stream.avail_in = std::min(packed.size() - stream.total_in, kLargestStep);
    stream.avail_out = std::min(size - stream.total_out, kLargestStep);
    status = inflate(&stream, Z_NO_FLUSH);
  }
  inflateEnd(&stream);
  if (status != Z_STREAM_END || stream.total_out != size) fail_damaged();
  return bytes;
}

struct Member {
  Size size = 0;
  Size packed_size = 0;
  Size header = 0;
};

/// A field that is all ones has its true value in the zip64 record, in this order.
void read_large_fields(std::string_view extras, Member& member) {
  for (Size at = 0; at < extras.size(); at += 4 + number(extras, at + 2, 2)) {
    if (number(extras, at, 2) != 1) continue;
    Size next = at + 4;
    for (Size* field : {&member.size, &member.packed_size, &member.header}) {
      if (*field != 0xFFFFFFFFU) continue;
      *field = number(extras, next, 8);
      next += 8;
    }
  }
}

/// Each pair is a number and its width in bytes.
std::string fields(std::initializer_list<std::pair<Size, size_t>> numbers) {
  std::string bytes;
  for (const auto& [value, width] : numbers)
    bytes.append(reinterpret_cast<const char*>(&value), width);
  return bytes;
}

constexpr Size kZip64Version = 45;
constexpr Size kSeeZip64 = ~Size{0};

}  // namespace

void ZipWriter::add(const std::string& name, std::string_view head, std::string_view body) {
  constexpr Size kUtf8Name = 0x800;
  constexpr Size kFirstDay = 0x21;
  if (name.size() > 0xFFFF) fail("a name of {} bytes is too long for a .npz file", name.size());
  uLong crc = 0;
  for (const std::string_view bytes : {head, body}) {
    if (!bytes.empty())
      crc = crc32_z(crc, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size());
  }
  const Size size = head.size() + body.size();
  const std::string common = fields({{kZip64Version, 2},
                                     {kUtf8Name, 2},
                                     {0, 4},
                                     {kFirstDay, 2},
                                     {crc, 4},
                                     {kSeeZip64, 8},
                                     {name.size(), 2}});
  directory_ += "PK\x01\x02" + fields({{kZip64Version, 2}}) + common +
                fields({{28, 2}, {0, 6}, {0, 4}, {kSeeZip64, 4}}) + name +
                fields({{1, 2}, {24, 2}, {size, 8}, {size, 8}, {file_.size(), 8}});
  file_.append(std::string(kZipMagic) + common + fields({{20, 2}}) + name +
               fields({{1, 2}, {16, 2}, {size, 8}, {size, 8}}));
  file_.append(head);
  file_.append(body);
  ++count_;
}

void ZipWriter::commit() {
  const Size start = file_.size();
  file_.append(directory_);
  const Size record = file_.size();
  // NumPy knows an empty archive by its starting with the last record.
  if (count_ > 0) {
    file_.append("PK\x06\x06" +
                 fields({{44, 8},
                         {kZip64Version, 2},
                         {kZip64Version, 2},
                         {0, 8},
                         {count_, 8},
                         {count_, 8},
                         {directory_.size(), 8},
                         {start, 8}}) +
                 "PK\x06\x07" + fields({{0, 4}, {record, 8}, {1, 4}}));
  }
  const Size unknown = count_ > 0 ? kSeeZip64 : 0;
  file_.append("PK\x05\x06" + fields({{0, 4}, {unknown, 4}, {unknown, 8}, {0, 2}}));
  file_.commit();
}

void for_each_member(std::string_view archive,
                     const std::function<void(const std::string&, std::string_view)>& visit) {
  const Size end = archive.rfind("PK\x05\x06");
  if (end == std::string_view::npos) fail_damaged();
  Size count = number(archive, end + 10, 2);
  Size at = number(archive, end + 16, 4);
  if (end >= 20 && archive.substr(end - 20).starts_with("PK\x06\x07")) {
    const std::string_view record = part(archive, number(archive, end - 12, 8), 56);
    count = number(record, 32, 8);
    at = number(record, 48, 8);
  }
  for (; count > 0; --count) {
    const std::string_view entry = part(archive, at, 46);
    if (!entry.starts_with("PK\x01\x02")) fail_damaged();
    const std::string name(part(archive, at + 46, number(entry, 28, 2)));
    const std::string_view extras = part(archive, at + 46 + name.size(), number(entry, 30, 2));
    at += 46 + name.size() + extras.size() + number(entry, 32, 2);
    Member member{number(entry, 24, 4), number(entry, 20, 4), number(entry, 42, 4)};
    read_large_fields(extras, member);

    const std::string_view header = part(archive, member.header, 30);
    const std::string_view packed =
        part(archive, member.header + 30 + number(header, 26, 2) + number(header, 28, 2),
             member.packed_size);
    const Size method = number(entry, 10, 2);
    if (method != 0 && method != Z_DEFLATED)
      fail("\"{}\" is compressed in an unusual way; save it again with numpy.savez", name);
    const std::string unpacked = method == 0 ? "" : inflated(packed, member.size);
    const std::string_view contents = method == 0 ? packed : unpacked;
    if (crc32_z(0, reinterpret_cast<const Bytef*>(contents.data()), contents.size()) !=
        number(entry, 16, 4))
      fail_damaged();
    visit(name, contents);
  }
}

}  // namespace burnish

#include "readers.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "api/access.h"
#include "builder/container.h"
#include "builder/pipeline.h"
#include "builder/sections.h"
#include "burnish/burnish.h"
#include "core/hash.h"
#include "ops/signature.h"

namespace burnish::readers {
namespace {

template <class Work>
bool accepts(const Work& work) {
  try {
    work();
    return true;
  } catch (const InputError&) {
    return false;
  } catch (const OutOfMemoryError&) {
    return false;
  }
}

/// The layout is that of docs/engine-format.md.
std::string resealed(std::string_view original) {
  constexpr size_t kRow = 32;
  std::string bytes(original);
  if (bytes.size() < kRow) return bytes;
  const auto get = [&](size_t at, size_t width = 8) {
    std::uint64_t value = 0;
    std::memcpy(&value, bytes.data() + at, width);
    return value;
  };
  const auto put = [&](size_t at, std::uint64_t value) {
    std::memcpy(bytes.data() + at, &value, sizeof(value));
  };
  const size_t table_end = kRow * (1 + get(12, 4));
  if (table_end > bytes.size()) return bytes;
  for (size_t row = kRow; row < table_end; row += kRow) {
    const size_t offset = std::min<size_t>(get(row + 8), bytes.size());
    put(row + 24, checksum(std::string_view(bytes).substr(offset, get(row + 16))));
  }
  put(24, 0);
  put(24, checksum(std::string_view(bytes).substr(0, table_end)));
  return bytes;
}

bool read_onnx(std::string_view bytes) {
  const MemoryFile file(bytes);
  return accepts([&] {
    const Network network = Network::from_onnx(file.path());
    const onnx::Model& model = ApiAccess::model(network);
    builder::import_graph(model, ops::resolve_signature(model, {}, {}), {}, false, {});
  });
}

bool read_engine(std::string_view bytes) {
  const MemoryFile file(resealed(bytes));
  return accepts([&] {
    Engine::load(file.path(), {.device = "cpu",
                               .tune = TunePolicy::never,
                               .threads = 1,
                               .memory_budget = size_t{64} << 20U});
  });
}

bool read_cache(std::string_view bytes) {
  const std::string file = resealed(bytes);
  return accepts([&] {
    builder::encode_tuning(
        builder::decode_tuning(builder::Container(file).only(builder::SectionKind::tuning)));
  });
}

bool read_tensor(std::string_view bytes) {
  const MemoryFile file(bytes);
  return accepts([&] { load_tensors(file.path()); }) ||
         accepts([&] { convert_harmlessly(load_tensor(file.path()), DType::float64); });
}

bool read_log(std::string_view bytes) {
  const MemoryFile file(bytes);
  return accepts([&] { load_calibration(file.path()); }) || accepts([&] {
           const std::vector<RunProfile> runs = load_profiles(file.path());
           to_json(diff_profiles(runs.front(), runs.back()));
         });
}

}  // namespace

MemoryFile::MemoryFile(std::string_view bytes) : descriptor_(memfd_create("file", MFD_CLOEXEC)) {
  if (write(descriptor_, bytes.data(), bytes.size()) != std::ssize(bytes))
    throw std::runtime_error("cannot write a file in memory");
}

MemoryFile::~MemoryFile() { close(descriptor_); }

const std::map<std::string, Reader>& all() {
  static const std::map<std::string, Reader> readers{{"onnx", read_onnx},
                                                     {"engine", read_engine},
                                                     {"cache", read_cache},
                                                     {"tensor", read_tensor},
                                                     {"log", read_log}};
  return readers;
}

}  // namespace burnish::readers

#include "builder/timing_cache.h"

#include <string>
#include <system_error>

#include "builder/container.h"
#include "builder/sections.h"
#include "core/fail.h"
#include "core/file_kind.h"

namespace burnish::builder {
namespace {

struct CacheFile {
  Tuning tuning;
  std::string problem;
  bool replaceable = true;
};

CacheFile inspect(const std::filesystem::path& path) {
  std::error_code ignored;
  if (!std::filesystem::exists(path, ignored)) return {};
  bool is_cache = false;
  try {
    const MappedFile file(path);
    if (file.bytes().empty()) return {};
    is_cache = file.bytes().starts_with(kTimingCacheMagic);
    return with_location(path.string(), [&] {
      if (!is_cache) fail("it is not a Burnish timing cache; name another file");
      return CacheFile{decode_tuning(Container(file.bytes()).only(SectionKind::tuning))};
    });
  } catch (const UnsupportedError& error) {
    return {{}, error.what(), false};
  } catch (const InputError& error) {
    return {{}, error.what(), is_cache};
  }
}

}  // namespace

Tuning read_timing_cache(const std::filesystem::path& path, const Reporter& reporter) {
  CacheFile cache = inspect(path);
  if (!cache.problem.empty()) {
    reporter.log(LogLevel::warning,
                 fmt::format("the timing cache {}: {}",
                             cache.replaceable ? "will be replaced" : "is neither read nor written",
                             cache.problem));
  }
  return std::move(cache.tuning);
}

void update_timing_cache(const std::filesystem::path& path, const Tuning& tuning,
                         const Reporter& reporter) {
  CacheFile cache = inspect(path);
  if (!cache.replaceable) return;
  const std::string before = encode_tuning(cache.tuning);
  cache.tuning.merge(tuning);
  const std::string after = encode_tuning(cache.tuning);
  if (after == before) return;
  try {
    ContainerWriter writer(path, kTimingCacheMagic, 1);
    writer.add(SectionKind::tuning, after);
    writer.commit();
  } catch (const InputError& error) {
    reporter.log(LogLevel::warning,
                 fmt::format("the timing cache was not saved: {}", error.what()));
  }
}

}  // namespace burnish::builder

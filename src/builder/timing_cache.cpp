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
    is_cache =
        file.bytes().starts_with(kTimingCacheMagic) || kTimingCacheMagic.starts_with(file.bytes());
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

bool is_damaged(const CacheFile& cache) { return !cache.problem.empty() && cache.replaceable; }

/// Gives what became of the file.
std::string set_aside(const std::filesystem::path& path) {
  std::error_code error;
  const std::filesystem::path file = std::filesystem::canonical(path, error);
  const std::string aside = file.string() + ".damaged";
  if (!error) std::filesystem::rename(file, aside, error);
  return error ? "will be replaced" : "is set aside as " + aside;
}

}  // namespace

Tuning read_timing_cache(const std::filesystem::path& path, const Reporter& reporter) {
  CacheFile cache = inspect(path);
  std::string outcome = "is neither read nor written";
  if (is_damaged(cache)) {
    const FileLock lock(path);
    // Another build may have replaced it by now.
    cache = inspect(path);
    if (is_damaged(cache)) outcome = set_aside(path);
  }
  if (!cache.problem.empty())
    reporter.log(LogLevel::warning, fmt::format("the timing cache {}: {}", outcome, cache.problem));
  return std::move(cache.tuning);
}

void update_timing_cache(const std::filesystem::path& path, const Tuning& tuning,
                         const Reporter& reporter) {
  const FileLock lock(path);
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

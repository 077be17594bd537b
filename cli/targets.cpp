#include "targets.h"

#include <fmt/format.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <set>

#include "burnish/error.h"

namespace burnish::cli {
namespace {

namespace fs = std::filesystem;

void check_writable(const fs::path& path) {
  const fs::path folder = path.has_parent_path() ? path.parent_path() : ".";
  std::error_code ignored;
  if (!path.has_filename() || fs::is_directory(path, ignored)) {
    throw InputError(
        fmt::format("{}: cannot write it: it is a folder; name a file", path.string()));
  }
  if (access((folder / ".").c_str(), W_OK | X_OK) != 0) {
    const char* reason = std::strerror(errno);
    throw InputError(
        fmt::format("{}: cannot write it: {}; check that its folder exists and is writable",
                    path.string(), reason));
  }
}

}  // namespace

void check_targets(const std::vector<fs::path>& targets, const std::vector<fs::path>& sources) {
  std::error_code ignored;
  std::set<fs::path> seen;
  for (const fs::path& target : targets) {
    if (target.empty()) continue;
    check_writable(target);
    if (!seen.insert(fs::weakly_canonical(fs::absolute(target, ignored), ignored)).second)
      throw InputError(fmt::format("{}: two results would be written to it; name another file",
                                   target.string()));
    for (const fs::path& source : sources) {
      if (fs::equivalent(source, target, ignored))
        throw InputError(fmt::format(
            "{}: the result would replace its own source; name another file", target.string()));
    }
  }
}

}  // namespace burnish::cli

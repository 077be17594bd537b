#include "onnx/external_data.h"

#include <algorithm>
#include <vector>

#include "core/fail.h"

namespace burnish::onnx {
namespace {

namespace fs = std::filesystem;

bool is_inside(const fs::path& file, const fs::path& folder) {
  return !folder.empty() && std::ranges::mismatch(folder, file).in1 == folder.end();
}

/// All are without links, but for the blobs: a link in their place must not lead elsewhere.
std::vector<fs::path> folders_of(const fs::path& model) {
  std::error_code ignored;
  const fs::path folder = fs::canonical(fs::absolute(model, ignored).parent_path(), ignored);
  std::vector<fs::path> folders{folder, fs::canonical(model, ignored).parent_path()};
  // CACHE/models--NAME/snapshots/REVISION links into CACHE/models--NAME/blobs, and that in turn
  // may link into CACHE/blobs.
  for (fs::path above = folder; above.has_relative_path(); above = above.parent_path()) {
    const fs::path repository = above.parent_path();
    if (above.filename() != "snapshots" ||
        repository.filename().string().find("--") == std::string::npos)
      continue;
    folders.insert(folders.end(), {repository / "blobs", repository.parent_path() / "blobs"});
    break;
  }
  return folders;
}

}  // namespace

fs::path find_external_data(const fs::path& model, const std::string& location) {
  const fs::path relative = fs::path(location).lexically_normal();
  if (relative.empty() || relative.is_absolute() || *relative.begin() == ".." ||
      location.find('\0') != std::string::npos) {
    fail(
        "its data file \"{}\" is outside the model's folder; save the model with its data beside "
        "it",
        location.c_str());
  }
  const fs::path named = model.parent_path() / relative;
  std::error_code error;
  fs::path file = fs::canonical(named, error);
  if (error) fail("its data file {} is missing; copy it along with the model", named.string());
  if (std::ranges::none_of(folders_of(model),
                           [&](const fs::path& folder) { return is_inside(file, folder); })) {
    fail("its data file \"{}\" is a link to {}, outside the model's folder; copy the data there",
         location, file.string());
  }
  return file;
}

}  // namespace burnish::onnx

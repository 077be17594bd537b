#include "cuda/library.h"

#include <dlfcn.h>
#include <glob.h>
#include <link.h>

#include <filesystem>

#include "core/fail.h"

namespace burnish::cuda {
namespace {

void* open_library(const std::string& path, int flags = 0) {
  return dlopen(path.c_str(), RTLD_LAZY | RTLD_LOCAL | flags);
}

/// Opens the first file that fits a pattern below `folder`.
void* open_below(const std::filesystem::path& folder, const std::string& pattern) {
  std::string escaped;
  for (const char c : folder.string())
    escaped += std::string_view("*?[\\").find(c) == std::string_view::npos ? std::string{c}
                                                                           : std::string{'\\', c};
  glob_t found{};
  void* handle = nullptr;
  if (glob((escaped + "/" + pattern).c_str(), 0, nullptr, &found) == 0)
    handle = open_library(found.gl_pathv[0]);
  globfree(&found);
  return handle;
}

void* open_anywhere(const std::string& soname) {
  Dl_info self{};
  if (dladdr(reinterpret_cast<void*>(&open_library), &self) != 0) {
    const std::filesystem::path folder = std::filesystem::absolute(self.dli_fname).parent_path();
    for (const char* wheels : {"../lib/python3*/site-packages/nvidia/*/lib/", "../nvidia/*/lib/"}) {
      if (void* handle = open_below(folder, wheels + soname)) return handle;
    }
  }
  if (void* handle = open_library(soname)) return handle;
  return open_below("/usr/local/cuda/lib64", soname);
}

}  // namespace

Library::Library(const std::vector<std::string>& sonames, const std::string& remedy)
    : remedy_(remedy) {
  for (const bool loaded_only : {true, false}) {
    for (const std::string& soname : sonames) {
      handle_ = loaded_only ? open_library(soname, RTLD_NOLOAD) : open_anywhere(soname);
      name_ = soname;
      if (handle_ != nullptr) return;
    }
  }
  fail<DeviceError>("{} was not found; {}", fmt::join(sonames, " or "), remedy);
}

std::optional<Library> Library::loaded(const std::vector<std::string>& sonames) {
  for (const std::string& soname : sonames) {
    if (open_library(soname, RTLD_NOLOAD) != nullptr) return Library({soname}, "reinstall it");
  }
  return std::nullopt;
}

std::string Library::path() const {
  const link_map* entry = nullptr;
  if (dlinfo(handle_, RTLD_DI_LINKMAP, static_cast<void*>(&entry)) != 0) return name_;
  std::error_code ignored;
  return std::filesystem::weakly_canonical(entry->l_name, ignored);
}

void* Library::symbol(const char* name) const {
  void* address = dlsym(handle_, name);
  if (address == nullptr)
    fail<DeviceError>("{} is too old, as it lacks {}; {}", name_, name, remedy_);
  return address;
}

}  // namespace burnish::cuda

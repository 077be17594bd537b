// Finding NVIDIA's shared libraries at run time.
#pragma once

#include <optional>
#include <string>
#include <vector>

namespace burnish::cuda {

class Library {
 public:
  /// Takes a copy that the process holds already, then one from NVIDIA's Python wheels beside
  /// Burnish, then the system's. Throws DeviceError with `remedy` if there is none.
  Library(const std::vector<std::string>& sonames, const std::string& remedy);

  /// The same, but only a copy that the process holds already.
  static std::optional<Library> loaded(const std::vector<std::string>& sonames);

  void* handle() const { return handle_; }
  const std::string& soname() const { return name_; }
  /// The file, with links resolved.
  std::string path() const;

  template <class Function>
  void find(const char* name, Function*& function) const {
    function = reinterpret_cast<Function*>(symbol(name));
  }

 private:
  void* symbol(const char* name) const;

  void* handle_ = nullptr;
  std::string name_;
  std::string remedy_;
};

// NVIDIA's headers rename some functions to their current versions, so names are expanded first.
#define BURNISH_QUOTE(name) #name
#define BURNISH_DECLARE_FUNCTION(name) decltype(&::name) name = nullptr;
#define BURNISH_FIND_FUNCTION(name) library.find(BURNISH_QUOTE(name), name);

}  // namespace burnish::cuda

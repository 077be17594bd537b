#include <unistd.h>

#include <filesystem>

#include "burnish/error.h"
#include "commands.h"

namespace burnish::cli {

void serve_command(std::vector<std::string> words) {
  std::error_code ignored;
  const std::filesystem::path beside =
      std::filesystem::read_symlink("/proc/self/exe", ignored).replace_filename("python3");
  const std::string python = access(beside.c_str(), X_OK) == 0 ? beside.string() : "python3";
  words.insert(words.begin(), {python, "-P", "-m", "burnish", "serve"});
  std::vector<char*> pointers;
  for (std::string& word : words) pointers.push_back(word.data());
  pointers.push_back(nullptr);
  execvp(python.c_str(), pointers.data());
  throw Error("serve needs python3, which was not found; install it, and then burnish[ray]");
}

}  // namespace burnish::cli

#include "analysis/onnx_runtime.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstring>

#include "analysis/embedded.h"
#include "burnish/report.h"
#include "burnish/tensor_file.h"
#include "core/fail.h"
#include "core/text.h"

namespace burnish::analysis {
namespace {

namespace fs = std::filesystem;

constexpr const char* kScript = "run_onnx_runtime.py";

/// That of the environment that Burnish is installed in. A wheel lies deeper in it than a build.
std::string default_python() {
  const fs::path folder = fs::path(library_path()).parent_path();
  std::error_code ignored;
  const char* prefix = fs::exists(folder / "__init__.py", ignored) ? "../../../.." : "..";
  const fs::path python = (folder / prefix / "bin" / "python").lexically_normal();
  return fs::exists(python, ignored) ? python.string() : "python3";
}

/// As it can be pasted into a shell.
std::string installing_command(const std::string& python) {
  std::string word;
  for (const char c : python) {
    const bool is_special =
        std::string_view(" \t\"#$&'()*;<>?[\\]`{|}!").find(c) != std::string::npos;
    word += is_special ? std::string{'\\', c} : std::string{c};
  }
  return word + " -m pip install onnxruntime";
}

/// A temporary folder with the script in it.
class Workplace {
 public:
  Workplace() {
    std::error_code error;
    std::string pattern = fs::temp_directory_path(error) / "burnish-XXXXXX";
    if (error || mkdtemp(pattern.data()) == nullptr)
      fail<Error>("no temporary folder can be made; set TMPDIR to a folder that is writable");
    folder = pattern;
  }
  Workplace(const Workplace&) = delete;
  Workplace& operator=(const Workplace&) = delete;
  ~Workplace() {
    std::error_code ignored;
    fs::remove_all(folder, ignored);
  }

  /// Whether the script succeeded, and the last line that it printed.
  std::pair<bool, std::string> run(const std::string& python,
                                   std::vector<std::string> arguments) const {
    save_text(folder / kScript, embedded(kScript));
    arguments.insert(arguments.begin(), {python, folder / kScript});
    std::vector<char*> pointers;
    for (std::string& argument : arguments) pointers.push_back(argument.data());
    pointers.push_back(nullptr);
    const fs::path log = folder / "log";
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, log.c_str(), O_WRONLY | O_CREAT,
                                     0600);
    posix_spawn_file_actions_adddup2(&actions, STDOUT_FILENO, STDERR_FILENO);
    pid_t child = 0;
    const int error =
        posix_spawnp(&child, python.c_str(), &actions, nullptr, pointers.data(), environ);
    posix_spawn_file_actions_destroy(&actions);
    if (error != 0)
      return {false, fmt::format("{} cannot be started: {}", python, std::strerror(error))};
    int status = 0;
    while (waitpid(child, &status, 0) < 0 && errno == EINTR) {
    }
    const MappedFile printed(log);
    const std::vector<std::string_view> lines = lines_of(trimmed(printed.bytes()));
    if (WIFSIGNALED(status))
      return {false, fmt::format("it was ended by signal {}, perhaps for lack of memory",
                                 WTERMSIG(status))};
    return {status == 0, lines.empty() ? "it printed nothing" : std::string(lines.back())};
  }

  fs::path folder;
};

}  // namespace

std::string library_path() {
  Dl_info self{};
  if (dladdr(reinterpret_cast<void*>(&default_python), &self) == 0) return "";
  std::error_code ignored;
  return fs::weakly_canonical(self.dli_fname, ignored);
}

std::map<std::string, Tensor> run_onnx_runtime(const OnnxRuntime& runtime, const onnx::Model& model,
                                               const std::map<std::string, Tensor>& inputs,
                                               const std::vector<std::string>& further) {
  const std::string python = runtime.python.empty() ? default_python() : runtime.python;
  const Workplace place;
  // The file itself is the better witness, as it has not been through Burnish's reader.
  const fs::path path = model.path.empty() ? place.folder / "model.onnx" : model.path;
  if (model.path.empty()) onnx::write_model(path, model);
  save_text(place.folder / "outputs.pb", further.empty() ? "" : onnx::outputs_to_append(further));
  save_tensors(place.folder / "inputs.npz", inputs);
  const auto [succeeded, said] = place.run(python, {path, place.folder});
  if (succeeded) return load_tensors(place.folder / "results.npz");
  if (said.starts_with("ModuleNotFoundError") || said.starts_with(python)) {
    fail(
        "ONNX Runtime is not available: {}\n  run \"{}\", or name a "
        "Python that has it with --python",
        said, installing_command(python));
  }
  fail("ONNX Runtime cannot run the model: {}\n  compare with the CPU instead", said);
}

Finding examine_onnx_runtime() {
  const std::string python = default_python();
  const auto [succeeded, said] = Workplace().run(python, {});
  const size_t space = said.find(' ');
  if (succeeded)
    return {
        .name = "ONNX Runtime", .version = said.substr(0, space), .path = said.substr(space + 1)};
  return {.name = "ONNX Runtime",
          .status = Finding::Status::missing,
          .detail = said,
          .cost = "it cannot be the reference of \"burnish compare\"",
          .remedy = installing_command(python)};
}

}  // namespace burnish::analysis

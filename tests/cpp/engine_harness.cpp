#include "engine_harness.h"

#include <cstdlib>
#include <cstring>
#include <fstream>
#include <iterator>

#include "api/access.h"
#include "builder/device_choice.h"
#include "builder/pipeline.h"
#include "builder/sections.h"
#include "core/tensor.h"
#include "cuda/backend.h"
#include "ir/text.h"

namespace burnish::engine_test {

void OnEachDevice::SetUp() {
  if (GetParam() == "cpu") return;
  const cuda::Census census = cuda::take_census();
  if (census.devices == 0) GTEST_SKIP() << "no GPU: " << census.reason;
}

Scratch::Scratch() {
  std::string name = std::filesystem::temp_directory_path() / "burnish-test-XXXXXX";
  if (mkdtemp(name.data()) == nullptr) throw Error("cannot create " + name);
  path_ = name;
}

Scratch::~Scratch() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

std::vector<std::string> Scratch::names() const {
  std::vector<std::string> found;
  for (const auto& entry : std::filesystem::directory_iterator(path_)) {
    found.push_back(entry.path().filename());
  }
  return found;
}

std::string read_file(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

void write_file(const std::filesystem::path& path, std::string_view bytes) {
  std::ofstream(path, std::ios::binary) << bytes;
}

std::string refusal(const std::function<void()>& work) {
  try {
    work();
  } catch (const InputError& error) {
    return error.what();
  }
  return "(accepted)";
}

builder::PortableModel portable_graph(std::string_view text, const BuildOptions& options) {
  const ir::Graph graph = ir::parse_graph(text);
  ops::SizeProfile profile;
  for (const Dim symbol : ir::input_symbols(graph)) {
    profile.min[symbol.name()] = 1;
    profile.opt[symbol.name()] = 4;
    profile.max[symbol.name()] = kUnbounded;
  }
  return builder::make_portable(graph, {profile}, options);
}

Engine graph_engine(std::string_view text, const std::string& device) {
  return ApiAccess::engine(builder::compile(portable_graph(text, {.optimization_level = 0}), {},
                                            builder::open_device(device, 0, {}), {}));
}

std::map<std::string, TensorView> views(const Tensors& tensors) {
  std::map<std::string, TensorView> result;
  for (const auto& [name, tensor] : tensors) result[name] = tensor.view();
  return result;
}

std::filesystem::path stored_path(const std::string& suffix) {
  return std::filesystem::path(BURNISH_TEST_DATA) / ("stored" + suffix);
}

Engine build_stored(const BuildOptions& options) {
  return build(Network::from_onnx(stored_path(".onnx")), options);
}

Tensors stored_tensors(const std::vector<std::string>& ports, int64_t batch) {
  Tensors tensors;
  for (const std::string& port : ports) {
    const Tensor stored = load_tensor(stored_path("_" + port + ".npy"));
    Shape shape = stored.shape();
    const int64_t samples = std::exchange(shape[0], batch);
    const size_t bytes = stored.bytes() / samples;
    const Tensor& tensor = tensors[port] = Tensor(stored.dtype(), shape);
    for (int64_t i = 0; i < batch; ++i) {
      std::memcpy(tensor.data<char>() + i * bytes, stored.data<char>() + i % samples * bytes,
                  bytes);
    }
  }
  return tensors;
}

void expect_stored_results(const Engine& engine, int64_t batch, double tolerance) {
  const Tensors inputs = stored_inputs(batch);
  const Tensors outputs = engine.run(views(inputs));
  for (const auto& [name, expected] : stored_tensors({"scores", "features"}, batch)) {
    ASSERT_EQ(outputs.at(name).shape(), expected.shape()) << name;
    EXPECT_LE(relative_error(outputs.at(name), expected), tolerance) << name << ", batch " << batch;
  }
}

}  // namespace burnish::engine_test

// What the tests of the builder and the runtime share.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "builder/portable_model.h"
#include "burnish/burnish.h"

namespace burnish::engine_test {

using Tensors = std::map<std::string, Tensor>;

/// Runs once for "cpu" and once for "cuda", which it skips where there is no GPU.
class OnEachDevice : public ::testing::TestWithParam<std::string> {
 protected:
  void SetUp() override;
};

inline auto each_device() { return ::testing::Values("cpu", "cuda"); }
inline std::string device_name(const ::testing::TestParamInfo<std::string>& info) {
  return info.param;
}

/// A folder that is removed with the object.
class Scratch {
 public:
  Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch();

  std::filesystem::path operator/(const std::string& name) const { return path_ / name; }
  std::vector<std::string> names() const;

 private:
  std::filesystem::path path_;
};

std::string read_file(const std::filesystem::path& path);
void write_file(const std::filesystem::path& path, std::string_view bytes);

/// The message of the InputError that `work` throws.
std::string refusal(const std::function<void()>& work);

/// The graph of that text, for any sizes, and tuned with each of them at 4.
builder::PortableModel portable_graph(std::string_view text, const BuildOptions& options = {});
Engine graph_engine(std::string_view text, const std::string& device);

std::map<std::string, TensorView> views(const Tensors& tensors);

/// A file of the stored model, in tests/data: "stored" and then `suffix`.
std::filesystem::path stored_path(const std::string& suffix);
Engine build_stored(const BuildOptions& options);
/// The stored tensors of those ports, with their samples repeated or cut to `batch`.
Tensors stored_tensors(const std::vector<std::string>& ports, std::int64_t batch);
inline Tensors stored_inputs(std::int64_t batch) {
  return stored_tensors({"image", "tokens"}, batch);
}
/// Compares the stored model's outputs with those of ONNX Runtime.
void expect_stored_results(const Engine& engine, std::int64_t batch, double tolerance = 1e-5);

}  // namespace burnish::engine_test

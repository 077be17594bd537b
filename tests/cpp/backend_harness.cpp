#include "backend_harness.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <random>
#include <tuple>

#include "core/fail.h"
#include "core/tensor.h"
#include "ir/evaluate.h"
#include "ir/text.h"
#include "kernel/in_place.h"
#include "kernel/lower.h"

namespace burnish::testing {
namespace {

/// One allocation for each buffer, between two guard zones.
class GuardedMemory {
 public:
  explicit GuardedMemory(backend::Backend& backend) : backend_(backend) {}

  void* allocate(size_t bytes, const void* contents = nullptr) {
    const Tensor image(DType::uint8, {static_cast<int64_t>(bytes + 2 * kGuard)});
    std::memset(image.data(), kPoison, image.bytes());
    if (contents != nullptr) std::memcpy(image.data<char>() + kGuard, contents, bytes);
    blocks_.push_back({backend_.allocate(image.bytes()), bytes});
    char* start = static_cast<char*>(blocks_.back().memory.get());
    backend_.copy(image.view(), on_device(start, image), nullptr);
    return start + kGuard;
  }

  void* upload(const Tensor& tensor) { return allocate(tensor.bytes(), tensor.data()); }

  Tensor download(void* address, DType dtype, const Shape& shape) {
    Tensor result(dtype, shape);
    backend_.copy(on_device(address, result), result.view(), nullptr);
    backend_.synchronize(nullptr);
    return result;
  }

  void check_guards() {
    for (const Block& block : blocks_) {
      for (const size_t offset : {size_t{0}, kGuard + block.bytes}) {
        const Tensor guard =
            download(static_cast<char*>(block.memory.get()) + offset, DType::uint8, {kGuard});
        if (std::count(guard.data<uint8_t>(), guard.data<uint8_t>() + kGuard, kPoison) == kGuard)
          continue;
        fail<Error>("memory was written {} a buffer of {} bytes", offset == 0 ? "before" : "after",
                    block.bytes);
      }
    }
  }

 private:
  static constexpr int64_t kGuard = 1024;
  /// A run of these is a NaN in every float type.
  static constexpr uint8_t kPoison = 0xFF;

  struct Block {
    std::shared_ptr<void> memory;
    size_t bytes = 0;
  };

  TensorView on_device(void* address, const Tensor& like) const {
    return {address, like.dtype(), like.shape(), {}, backend_.device()};
  }

  backend::Backend& backend_;
  std::vector<Block> blocks_;
};

double tolerance_of(const ir::Node& node) {
  const bool tf32 = (node.is<ir::MatMul>() && node.as<ir::MatMul>()->tf32) ||
                    (node.is<ir::Conv>() && node.as<ir::Conv>()->tf32);
  if (tf32 || node.type.dtype == DType::float16) return 2e-3;
  if (node.type.dtype == DType::bfloat16) return 1.6e-2;
  return node.type.dtype == DType::float32 ? 1e-5 : 1e-12;
}

}  // namespace

Sizes sizes_of(const ir::Graph& graph, const std::vector<Tensor>& inputs) {
  Sizes sizes;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Dims& shape = graph[graph.inputs[i].node].type.shape;
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      if (!shape[axis].is_constant()) sizes[shape[axis].name()] = inputs[i].shape()[axis];
    }
  }
  return sizes;
}

const std::vector<std::string>& every_tactic(backend::Backend& backend,
                                             const kernel::Problem& problem, const Sizes& sizes) {
  static std::map<std::tuple<std::string, std::string, Sizes>, std::vector<std::string>> known;
  std::vector<std::string>& tactics = known[{backend.fingerprint(), problem.key(), sizes}];
  if (tactics.empty()) tactics = backend.candidates(problem, sizes, kEveryTactic);
  return tactics;
}

void with_executable(backend::Backend& backend, const kernel::Program& program, const Sizes& sizes,
                     size_t input_count, const TacticChoice& choose,
                     const std::function<void(backend::Executable&)>& use) {
  GuardedMemory memory(backend);
  static backend::CodeCache code;  // Many runs differ in one step only.
  std::vector<std::shared_ptr<const backend::Routine>> routines;
  std::vector<backend::Call> calls;
  std::vector<void*> activations(program.buffers.size());
  for (const kernel::Step& step : program.steps) {
    const backend::Routine& routine =
        *routines.emplace_back(backend.prepare(step.problem, sizes, choose(step.problem), code));
    backend::Call call{.routine = &routine, .workspace = memory.allocate(routine.workspace(sizes))};
    for (int slot = 0; slot < std::ssize(step.buffers); ++slot) {
      const kernel::Buffer& buffer = program.buffers[step.buffers[slot]];
      void*& pointer = call.pointers.emplace_back();
      int& port = call.ports.emplace_back(-1);
      if (buffer.role == kernel::Role::weight) {
        const Tensor weight = buffer.weight->load();
        pointer =
            memory.upload(routine.packing(slot).empty() ? weight : routine.pack(slot, weight));
      } else if (buffer.role == kernel::Role::activation) {
        void*& address = activations[step.buffers[slot]];
        if (address == nullptr) {
          address = memory.allocate(evaluate(buffer.elements, sizes) * size_of(buffer.dtype));
        }
        pointer = address;
      } else {
        port =
            buffer.port + (buffer.role == kernel::Role::output ? static_cast<int>(input_count) : 0);
      }
    }
    calls.push_back(std::move(call));
  }

  const std::unique_ptr<backend::Executable> executable = backend.link(calls, sizes, {});
  use(*executable);
  backend.synchronize(nullptr);
  memory.check_guards();
}

std::vector<Tensor> run_program(backend::Backend& backend, const ir::Graph& graph,
                                const std::vector<Tensor>& inputs, int candidate,
                                const std::string& product_tactic) {
  const Sizes sizes = sizes_of(graph, inputs);
  const kernel::Program program = kernel::lower(graph, backend.target());
  GuardedMemory memory(backend);

  std::vector<void*> ports;
  for (const Tensor& input : inputs) ports.push_back(memory.upload(input));
  for (const ir::Port& output : graph.outputs) {
    const ir::Type& type = graph[output.node].type;
    ports.push_back(memory.allocate(evaluate(product(type.shape), sizes) * size_of(type.dtype)));
  }

  const auto choose = [&](const kernel::Problem& problem) {
    const bool named =
        !product_tactic.empty() && (problem.product() != nullptr || problem.attention() != nullptr);
    if (named) return product_tactic;
    const std::vector<std::string>& tactics = every_tactic(backend, problem, sizes);
    return tactics[candidate % tactics.size()];
  };
  with_executable(backend, program, sizes, inputs.size(), choose,
                  [&](backend::Executable& executable) { executable.run(ports, nullptr); });
  memory.check_guards();

  std::vector<Tensor> outputs;
  for (size_t i = 0; i < graph.outputs.size(); ++i) {
    const ir::Type& type = graph[graph.outputs[i].node].type;
    const bool in_place = kernel::is_in_place(program, static_cast<int>(i));
    const size_t port = in_place ? graph.outputs[i].overwrites : inputs.size() + i;
    outputs.push_back(memory.download(ports[port], type.dtype, evaluate(type.shape, sizes)));
  }
  return outputs;
}

std::vector<Tensor> random_inputs(const ir::Graph& graph, const Sizes& sizes, std::uint32_t seed) {
  // Constants in graph text are seeded with small numbers, and must differ from the inputs.
  std::mt19937 random(~seed);
  std::vector<Tensor> inputs;
  for (const ir::Port& port : graph.inputs) {
    const ir::Type& type = graph[port.node].type;
    const Tensor& input = inputs.emplace_back(type.dtype, evaluate(type.shape, sizes));
    const int64_t least = lowest_value(type.dtype).integer < 0 ? -9 : 0;
    const int64_t count = type.dtype == DType::boolean ? 2 : 10 - least;
    for (int64_t i = 0; i < input.size(); ++i) {
      const auto bits = static_cast<int64_t>(random());
      write_scalar(
          type.dtype, input.data(), i,
          {.real = static_cast<double>(bits) * 0x1p-31 - 1, .integer = least + bits % count});
    }
  }
  return inputs;
}

std::string difference_from(const std::vector<Tensor>& expected, backend::Backend& backend,
                            const ir::Graph& graph, const std::vector<Tensor>& inputs,
                            int candidate, const std::string& product_tactic) {
  const auto report = [&](const std::string& what) {
    return fmt::format("{}\non {} with candidate {}, for\n{}", what, backend.fingerprint(),
                       candidate, ir::to_string(graph));
  };
  std::vector<Tensor> actual;
  try {
    actual = run_program(backend, graph, inputs, candidate, product_tactic);
  } catch (const std::exception& error) {
    return report(error.what());
  }
  double tolerance = 0;
  for (const ir::Node& node : graph.nodes) tolerance = std::max(tolerance, tolerance_of(node));
  for (size_t i = 0; i < expected.size(); ++i) {
    if (!is_float(expected[i].dtype())) {
      if (to_integers(actual[i]) != to_integers(expected[i]))
        return report(fmt::format("output {} differs", i));
    } else if (const double error = relative_error(actual[i], expected[i]); !(error <= tolerance)) {
      return report(
          fmt::format("output {} is off by {:.3g}, and {} is allowed", i, error, tolerance));
    }
  }
  return {};
}

void expect_matches_oracle_on(backend::Backend& backend, const ir::Graph& graph,
                              const std::vector<Tensor>& inputs, int candidate) {
  const std::string difference =
      difference_from(ir::evaluate(graph, inputs), backend, graph, inputs, candidate);
  EXPECT_TRUE(difference.empty()) << difference;
}

void expect_matches_oracle(backend::Backend& backend, const ir::Graph& graph, const Sizes& sizes,
                           int candidate) {
  expect_matches_oracle_on(backend, graph, random_inputs(graph, sizes), candidate);
}

}  // namespace burnish::testing

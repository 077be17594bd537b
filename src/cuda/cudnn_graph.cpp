#include "cuda/cudnn_graph.h"

#define NV_CUDNN_FRONTEND_USE_DYNAMIC_LOADING
#include <cudnn_frontend.h>

#include <map>
#include <mutex>

#include "core/fail.h"
#include "core/text.h"
#include "cuda/driver.h"
#include "cuda/installation.h"

void* cudnn_frontend::cudnn_dlhandle = nullptr;

namespace burnish::cuda::cudnn {

namespace fe = cudnn_frontend;

class Handle {
 public:
  Handle() {
    static std::once_flag loaded;
    std::call_once(loaded, [] {
      // The front end opens the CUDA runtime by name, which finds a wheel's only once it is loaded.
      const Library runtime = open_component(Component::runtime, driver_version());
      fe::cudnn_dlhandle = open_component(Component::cudnn, driver_version()).handle();
    });
    if (fe::detail::create_handle(&handle) != CUDNN_STATUS_SUCCESS) {
      fail<DeviceError>("cuDNN could not start; check that it matches the CUDA version");
    }
  }
  Handle(const Handle&) = delete;
  Handle& operator=(const Handle&) = delete;
  ~Handle() { fe::detail::destroy_handle(handle); }

  cudnnHandle_t handle = nullptr;
  std::mutex mutex;
};

namespace {

using fe::graph::Graph;
using TensorRef = std::shared_ptr<fe::graph::Tensor_attributes>;

void check(fe::error_t status) {
  if (status.is_bad()) fail<DeviceError>("cuDNN: {}", status.get_message());
}

/// Runs `work` with the handle to itself. The front end also fails by throwing its own exceptions.
template <class Work>
auto exclusively(Handle& handle, const Work& work) {
  const std::scoped_lock lock(handle.mutex);
  try {
    return work();
  } catch (const Error&) {
    throw;
  } catch (const std::exception& error) {
    fail<DeviceError>("cuDNN: {}", error.what());
  }
}

fe::DataType_t data_type(DType dtype) {
  return dtype == DType::float16    ? fe::DataType_t::HALF
         : dtype == DType::bfloat16 ? fe::DataType_t::BFLOAT16
                                    : fe::DataType_t::FLOAT;
}

/// A tensor's identifier is its position among the addresses, plus one.
TensorRef input(Graph& graph, const Layout& layout, int position) {
  return graph.tensor(fe::graph::Tensor_attributes()
                          .set_dim(layout.shape)
                          .set_stride(layout.strides)
                          .set_uid(position + 1));
}

void output(const TensorRef& tensor, const Layout& layout, int position) {
  tensor->set_output(true).set_dim(layout.shape).set_stride(layout.strides).set_uid(position + 1);
}

void describe(Graph& graph, const Convolution& conv) {
  const auto mode = [](fe::PointwiseMode_t which) {
    return fe::graph::Pointwise_attributes().set_mode(which);
  };
  TensorRef y = graph.conv_fprop(input(graph, conv.x, 0), input(graph, conv.w, 1),
                                 fe::graph::Conv_fprop_attributes()
                                     .set_pre_padding(conv.before)
                                     .set_post_padding(conv.after)
                                     .set_stride(conv.step)
                                     .set_dilation(conv.dilation));
  // The precompiled engines match the residual before the bias.
  if (conv.residual)
    y = graph.pointwise(y, input(graph, *conv.residual, 4), mode(fe::PointwiseMode_t::ADD));
  if (conv.bias)
    y = graph.pointwise(y, input(graph, *conv.bias, 3), mode(fe::PointwiseMode_t::ADD));
  if (conv.relu) y = graph.pointwise(y, mode(fe::PointwiseMode_t::RELU_FWD));
  output(y, conv.y, 2);
}

void describe(Graph& graph, const Attention& attention) {
  const auto results = graph.sdpa(
      input(graph, attention.q, 0), input(graph, attention.k, 1), input(graph, attention.v, 2),
      fe::graph::SDPA_attributes().set_generate_stats(false).set_attn_scale(attention.scale));
  output(results[0], attention.result, 3);
}

std::unique_ptr<Graph> build_graph(Handle& handle, const Operation& operation) {
  auto graph = std::make_unique<Graph>();
  std::visit(
      [&](const auto& held) {
        graph->set_io_data_type(data_type(held.dtype))
            .set_intermediate_data_type(fe::DataType_t::FLOAT)
            .set_compute_data_type(fe::DataType_t::FLOAT);
        describe(*graph, held);
      },
      operation);
  check(graph->validate());
  check(graph->build_operation_graph(handle.handle));
  return graph;
}

/// Bars the engines that would be less exact than the graph's types ask, or vary from run to run.
void keep_exact_plans(Graph& graph, const Operation& operation) {
  using Note = fe::NumericalNote_t;
  std::vector<Note> barred{Note::REDUCED_PRECISION_REDUCTION, Note::NONDETERMINISTIC, Note::FFT,
                           Note::WINOGRAD};
  const auto* conv = std::get_if<Convolution>(&operation);
  if (conv != nullptr && conv->dtype == DType::float32) {
    barred.push_back(Note::DOWN_CONVERT_INPUTS);
    if (!conv->tf32) barred.push_back(Note::TENSOR_CORE);
  }
  graph.deselect_numeric_notes(barred);
}

}  // namespace

std::shared_ptr<Handle> create_handle() { return std::make_shared<Handle>(); }

size_t version(Handle& /*handle*/) { return fe::detail::get_backend_version(); }

std::vector<std::string> suggest(Handle& handle, const Operation& operation, size_t count,
                                 bool may_compile) {
  return exclusively(handle, [&] {
    const std::unique_ptr<Graph> graph = build_graph(handle, operation);
    check(graph->create_execution_plans({fe::HeurMode_t::A}));
    keep_exact_plans(*graph, operation);
    std::vector<std::string> choices;
    for (int64_t i = 0; i < graph->get_execution_plan_count() && choices.size() < count; ++i) {
      std::vector<fe::BehaviorNote_t> notes;
      int64_t engine = 0;
      std::unordered_map<fe::KnobType_t, int64_t> knobs;
      if (graph->get_behavior_notes_for_plan_at_index(i, notes).is_bad() ||
          graph->get_engine_and_knobs_at_index(i, engine, knobs).is_bad())
        continue;
      const bool compiles = std::ranges::count(notes, fe::BehaviorNote_t::RUNTIME_COMPILATION) > 0;
      if (compiles ? !may_compile : graph->build_plan_at_index(i).is_bad()) continue;
      std::string choice = std::to_string(engine);
      for (const auto& [knob, value] : std::map(knobs.begin(), knobs.end()))
        choice += fmt::format(",{}={}", static_cast<int>(knob), value);
      choices.push_back(std::move(choice));
    }
    return choices;
  });
}

std::string build_plan(Handle& handle, const Operation& operation, const std::string& choice) {
  return exclusively(handle, [&] {
    const std::vector<std::string_view> parts = split(choice, ',');
    std::unordered_map<fe::KnobType_t, int64_t> knobs;
    for (size_t i = 1; i < parts.size(); ++i) {
      const std::vector<std::string_view> setting = split(parts[i], '=');
      knobs[static_cast<fe::KnobType_t>(parse_integer(setting.at(0)))] =
          parse_integer(setting.at(1));
    }
    const std::unique_ptr<Graph> graph = build_graph(handle, operation);
    check(graph->create_execution_plan(parse_integer(parts.at(0)), knobs));
    keep_exact_plans(*graph, operation);
    check(graph->check_support());
    check(graph->build_plans());
    std::vector<std::uint8_t> bytes;
    check(graph->serialize(bytes, false));
    return std::string(bytes.begin(), bytes.end());
  });
}

struct Plan::State {
  std::shared_ptr<Handle> handle;
  Graph graph;
  int64_t workspace = 0;
};

Plan::Plan(std::shared_ptr<Handle> handle, const std::string& stored)
    : state_(std::make_shared<State>()) {
  state_->handle = std::move(handle);
  exclusively(*state_->handle, [&] {
    check(state_->graph.deserialize(state_->handle->handle,
                                    std::vector<std::uint8_t>(stored.begin(), stored.end()), false,
                                    false));
    check(state_->graph.get_workspace_size(state_->workspace));
  });
}

size_t Plan::workspace() const { return state_->workspace; }

void Plan::run(const std::vector<void*>& addresses, void* workspace, void* stream) const {
  std::unordered_map<int64_t, void*> tensors;
  for (size_t i = 0; i < addresses.size(); ++i) {
    if (addresses[i] != nullptr) tensors[static_cast<int64_t>(i) + 1] = addresses[i];
  }
  cudnnHandle_t handle = state_->handle->handle;
  exclusively(*state_->handle, [&] {
    if (fe::detail::set_stream(handle, static_cast<cudaStream_t>(stream)) != CUDNN_STATUS_SUCCESS) {
      fail<DeviceError>("cuDNN refused the stream");
    }
    const fe::error_t status = state_->graph.execute(handle, tensors, workspace);
    // The stream may be destroyed before the handle's next use.
    fe::detail::set_stream(handle, nullptr);
    check(status);
  });
}

}  // namespace burnish::cuda::cudnn

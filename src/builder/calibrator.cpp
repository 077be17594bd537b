#include <algorithm>
#include <array>
#include <optional>

#include "api/access.h"
#include "builder/device_choice.h"
#include "builder/pipeline.h"
#include "builder/samples.h"
#include "builder/sections.h"
#include "builder/tuning_sizes.h"
#include "burnish/calibration.h"
#include "core/fail.h"
#include "core/tensor.h"
#include "core/text.h"
#include "ir/functions.h"
#include "ir/rewrite.h"
#include "ir/scopes.h"
#include "passes/passes.h"
#include "quantize/histogram.h"
#include "quantize/plan.h"
#include "quantize/tensor_names.h"
#include "runtime/session.h"

namespace burnish {
namespace {

using ir::NodeId;

bool is_view(const ir::Node& node) { return node.is<ir::Reshape, ir::Transpose, ir::Broadcast>(); }

/// An output of the engine that measures.
struct Observed {
  using Last = quantize::Histogram::Last;
  NodeId node = 0;
  /// Without it, only the largest magnitude is given.
  std::optional<Last> last{};
};

std::vector<Observed> choose_observed(const ir::Graph& graph, bool watches_overflow) {
  std::map<NodeId, Observed::Last> tensors;
  for (const auto& [id, tensor] : quantize::make_plan(graph, Quantization::int8).tensors) {
    for (const NodeId part : quantize::joined_parts(graph, id)) tensors.try_emplace(part);
    if (tensor.measured != id) continue;
    tensors[id] = !channel_axis(graph, id, tensor)     ? Observed::Last::anything
                  : feeds_only_matrices(graph, tensor) ? Observed::Last::matrix_channels
                                                       : Observed::Last::image_channels;
  }
  std::vector<Observed> observed;
  observed.reserve(tensors.size());
  for (const auto& [id, last] : tensors) observed.push_back({id, last});
  for (NodeId id = 0; watches_overflow && id < graph.nodes.size(); ++id) {
    const ir::Node& node = graph[id];
    if (compute_type(node.type.dtype) == DType::float32 && !is_view(node) &&
        !node.is<ir::Constant>())
      observed.push_back({id});
  }
  return observed;
}

/// The graph with the observed tensors for its outputs.
ir::Graph with_observers(ir::Graph graph, const std::vector<Observed>& observed) {
  const size_t count = graph.nodes.size();
  graph.outputs.clear();
  for (const Observed& each : observed) {
    graph.outputs.push_back({std::to_string(graph.outputs.size()),
                             graph.add(ir::Stage{}, {each.node}, graph[each.node].sources)});
  }
  return ir::Rewriter::run(
      graph, [&](ir::Rewriter& rewriter, NodeId id) -> std::optional<ir::Value> {
        if (id < count) return std::nullopt;
        const auto [node, last] = observed[id - count];
        const ir::Value x = rewriter[node];
        if (!last) {
          // An infinity is a mask, and no overflow.
          const ir::Value size = map(ir::Fn::abs, {widen(x)});
          const ir::Value finite =
              select(less(size, literal(size, INFINITY)), size, literal(size, 0));
          return reshape(reduce(ir::Reduction::max, finite, ir::axis_range(0, x.rank())), {});
        }
        return last == Observed::Last::image_channels
                   ? transpose(x, ops::to_channels_last(x.rank()))
                   : x;
      });
}

/// The model for one set of profiles, which is compiled when the first sample comes.
struct Probe {
  Probe(const onnx::Model& model, BuildOptions given, bool watches_overflow)
      : options(std::move(given)),
        signature(ops::resolve_signature(model, options.profiles, options.io_formats)),
        graph(builder::import_graph(model, signature, options, false, {})),
        names(quantize::tensor_names(graph, model)),
        observed(choose_observed(graph, watches_overflow)),
        precision(watches_overflow ? Precision::fp32 : Precision::model) {}

  runtime::Session& start() {
    if (session) return *session;
    const ir::Graph observing = ir::everywhere(
        with_observers(graph, observed),
        [&](ir::Graph part) { return passes::assign_precision(std::move(part), {precision}, {}); });
    backend = builder::open_device(options.device, options.threads, {}, options.memory_budget);
    const auto compiled = builder::compile(
        builder::make_portable(observing, builder::settle_profiles(observing, signature, {}),
                               {.optimization_level = 0}),
        {}, backend, {.progress = options.progress, .memory_budget = options.memory_budget},
        options.weights);
    return session.emplace(builder::module_of(compiled));
  }

  Tensor result(size_t output) {
    const TensorView& view = start().output(std::to_string(output));
    if (view.device == Device::cpu()) return {view.dtype, view.shape, view.data, nullptr};
    Tensor copy(view.dtype, view.shape);
    backend->copy(view, copy.view(), nullptr);
    backend->synchronize(nullptr);
    return copy;
  }

  BuildOptions options;
  ops::Signature signature;
  ir::Graph graph;
  std::vector<std::string> names;
  std::vector<Observed> observed;
  Precision precision;
  std::shared_ptr<backend::Backend> backend{};
  std::optional<runtime::Session> session{};
};

}  // namespace

class Calibrator::State {
 public:
  State(Network network, const BuildOptions& options, bool watches_overflow)
      : network_(std::move(network)),
        watches_overflow_(watches_overflow),
        exact_(model(), options, watches_overflow),
        any_size_(builder::without_limits(model(), options.profiles, options.io_formats)),
        accepted_(ops::resolve_signature(model(), any_size_, options.io_formats)) {}

  void add(const builder::Views& given, const std::string& name) {
    const std::string label = builder::sample_label(name, offered_++);
    const builder::Tensors inputs =
        with_location(label, [&] { return builder::checked_sample(given, accepted_); });
    Probe& probe = probe_for(inputs);
    if (!probe.observed.empty()) {
      probe.start();
      with_location(label, [&] { measure(probe, inputs); });
    }
    if (taken_++ == 0) first_ = label;
    for (const auto& [input, tensor] : inputs) {
      if (!builder::is_all_zero(tensor)) lively_.insert(input);
    }
    Reporter{{}, exact_.options.progress}.progress("calibrating", taken_, taken_ + 1);
  }

  Calibration ranges(const CalibrationOptions& options) const {
    require_samples();
    if (!(options.percentile > 0 && options.percentile <= 100))
      fail("the percentile is {}; use more than 0, and at most 100", options.percentile);
    const Reporter reporter{exact_.options.log, exact_.options.progress};
    for (const ops::Signature::Input& input : accepted_.inputs) {
      if (!is_float(input.type.dtype) || lively_.contains(input.name)) continue;
      reporter.log(
          LogLevel::warning,
          fmt::format("input \"{}\" is empty or all zero in {} and in every other; real values "
                      "there may be clipped",
                      input.name, first_));
    }
    Calibration calibration;
    for (const auto& [name, histogram] : histograms_) calibration[name] = histogram.range(options);
    reporter.progress("calibrating", taken_, taken_);
    return calibration;
  }

  std::vector<std::string> layers(Quantization quantization) const {
    const ir::Graph& graph = exact_.graph;
    const std::vector<bool> named = passes::named_sources(graph, passes::policy_of(exact_.options));
    std::vector<std::string> names;
    for (const NodeId id : quantize::make_plan(graph, quantization).layers) {
      const ir::Sources& sources = graph[id].sources;
      const std::string name = graph.source_names.first_of(sources);
      if (std::ranges::none_of(sources, [&](std::uint32_t each) { return named[each]; }) &&
          std::ranges::count(names, name) == 0) {
        names.push_back(name);
      }
    }
    return names;
  }

  std::vector<LiftedLayer> overflows() const {
    if (!watches_overflow_)
      fail("this calibrator has not watched for overflow; make one that does");
    require_samples();
    const ir::Graph& graph = exact_.graph;
    std::vector<double> sizes(graph.nodes.size());
    for (NodeId id = 0; id < graph.nodes.size(); ++id) {
      const auto found = magnitudes_.find(exact_.names[id]);
      if (found != magnitudes_.end()) sizes[id] = found->second;
      if (is_view(graph[id])) sizes[id] = sizes[graph[id].inputs[0]];
    }
    passes::PrecisionPolicy policy = passes::policy_of(exact_.options);
    policy.precision = Precision::fp16;
    return passes::find_overflows(graph, policy, sizes);
  }

 private:
  const onnx::Model& model() const { return ApiAccess::model(network_); }

  void require_samples() const {
    if (taken_ > 0) return;
    std::vector<std::string> names;
    for (const ops::Signature::Input& input : accepted_.inputs) names.push_back(input.name);
    fail(
        "the calibration data is empty: it has no sample 0; give at least one sample, with a value "
        "for {}",
        quoted_list(names));
  }

  Probe& probe_for(const builder::Tensors& inputs) {
    if (builder::fits_profiles(inputs, exact_.options.profiles)) return exact_;
    if (unlimited_) return *unlimited_;
    BuildOptions options = exact_.options;
    options.profiles = any_size_;
    return unlimited_.emplace(model(), std::move(options), watches_overflow_);
  }

  void measure(Probe& probe, const builder::Tensors& inputs) {
    runtime::Session& session = probe.start();
    for (const auto& [name, tensor] : inputs) session.bind_input(name, tensor.view());
    session.enqueue(nullptr);
    session.synchronize();
    std::vector<std::pair<std::string, quantize::Histogram>> found;
    std::map<std::string, double> magnitudes = magnitudes_;
    for (size_t i = 0; i < probe.observed.size(); ++i) {
      const auto [node, last] = probe.observed[i];
      const std::string& name = probe.names[node];
      if (!last) {
        magnitudes[name] = std::max(magnitudes[name], element(probe.result(i), 0).real);
        continue;
      }
      found.emplace_back(name, quantize::Histogram(probe.result(i), *last));
      if (!found.back().second.is_finite()) {
        fail(
            "it makes the model's tensor \"{}\" NaN or infinite; check the scale of {}", name,
            inputs.size() == 1 ? fmt::format("input \"{}\"", inputs.begin()->first) : "its inputs");
      }
    }
    magnitudes_ = std::move(magnitudes);
    for (const auto& [name, histogram] : found) {
      const auto [entry, fresh] = histograms_.try_emplace(name, histogram);
      if (!fresh) entry->second.merge(histogram);
    }
  }

  Network network_;
  bool watches_overflow_;
  Probe exact_;
  std::vector<Profile> any_size_;
  ops::Signature accepted_;
  /// For samples of other sizes than the engine will take.
  std::optional<Probe> unlimited_;
  size_t offered_ = 0;
  size_t taken_ = 0;
  std::string first_;
  /// The inputs that have held something other than zero.
  std::set<std::string> lively_;
  std::map<std::string, quantize::Histogram> histograms_;
  std::map<std::string, double> magnitudes_;
};

CalibrationMethod parse_calibration_method(std::string_view name) {
  constexpr std::array kNames{"mse", "minmax", "entropy", "percentile"};
  for (size_t i = 0; i < kNames.size(); ++i) {
    if (name == kNames[i]) return static_cast<CalibrationMethod>(i);
  }
  fail("\"{}\" is not a calibration method; use one of {}", name, fmt::join(kNames, ", "));
}

Calibrator::Calibrator(const Network& network, const BuildOptions& options, bool watches_overflow)
    : state_(with_location(ApiAccess::model(network).origin, [&] {
        return std::make_unique<State>(network, options, watches_overflow);
      })) {}
Calibrator::Calibrator(Calibrator&&) noexcept = default;
Calibrator& Calibrator::operator=(Calibrator&&) noexcept = default;
Calibrator::~Calibrator() = default;

void Calibrator::add(const std::map<std::string, TensorView>& inputs, const std::string& name) {
  state_->add(inputs, name);
}
void Calibrator::add(const Sample& sample) { add(builder::views_of(sample.inputs), sample.name); }
Calibration Calibrator::ranges(const CalibrationOptions& options) const {
  return state_->ranges(options);
}
std::vector<std::string> Calibrator::layers(Quantization quantization) const {
  return state_->layers(quantization);
}
std::vector<LiftedLayer> Calibrator::overflows() const { return state_->overflows(); }

}  // namespace burnish

#include "quantize/quantize.h"

#include <algorithm>

#include "core/fail.h"
#include "core/tensor.h"
#include "core/text.h"
#include "ir/functions.h"
#include "ir/rewrite.h"
#include "ir/scopes.h"
#include "passes/constants.h"
#include "passes/passes.h"
#include "quantize/coding.h"
#include "quantize/tensor_names.h"
#include "quantize/weights.h"

namespace burnish::quantize {
namespace {

using namespace ir;

/// Beside a part this many times as large, another has at most three bits left.
constexpr float kCrushingRatio = 32;

/// The calibration, by node.
class Ranges {
 public:
  Ranges(const Graph& graph, const onnx::Model& model, const BuildOptions& options)
      : graph_(graph),
        uses_(graph),
        names_(tensor_names(graph, model)),
        calibration_(options.calibration),
        makes_up_(options.timing_only) {}

  const std::string& name(NodeId id) const { return names_[id]; }

  /// A tensor may be known only under the name that a reshape gives it.
  const TensorRange* find(NodeId id) const {
    const auto found = calibration_.find(names_[id]);
    if (found != calibration_.end()) return &found->second;
    for (const NodeId reader : uses_.consumers(id)) {
      if (const TensorRange* range = graph_[reader].is<Reshape>() ? find(reader) : nullptr)
        return range;
    }
    static const TensorRange kMadeUp{.scale = 4.0F / 127};
    return makes_up_ ? &kMadeUp : nullptr;
  }

  bool crushes_a_part(NodeId id) const {
    std::vector<float> scales;
    for (const NodeId part : joined_parts(graph_, id)) {
      if (const TensorRange* range = find(part); range != nullptr && range->scale > 0)
        scales.push_back(range->scale);
    }
    return !scales.empty() && std::ranges::max(scales) >= kCrushingRatio * std::ranges::min(scales);
  }

 private:
  const Graph& graph_;
  Uses uses_;
  std::vector<std::string> names_;
  const Calibration& calibration_;
  bool makes_up_;
};

std::string some_of(std::vector<std::string> names) {
  constexpr size_t kShown = 3;
  const size_t count = names.size();
  names.resize(std::min(count, kShown));
  return quoted_list(names) + (count > kShown ? fmt::format(" and {} more", count - kShown) : "");
}

/// Leaves out the layers whose inputs cannot be coded, and says so.
Plan plan_with_ranges(const Graph& graph, const Ranges& ranges, Limits limits,
                      const BuildOptions& options, const Reporter& reporter) {
  const auto is_crushed = [&](NodeId id) {
    return options.quantize == Quantization::int8 && ranges.crushes_a_part(id);
  };
  std::vector<std::string> missing;
  std::vector<std::string> crushed;
  size_t inputs = 0;
  for (const auto& [id, tensor] : make_plan(graph, options.quantize, limits).tensors) {
    if (tensor.layers.empty()) continue;
    ++inputs;
    if (ranges.find(id) == nullptr) missing.push_back(ranges.name(id));
    if (is_crushed(id)) crushed.push_back(ranges.name(id));
  }
  if (inputs > 0 && options.calibration.empty() && !options.timing_only) {
    fail(
        "quantizing to {} needs the range of each layer's input\n  give samples of the model's "
        "inputs "
        "or a calibration cache, with --calibration or calibration=; int8-weights and int4-weights "
        "need neither",
        to_string(options.quantize));
  }
  if (inputs > 0 && missing.size() == inputs) {
    fail("the calibration has no range for any layer's input, such as {}; calibrate this model",
         some_of(missing));
  }
  if (!missing.empty()) {
    reporter.log(
        LogLevel::warning,
        fmt::format("the calibration has no range for {}, so the layers that read them are "
                    "not quantized",
                    some_of(missing)));
  }
  if (!crushed.empty()) {
    reporter.log(LogLevel::info, fmt::format("the layers that read {} are not quantized: one scale "
                                             "would crush the smaller of the parts that it joins",
                                             some_of(crushed)));
  }
  limits.has_range = [&](NodeId id) {
    const TensorRange* range = ranges.find(id);
    return range != nullptr && std::isnormal(range->scale) && !is_crushed(id);
  };
  return make_plan(graph, options.quantize, limits);
}

class Quantizer {
 public:
  Quantizer(const Graph& graph, Plan plan, const Ranges* ranges, Quantization quantization,
            const Reporter& reporter)
      : graph_(graph),
        uses_(graph),
        plan_(std::move(plan)),
        reporter_(reporter),
        codes_(quantization == Quantization::fp8            ? DType::float8_e4m3fn
               : quantization == Quantization::int4_weights ? DType::uint4
                                                            : DType::int8) {
    for (const auto& [id, tensor] : plan_.tensors) {
      const NodeId measured = tensor.measured;
      codings_[id] = choose_coding(graph, measured, plan_.tensors.at(measured),
                                   *ranges->find(measured), quantization);
    }
  }

  std::optional<Value> replace(Rewriter& rewriter, NodeId id) {
    if (plan_.layers.contains(id)) return layer(rewriter, id);
    const Node& node = graph_[id];
    if (const auto found = corrections_.find(id); found != corrections_.end()) {
      const Values terms = rewriter.operands(id);
      const size_t bias = terms[0].node().is<Constant>() ? 0 : 1;
      return terms[1 - bias] + cast(widen(terms[bias]) + found->second, node.type.dtype);
    }
    const auto is_shared = [&](NodeId operand) {
      return plan_.tensors.contains(operand) && plan_.tensors.at(operand).sharers.contains(id);
    };
    if (std::ranges::none_of(node.inputs, is_shared)) return std::nullopt;
    Values operands;
    for (const NodeId operand : node.inputs)
      operands.push_back(is_shared(operand) ? through_codes(rewriter, operand, id)
                                            : rewriter[operand]);
    return rewriter.builder().emit(node.op, operands);
  }

 private:
  /// A layer gets the value as it is smoothed.
  Value through_codes(Rewriter& rewriter, NodeId tensor, NodeId reader) {
    const Value x = rewriter[tensor];
    Builder& builder = rewriter.builder();
    const Coding& coding = codings_.at(tensor);
    const auto with_parameters = [&](Value first, bool by_channel) {
      Shape shape(x.rank(), 1);
      if (by_channel) shape[coding.channel_axis] = std::ssize(coding.smoothing);
      const Tensor scales = filled(DType::float32, shape, {.real = coding.scale});
      for (int64_t i = 0; by_channel && i < scales.size(); ++i)
        scales.data<float>()[i] *= coding.smoothing[i];
      Values operands{first, builder.constant(scales)};
      if (coding.zero != 0)
        operands.push_back(builder.constant(filled(coding.dtype, shape, {.integer = coding.zero})));
      return operands;
    };
    const bool is_smoothed = !coding.smoothing.empty();
    const auto [codes, fresh] = coded_.try_emplace(tensor);
    if (fresh) {
      const Sources& own = graph_[tensor].sources;
      builder.set_sources(own.empty() ? graph_[reader].sources : own);
      codes->second = builder.emit(Quantize{coding.dtype}, with_parameters(x, is_smoothed));
    }
    // Readers that share it must not share their names through it.
    builder.set_sources({});
    const Value result =
        builder.emit(Dequantize{x.dtype()},
                     with_parameters(codes->second, is_smoothed && !plan_.layers.contains(reader)));
    builder.set_sources(graph_[reader].sources);
    return result;
  }

  std::optional<Value> layer(Rewriter& rewriter, NodeId id) {
    const Node& node = graph_[id];
    Builder& builder = rewriter.builder();
    const NodeId input = input_of(graph_, id);
    const bool coded = codings_.contains(input);
    const Coding coding = coded ? codings_.at(input) : Coding{};
    const LayerWeights weights = weights_of(graph_, node);
    const auto [entry, fresh] = encoded_.try_emplace({weights.weights.get(), coded ? id : 0});
    if (fresh) entry->second = encode_weights(weights, codes_, coding.smoothing, coding.means);
    reporter_.progress("quantizing", ++done_, plan_.layers.size());
    const std::optional<Encoded>& encoded = entry->second;
    if (!encoded) {
      reporter_.log(LogLevel::warning,
                    fmt::format("\"{}\" is not quantized: a weight is not finite",
                                graph_.source_names.first_of(node.sources)));
      return std::nullopt;
    }
    Value x = rewriter[node.inputs[0]];
    if (coded) x = builder.emit(Reshape{x.shape()}, {through_codes(rewriter, input, id)});
    builder.set_sources({});
    const Value w = encoded->weight.emit(builder);
    builder.set_sources(node.sources);
    const Value y = builder.emit(node.op, {x, w});
    if (encoded->shortfall.empty()) return y;

    const Tensor shortfall(DType::float32, {std::ssize(encoded->shortfall)});
    std::ranges::copy(encoded->shortfall, shortfall.data<float>());
    const int64_t axis = passes::channel_axes(node).result;
    const passes::Biased biased = passes::through_bias(graph_, uses_, node, id);
    if (!biased.bias) return passes::plus_bias(y, builder.constant(shortfall), axis);
    corrections_[biased.last] = along_axis(builder.constant(shortfall), axis, y.rank());
    return y;
  }

  const Graph& graph_;
  Uses uses_;
  Plan plan_;
  const Reporter& reporter_;
  DType codes_;
  std::map<NodeId, Coding> codings_;
  std::map<NodeId, Value> coded_;
  /// By the node that adds a layer's bias.
  std::map<NodeId, Value> corrections_;
  /// By the weights, and by the layer if they depend on its input.
  std::map<std::pair<const Weight*, NodeId>, std::optional<Encoded>> encoded_;
  size_t done_ = 0;
};

}  // namespace

Graph quantize_layers(Graph graph, const onnx::Model& model, const BuildOptions& options,
                      const Reporter& reporter) {
  if (options.quantize == Quantization::none) return graph;
  const std::vector<bool> named = passes::named_sources(graph, passes::policy_of(options));
  size_t count = 0;
  const auto quantize_part = [&](const Graph& part) {
    Limits limits;
    limits.is_lifted = [&](NodeId layer) {
      return std::ranges::any_of(part[layer].sources,
                                 [&](std::uint32_t each) { return named[each]; });
    };
    std::optional<Ranges> ranges;
    if (codes_activations(options.quantize)) ranges.emplace(part, model, options);
    Plan plan = ranges ? plan_with_ranges(part, *ranges, limits, options, reporter)
                       : make_plan(part, options.quantize, limits);
    count += plan.layers.size();
    Quantizer quantizer(part, std::move(plan), ranges ? &*ranges : nullptr, options.quantize,
                        reporter);
    return Rewriter::run(
        part, [&](Rewriter& rewriter, NodeId id) { return quantizer.replace(rewriter, id); });
  };
  graph = codes_activations(options.quantize) ? quantize_part(graph)
                                              : everywhere(std::move(graph), quantize_part);
  reporter.log(LogLevel::info,
               fmt::format("{} layers are quantized to {}", count, to_string(options.quantize)));
  return graph;
}

}  // namespace burnish::quantize

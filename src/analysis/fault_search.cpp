#include "analysis/fault_search.h"

#include <algorithm>
#include <array>

#include "analysis/dataflow.h"
#include "analysis/layers.h"
#include "analysis/witness.h"
#include "api/access.h"
#include "core/fail.h"
#include "core/text.h"

namespace burnish::analysis {
namespace {

using Nodes = Dataflow::Nodes;

/// Tells whether a tensor shows the fault that was found, and not just the usual rounding.
class Symptom {
 public:
  explicit Symptom(const Evidence& evidence) : evidence_(evidence) {
    const Magnitudes own = magnitudes_of(evidence.failed_value);
    const auto expected = evidence.truth.find(evidence.failed.name);
    const Magnitudes right =
        expected == evidence.truth.end() ? Magnitudes{} : magnitudes_of(expected->second);
    is_not_finite = evidence.failed.not_finite > 0;
    // Where the reference has them too, the model is at fault. Infinities may then be masks.
    is_shared_ = is_not_finite && (expected == evidence.truth.end() ||
                                   right.nans + right.infinities >= own.nans + own.infinities);
    seeks_nans_ = own.nans > 0;
    unit_ = std::max(right.root_mean_square, 1.0);
  }

  /// What is wrong with it, or nothing.
  std::string in(const std::string& name, const Tensor& value) const {
    if (is_shared_) {
      const Magnitudes found = magnitudes_of(value);
      const size_t count = seeks_nans_ ? found.nans : found.infinities;
      return count == 0 ? ""
                        : fmt::format("{} of {} elements are {}", count, value.size(),
                                      seeks_nans_ ? "NaN" : "infinite");
    }
    const auto expected = evidence_.truth.find(name);
    if (expected == evidence_.truth.end()) return "";
    // The tolerance was meant for the tensor that failed, so it grows with one that is larger.
    Tolerance tolerance = tolerance_for(evidence_.failed.name, evidence_.options);
    tolerance.absolute *= std::max(magnitudes_of(expected->second).root_mean_square / unit_, 1.0);
    const TensorComparison found = check_tensor(value, expected->second, tolerance);
    constexpr double kLeastShare = 0.1;
    const double error = std::min(evidence_.failed.relative_l2, 1.0);
    const bool matters =
        found.not_finite > 0 || (!is_not_finite && found.relative_l2 >= kLeastShare * error);
    return matters ? found.failure : "";
  }

  bool is_not_finite = false;

 private:
  const Evidence& evidence_;
  bool is_shared_ = false;
  bool seeks_nans_ = false;
  double unit_ = 1;
};

/// The engine's options, without those that name something that the part does not have.
BuildOptions options_for(const onnx::Model& part, const CompiledModel& subject) {
  BuildOptions options = options_of(subject);
  options.profiles.clear();
  options.io_formats.clear();
  options.padded_outputs.clear();
  options.in_place_outputs.clear();
  const auto is_absent = [&](const std::string& pattern) {
    return std::ranges::none_of(part.nodes, [&](const onnx::Node& node) {
      const std::string name = onnx::name_of(node);
      return matches_glob(pattern, name) ||
             (!part.functions.empty() && pattern.starts_with(name + "/"));
    });
  };
  std::erase_if(options.layer_precisions,
                [&](const auto& entry) { return is_absent(entry.first); });
  std::erase_if(options.layer_tactics, [&](const auto& entry) { return is_absent(entry.first); });
  std::erase_if(options.lifted_layers,
                [&](const LiftedLayer& layer) { return is_absent(layer.name); });
  return options;
}

/// Builds parts of the model as the engine was built, and runs them on the reference's values.
class Reducer {
 public:
  Reducer(const Evidence& evidence, const Symptom& symptom, const Dataflow& flow)
      : evidence_(evidence),
        symptom_(symptom),
        flow_(flow),
        reporter_{{}, evidence.options.progress} {}

  /// Empty if not even all that leads to the failed tensor shows the fault.
  Nodes reduce(const Nodes& suspects, const std::string& tensor) {
    // A layer's rounding may show only once its result is stored for the next, or only on operands
    // that the one before has rounded. So the suspects lie in a line between their neighbours.
    const Nodes leading = flow_.ancestors(evidence_.failed.name);
    std::ranges::set_difference(flow_.ancestors(tensor), suspects, std::back_inserter(line_));
    const size_t first = line_.size();
    line_.insert(line_.end(), suspects.begin(), suspects.end());
    const size_t end = line_.size();
    std::ranges::copy(flow_.descendants(suspects, leading), std::back_inserter(line_));

    Nodes found;
    size_t later = end;
    bool extends = true;
    for (size_t reach = 0; found.empty() && reach <= 2 * line_.size();
         reach = std::max<size_t>(2 * reach, 1)) {
      const size_t earlier = first - std::min(reach, first);
      // Later nodes that fail without the suspects have a fault of their own.
      const size_t further = std::min(end + reach, line_.size());
      extends = extends && !fails(part(end, further));
      if (extends) later = further;
      for (const auto& [from, to] : {std::pair{first, later}, {earlier, end}, {earlier, later}}) {
        if (found.empty() && fails(part(from, to))) found = bisected(from, to);
      }
    }
    if (found.empty() && fails(leading)) found = leading;
    found = pruned(found);
    reporter_.progress("bisecting", verdicts_.size(), verdicts_.size());
    return found;
  }

  Subgraph subgraph(const Nodes& nodes) const {
    onnx::Model model = flow_.extract(nodes, evidence_.truth).value();
    Subgraph result{ApiAccess::network(model),
                    {},
                    values_of(model.inputs),
                    values_of(model.outputs),
                    options_for(model, evidence_.subject)};
    for (const size_t node : nodes) result.nodes.push_back(onnx::name_of(flow_[node]));
    return result;
  }

 private:
  Nodes part(size_t from, size_t to) const {
    return {line_.begin() + static_cast<std::ptrdiff_t>(from),
            line_.begin() + static_cast<std::ptrdiff_t>(to)};
  }

  /// Moves each end in as far as the fault stays.
  Nodes bisected(size_t from, size_t to) {
    for (size_t passing = from; to - passing > 1;) {
      const size_t middle = (passing + to) / 2;
      (fails(part(from, middle)) ? to : passing) = middle;
    }
    for (size_t passing = to; passing - from > 1;) {
      const size_t middle = (from + passing) / 2;
      (fails(part(middle, to)) ? from : passing) = middle;
    }
    return part(from, to);
  }

  /// Fusions come and go with the nodes around them, so bisecting can leave some that are idle.
  Nodes pruned(Nodes nodes) {
    constexpr size_t kMostNodes = 32;
    for (bool shrank = nodes.size() <= kMostNodes; shrank;) {
      shrank = false;
      for (const size_t node : Nodes(nodes)) {
        nodes.erase(node);
        if (fails(nodes)) {
          shrank = true;
        } else {
          nodes.insert(node);
        }
      }
    }
    return nodes;
  }

  Tensors values_of(const std::vector<onnx::ValueInfo>& ports) const {
    Tensors values;
    for (const onnx::ValueInfo& port : ports) values[port.name] = evidence_.truth.at(port.name);
    return values;
  }

  bool fails(const Nodes& nodes) {
    const auto [entry, fresh] = verdicts_.try_emplace(nodes, false);
    const std::optional<onnx::Model> model =
        fresh ? flow_.extract(nodes, evidence_.truth) : std::nullopt;
    if (!model) return entry->second;
    reporter_.progress("bisecting", verdicts_.size() - 1, verdicts_.size());
    try {
      const auto built = builder::build(*model, options_for(*model, evidence_.subject), tuning_);
      tuning_ = built->tuning;
      for (const auto& [name, value] :
           run_on_copies(ApiAccess::engine(built), values_of(model->inputs)))
        entry->second |= !symptom_.in(name, value).empty();
    } catch (const InputError&) {
      return false;  // A part may be refused, as one without the layers that a calibration names
                     // is.
    }
    return entry->second;
  }

  const Evidence& evidence_;
  const Symptom& symptom_;
  const Dataflow& flow_;
  Reporter reporter_;
  builder::Tuning tuning_ = evidence_.subject.tuning;
  std::vector<size_t> line_;
  std::map<Nodes, bool> verdicts_;
};

/// The first node whose true result FP16 cannot hold, with that result's magnitude.
std::optional<std::pair<size_t, double>> first_too_large(const Nodes& nodes, const Dataflow& flow,
                                                         const Tensors& truth) {
  constexpr double kLargestHalf = 65504;
  for (const size_t node : nodes) {
    for (const std::string& name : flow[node].outputs) {
      const auto found = truth.find(name);
      if (found == truth.end() || !is_float(found->second.dtype())) continue;
      if (const double size = magnitudes_of(found->second).largest; size > kLargestHalf)
        return std::pair(node, size);
    }
  }
  return std::nullopt;
}

bool only_moves(const onnx::Node& node) {
  constexpr std::array kMoves{"Concat", "Expand", "Flatten", "Identity",  "Reshape",
                              "Slice",  "Split",  "Squeeze", "Transpose", "Unsqueeze"};
  return std::ranges::count(kMoves, node.op_type) > 0;
}

void look_inside(const Evidence& evidence, const Symptom& symptom, const Dataflow& flow,
                 const std::set<std::string>& sound, Fault& fault,
                 std::vector<std::string>& notes) {
  const Nodes suspects = flow.ancestors(fault.tensor, sound);
  Reducer reducer(evidence, symptom, flow);
  const Nodes nodes = suspects.empty() ? Nodes() : reducer.reduce(suspects, fault.tensor);
  if (nodes.empty()) {
    notes.emplace_back("no part of the model shows the fault when it is built alone");
    return;
  }
  fault.subgraph = reducer.subgraph(nodes);
  size_t blamed = *nodes.begin();
  const auto blame = [&](size_t node) {
    return (suspects.contains(node) ? 1 : 0) + (only_moves(flow[node]) ? 0 : 2);
  };
  for (const size_t node : nodes) blamed = blame(node) >= blame(blamed) ? node : blamed;
  const bool in_fp16 = evidence.subject.portable.options.precision == Precision::fp16;
  if (const auto large = symptom.is_not_finite && in_fp16
                             ? first_too_large(nodes, flow, evidence.truth)
                             : std::nullopt) {
    blamed = large->first;
    notes.push_back(fmt::format(
        "the result of node \"{0}\" reaches {1:.3g}, and fp16 ends at 65504; keep it in fp32 with "
        "--layer-precision '{0}=fp32', or let \"burnish optimize\" find all such nodes",
        onnx::name_of(flow[blamed]), large->second));
  }
  fault.node = onnx::name_of(flow[blamed]);
  fault.op = onnx::full_type(flow[blamed]);
}

}  // namespace

Fault find_fault(const Evidence& evidence, std::vector<std::string>& notes) {
  const Symptom symptom(evidence);
  std::optional<Dataflow> flow;
  if (evidence.options.model) flow.emplace(ApiAccess::model(*evidence.options.model));
  const Nodes leading = flow ? flow->ancestors(evidence.failed.name) : Nodes();
  Fault fault{.iteration = evidence.failed.iteration,
              .failed_tensor = evidence.failed.name,
              .tensor = evidence.failed.name,
              .symptom = evidence.failed.failure,
              .is_not_finite = symptom.is_not_finite};
  const void* writer = nullptr;
  std::set<std::string> sound;
  for (const StoredTensor& stored : evidence.run.tensors) {
    if (flow && !leading.contains(flow->producer(stored.name).value_or(-1))) continue;
    const std::string wrong = symptom.in(stored.name, stored.value);
    if (wrong.empty() && stored.name != fault.tensor) {
      if (symptom.is_not_finite || evidence.truth.contains(stored.name)) sound.insert(stored.name);
      continue;
    }
    writer = stored.layer;
    if (stored.name != fault.tensor) fault.symptom = wrong;
    fault.tensor = stored.name;
    break;
  }
  if (flow && evidence.truth_is_whole) look_inside(evidence, symptom, *flow, sound, fault, notes);

  // The tensors between quantized layers are not seen, so the node may lie in an earlier layer.
  const std::optional<size_t> maker = flow ? flow->producer(fault.tensor) : std::nullopt;
  const std::string node = !fault.node.empty() ? fault.node
                           : maker             ? onnx::name_of((*flow)[*maker])
                                               : "";
  int best = 0;
  for (const PlannedLayer& layer : list_layers(evidence.subject, evidence.run.variant)) {
    const bool computes_it =
        !layer.info.is_reformat && std::ranges::count(layer.info.sources, node) > 0;
    const bool writes_it =
        layer.identity == writer ||
        std::ranges::count(layer.info.outputs, fault.tensor, &TensorInfo::name) > 0;
    const int score = (computes_it ? 2 : 0) + (writes_it ? 1 : 0);
    if (score <= best) continue;
    best = score;
    fault.layer = layer.info.name;
    fault.tactic = layer.info.tactic;
  }
  return fault;
}

}  // namespace burnish::analysis

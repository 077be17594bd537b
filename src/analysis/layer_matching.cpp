#include "analysis/layer_matching.h"

#include <algorithm>
#include <deque>
#include <map>
#include <numeric>
#include <optional>
#include <string_view>

#include "builder/layer_names.h"
#include "core/fail.h"
#include "core/text.h"

namespace burnish::analysis {
namespace {

using namespace std::string_view_literals;

/// A conversion, and the layer that it serves.
struct Reformat {
  std::string place;  ///< "input 0" or "output 1", or empty if the name does not say.
  std::string_view layer;
};

bool is_number(std::string_view text) {
  return !text.empty() && text.find_first_not_of("0123456789") == std::string_view::npos;
}

std::optional<Reformat> as_reformat(std::string_view name) {
  if (name.starts_with(builder::kReformatPrefix))
    return Reformat{"", name.substr(builder::kReformatPrefix.size())};
  // From TensorRT 8 on.
  for (const auto& [start, side] :
       {std::pair{"Reformatting CopyNode for Input Tensor "sv, "input "},
        {"Reformatting CopyNode for Output Tensor "sv, "output "}}) {
    const size_t to = name.find(" to ");
    if (!name.starts_with(start) || to == std::string_view::npos || to < start.size()) continue;
    return Reformat{side + std::string(name.substr(start.size(), to - start.size())),
                    name.substr(to + 4)};
  }
  // In TensorRT 7.
  for (const auto& [middle, side] : {std::pair{" input reformatter "sv, "input "},
                                     {" output reformatter "sv, "output "},
                                     {" output to be reformatted "sv, "output "}}) {
    const size_t at = name.rfind(middle);
    if (at == std::string_view::npos || !is_number(name.substr(at + middle.size()))) continue;
    return Reformat{side + std::string(name.substr(at + middle.size())), name.substr(0, at)};
  }
  return std::nullopt;
}

/// Drops what differs from build to build: Burnish's " #2", and the numbers of TensorRT's compiler.
std::string_view without_serial(std::string_view name) {
  const size_t mark = name.rfind(" #");
  if (mark != std::string_view::npos && is_number(name.substr(mark + 2)))
    return name.substr(0, mark);
  if (name.starts_with("__myl")) return name;
  const size_t compiled = name.rfind("_myl");
  return compiled == std::string_view::npos || compiled == 0 ? name : name.substr(0, compiled);
}

/// Takes apart "a + b", "a || b", "PWN(a, b)" and "{ForeignNode[a...b]}".
std::vector<std::string> sources_in(std::string_view name) {
  std::vector<std::string> sources;
  const bool wraps = name.find("PWN(") != std::string_view::npos;
  const bool foreign = name.starts_with("{ForeignNode[") && name.ends_with("]}");
  if (foreign) name = name.substr(13, name.size() - 15);
  std::vector separators{" + "sv, " || "sv};
  if (wraps) separators.push_back(", "sv);
  if (foreign) separators.push_back("..."sv);
  for (size_t start = 0, at = 0; at <= name.size(); ++at) {
    const auto separator = std::ranges::find_if(
        separators, [&](std::string_view each) { return name.substr(at).starts_with(each); });
    if (separator == separators.end() && at < name.size()) continue;
    std::string_view part = name.substr(start, at - start);
    while (part.starts_with("PWN(")) part.remove_prefix(4);
    auto extra = wraps ? std::ranges::count(part, ')') - std::ranges::count(part, '(') : 0;
    for (; extra > 0 && part.ends_with(')'); --extra) part.remove_suffix(1);
    if (!trimmed(part).empty()) sources.emplace_back(trimmed(part));
    if (at < name.size()) at = (start = at + separator->size()) - 1;
  }
  return sources;
}

/// Layers are numbered through both sides, the earlier one first.
class Matcher {
 public:
  Matcher(const std::vector<LayerTime>& before, const std::vector<LayerTime>& after)
      : split_(before.size()) {
    for (const auto* side : {&before, &after}) {
      for (const LayerTime& layer : *side) layers_.push_back(&layer);
    }
    leaders_.resize(layers_.size());
    std::iota(leaders_.begin(), leaders_.end(), 0);
    matched_.resize(layers_.size());
  }

  std::vector<LayerChange> run() {
    pair_by([](const LayerTime& layer) { return layer.name; });
    pair_by([](const LayerTime& layer) { return key_of(layer, layer.sources); });
    // A reformat stays the same one if its layer has only gained or lost a node at one end.
    for (const bool first : {true, false}) {
      pair_by([&](const LayerTime& layer) {
        if (!layer.is_reformat || layer.sources.empty()) return std::string();
        return key_of(layer, {first ? layer.sources.front() : layer.sources.back()});
      });
    }
    join_by_sources();
    std::map<size_t, LayerChange> groups;
    for (size_t i = 0; i < layers_.size(); ++i) {
      LayerChange& group = groups[leader(i)];
      (i < split_ ? group.before : group.after).push_back(i < split_ ? i : i - split_);
      (i < split_ ? group.before_ms : group.after_ms) += layers_[i]->ms;
    }
    std::vector<LayerChange> changes;
    for (auto& entry : groups) changes.push_back(described(std::move(entry.second)));
    return changes;
  }

 private:
  static std::string key_of(const LayerTime& layer, std::vector<std::string> sources) {
    if (sources.empty()) return "";
    std::ranges::sort(sources);
    const std::optional<Reformat> reformat = as_reformat(layer.name);
    return fmt::format("{} {}\n{}", layer.is_reformat, reformat ? reformat->place : "",
                       fmt::join(sources, "\n"));
  }

  size_t leader(size_t layer) {
    while (leaders_[layer] != layer) layer = leaders_[layer] = leaders_[leaders_[layer]];
    return layer;
  }

  void join(size_t a, size_t b) {
    leaders_[leader(b)] = leader(a);
    matched_[a] = matched_[b] = true;
  }

  /// Pairs the layers that are left and have equal keys, in order. An empty key pairs nothing.
  template <class Key>
  void pair_by(const Key& key) {
    std::map<std::string, std::deque<size_t>> waiting;
    for (size_t i = 0; i < layers_.size(); ++i) {
      const std::string text = matched_[i] ? "" : key(*layers_[i]);
      if (text.empty()) continue;
      std::deque<size_t>& queue = waiting[text];
      if (i < split_) {
        queue.push_back(i);
      } else if (!queue.empty()) {
        join(queue.front(), i);
        queue.pop_front();
      }
    }
  }

  /// A node that is left on both sides joins the layers that compute it. A layer that finds none,
  /// such as a new second kernel for a node, joins a pair that has one of its nodes.
  void join_by_sources() {
    std::map<std::string, std::vector<size_t>> users;
    for (size_t i = 0; i < layers_.size(); ++i) {
      if (layers_[i]->is_reformat) continue;
      for (const std::string& source : layers_[i]->sources) users[source].push_back(i);
    }
    const std::vector<bool> paired = matched_;
    for (auto [source, left] : users) {
      std::erase_if(left, [&](size_t layer) { return paired[layer]; });
      if (left.empty() || left.front() >= split_ || left.back() < split_) continue;
      for (const size_t layer : left) join(left.front(), layer);
    }
    for (const auto& [source, all] : users) {
      for (const size_t layer : all) {
        const size_t other = layer < split_ ? all.back() : all.front();
        if (!matched_[layer] && (other < split_) != (layer < split_)) join(other, layer);
      }
    }
  }

  std::string listed(const std::vector<size_t>& positions, size_t offset,
                     std::string LayerTime::* field) const {
    std::vector<std::string> texts;
    for (const size_t position : positions) {
      const std::string& text = layers_[offset + position]->*field;
      if (!text.empty() && std::ranges::count(texts, text) == 0) texts.push_back(text);
    }
    return fmt::format("{}", fmt::join(texts, " | "));
  }

  LayerChange described(LayerChange change) const {
    using enum LayerChange::Status;
    const bool is_gone = change.after.empty();
    const LayerTime& first = *layers_[is_gone ? change.before[0] : split_ + change.after[0]];
    change.name =
        listed(is_gone ? change.before : change.after, is_gone ? 0 : split_, &LayerTime::name);
    change.is_reformat = first.is_reformat;
    change.before_tactic = listed(change.before, 0, &LayerTime::tactic);
    change.after_tactic = listed(change.after, split_, &LayerTime::tactic);
    change.before_precision = listed(change.before, 0, &LayerTime::precision);
    change.after_precision = listed(change.after, split_, &LayerTime::precision);
    if (is_gone || change.before.empty()) {
      change.status = is_gone ? removed : added;
    } else if (!first.is_reformat &&
               (change.before.size() + change.after.size() > 2 ||
                !std::ranges::is_permutation(layers_[change.before[0]]->sources, first.sources))) {
      change.status = fused_differently;
    }
    return change;
  }

  size_t split_;
  std::vector<const LayerTime*> layers_;
  std::vector<size_t> leaders_;
  std::vector<bool> matched_;
};

}  // namespace

LayerTime layer_named(const std::string& name) {
  const std::optional<Reformat> reformat = as_reformat(name);
  return {.name = name,
          .sources = sources_in(without_serial(reformat ? reformat->layer : name)),
          .is_reformat = reformat.has_value()};
}

std::vector<LayerChange> match_layers(const std::vector<LayerTime>& before,
                                      const std::vector<LayerTime>& after) {
  return Matcher(before, after).run();
}

}  // namespace burnish::analysis

// Profiles and diffs as JSON, in both directions.
#include <cmath>
#include <nlohmann/json.hpp>

#include "analysis/layer_matching.h"
#include "analysis/trtexec_log.h"
#include "analysis/verdict.h"
#include "burnish/report.h"
#include "core/fail.h"
#include "core/file.h"
#include "core/file_kind.h"
#include "core/text.h"

namespace burnish {
namespace {

using Json = nlohmann::ordered_json;

constexpr const char* kProfileFormat = "burnish-profile";
constexpr const char* kDiffFormat = "burnish-diff";

std::string dumped(const Json& json) {
  return json.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

/// Null where it is not known.
Json rate(double amount, double ms) {
  return amount > 0 && ms > 0 ? Json(1e3 * amount / ms) : Json();
}

Json layer_json(const LayerTime& layer) {
  return {{"name", layer.name},
          {"sources", layer.sources},
          {"is_reformat", layer.is_reformat},
          {"kind", layer.kind},
          {"tactic", layer.tactic},
          {"precision", layer.precision},
          {"ms", layer.ms},
          {"mean_ms", layer.mean_ms},
          {"median_ms", layer.median_ms},
          {"calls", layer.calls},
          {"flops", layer.flops},
          {"bytes", layer.bytes},
          {"flops_per_second", rate(layer.flops, layer.ms)},
          {"bytes_per_second", rate(layer.bytes, layer.ms)},
          {"floor_ms", layer.floor_ms},
          {"times_floor", layer.floor_ms > 0 ? Json(layer.ms / layer.floor_ms) : Json()},
          {"producers", layer.producers}};
}

Json profile_json(const RunProfile& profile) {
  const Ceilings& most = profile.ceilings;
  Json json = {{"format", kProfileFormat}, {"origin", profile.origin}, {"facts", Json::object()},
               {"flags", profile.flags},   {"compute", nullptr},       {"layers_ms", 0.0}};
  for (const auto& [what, value] : profile.facts) json["facts"][what] = value;
  if (const auto& compute = profile.compute) {
    json["compute"] = {{"median_ms", compute->median_ms},
                       {"spread_ms", compute->spread_ms},
                       {"iterations", compute->iterations}};
  }
  json["layer_iterations"] = profile.layer_iterations;
  json["ceilings"] = {{"bytes", most.bytes},
                      {"fp32", most.fp32},
                      {"tf32", most.tf32},
                      {"fp16", most.fp16},
                      {"int8", most.int8}};
  json["warnings"] = profile.warnings;
  json["layers"] = Json::array();
  double sum = 0;
  for (const LayerTime& layer : profile.layers) {
    json["layers"].push_back(layer_json(layer));
    sum += layer.ms;
  }
  json["layers_ms"] = sum;
  return json;
}

/// A number that cannot be negative. If it may be left out, that gives 0.
double amount(const Json& object, const char* key, bool is_needed = false) {
  if (!is_needed && !object.contains(key)) return 0;
  const auto value = object.at(key).get<double>();
  constexpr double kAbsurd = 1e30;
  if (!(value >= 0 && value < kAbsurd)) fail("its \"{}\" is {}, which it cannot be", key, value);
  return value;
}

size_t count(const Json& object, const char* key) {
  return static_cast<size_t>(std::min(amount(object, key), 1e15));
}

RunProfile read_profile(const Json& json) {
  using Texts = std::vector<std::string>;
  const Json most = json.value("ceilings", Json::object());
  RunProfile profile{.origin = json.value("origin", ""),
                     .flags = json.value("flags", Texts()),
                     .ceilings = {amount(most, "bytes"), amount(most, "fp32"), amount(most, "tf32"),
                                  amount(most, "fp16"), amount(most, "int8")},
                     .layer_iterations = count(json, "layer_iterations"),
                     .warnings = json.value("warnings", Texts())};
  for (const auto& fact : json.at("facts").items())
    profile.facts.emplace_back(fact.key(), fact.value().get<std::string>());
  if (const Json& compute = json.at("compute"); !compute.is_null()) {
    profile.compute = {amount(compute, "median_ms", true), amount(compute, "spread_ms"),
                       count(compute, "iterations")};
  }
  for (const Json& each : json.at("layers")) {
    LayerTime layer{each.at("name").get<std::string>(),
                    each.value("sources", Texts()),
                    each.value("is_reformat", false),
                    each.value("kind", ""),
                    each.value("tactic", ""),
                    each.value("precision", ""),
                    amount(each, "ms", true),
                    amount(each, "mean_ms"),
                    amount(each, "median_ms"),
                    amount(each, "calls"),
                    amount(each, "flops"),
                    amount(each, "bytes"),
                    amount(each, "floor_ms"),
                    each.value("producers", std::vector<size_t>())};
    for (const size_t producer : layer.producers) {
      if (producer >= profile.layers.size())
        fail("layer \"{}\" reads one that comes after it", layer.name);
    }
    profile.layers.push_back(std::move(layer));
  }
  if (!profile.compute && profile.layers.empty()) fail("it holds no time at all");
  return profile;
}

RunProfile read_trtexec_profile(const Json& json) {
  RunProfile profile;
  for (const Json& entry : json) {
    if (entry.contains("computeMs"))
      fail(
          "it is from trtexec's --exportTimes, which has no layers; use --exportProfile, or the "
          "log");
    if (entry.contains("count")) profile.layer_iterations = count(entry, "count");
    if (!entry.contains("name")) continue;
    LayerTime layer = analysis::layer_named(entry.at("name").get<std::string>());
    layer.ms = layer.mean_ms = amount(entry, "averageMs", true);
    layer.median_ms = amount(entry, "medianMs");
    profile.layers.push_back(std::move(layer));
  }
  if (profile.layers.empty()) fail("it lists no layer; make it with trtexec's --exportProfile");
  return profile;
}

/// Nothing if the text does not start as JSON does. A log starts with a bracket too.
std::optional<Json> parse_json(std::string_view text) {
  text = trimmed(text);
  const std::string_view inner = text.starts_with('[') ? trimmed(text.substr(1)) : text;
  if (!inner.starts_with('{') && inner != "]") return std::nullopt;
  return Json::parse(text, [](int depth, Json::parse_event_t /*event*/, Json& /*value*/) {
    constexpr int kDeepest = 32;
    if (depth > kDeepest) fail("it is nested too deeply to be a profile");
    return true;
  });
}

bool has_format(const Json& json, const char* format) {
  return json.is_object() && json.value("format", Json()) == format;
}

/// Calls `read` with the file's text, and says which file it was if that fails.
template <class Read>
auto with_text(const std::filesystem::path& path, const Read& read) {
  const MappedFile file(path);
  return with_location(path.string(), [&] {
    try {
      if (file.bytes().empty()) fail("it is empty; save the log or the profile again");
      if (const auto kind = explain_file_kind(file.bytes())) fail("{}", *kind);
      return read(decode_text(file.bytes()));
    } catch (const Json::exception& error) {
      fail("it is damaged or cut off; save it again ({})", error.what());
    }
  });
}

}  // namespace

std::string to_json(const RunProfile& profile) { return dumped(profile_json(profile)); }

std::string to_json(const ProfileDiff& diff) {
  Json json = {{"format", kDiffFormat},
               {"before_ms", diff.before_ms},
               {"after_ms", diff.after_ms},
               {"change_percent", diff.change_percent},
               {"noise_percent", diff.noise_percent ? Json(*diff.noise_percent) : Json()},
               {"exceeds_noise", diff.exceeds_noise},
               {"threshold_percent", diff.threshold_percent},
               {"is_slowdown", diff.is_slowdown},
               {"notes", diff.notes},
               {"differences", Json::array()},
               {"layers", Json::array()}};
  for (const auto& [what, before, after] : diff.differences)
    json["differences"].push_back({{"what", what}, {"before", before}, {"after", after}});
  for (const LayerChange& layer : diff.layers) {
    json["layers"].push_back({{"name", layer.name},
                              {"before_ms", layer.before_ms},
                              {"after_ms", layer.after_ms},
                              {"change_ms", layer.after_ms - layer.before_ms},
                              {"status", to_string(layer.status)},
                              {"is_reformat", layer.is_reformat},
                              {"before_tactic", layer.before_tactic},
                              {"after_tactic", layer.after_tactic},
                              {"before_precision", layer.before_precision},
                              {"after_precision", layer.after_precision},
                              {"before_layers", layer.before},
                              {"after_layers", layer.after}});
  }
  json["before"] = profile_json(diff.before);
  json["after"] = profile_json(diff.after);
  return dumped(json);
}

std::string to_trace(const RunProfile& profile) {
  Json events = Json::array();
  const auto add = [&](Json event) {
    event["pid"] = event["tid"] = 1;
    events.push_back(std::move(event));
  };
  add({{"ph", "M"}, {"name", "process_name"}, {"args", {{"name", profile.origin}}}});
  add({{"ph", "M"}, {"name", "thread_name"}, {"args", {{"name", "layers"}}}});
  // Perfetto drops a slice that overlaps the one before, so the times are whole nanoseconds.
  double nanoseconds = 0;
  for (const LayerTime& layer : profile.layers) {
    const double length = std::round(1e6 * layer.ms);
    Json details = layer_json(layer);
    details.erase("name");
    add({{"ph", "X"},
         {"name", layer.name},
         {"cat", layer.is_reformat ? "reformat" : layer.kind},
         {"ts", nanoseconds / 1e3},
         {"dur", std::max(length - 2, 0.0) / 1e3},
         {"args", std::move(details)}});
    nanoseconds += length;
  }
  return dumped({{"displayTimeUnit", "ns"}, {"traceEvents", std::move(events)}});
}

std::vector<RunProfile> load_profiles(const std::filesystem::path& path) {
  std::vector<RunProfile> runs = with_text(path, [](const std::string& text) {
    const std::optional<Json> json = parse_json(text);
    if (!json) return analysis::read_trtexec_log(text);
    if (json->is_array()) return std::vector{read_trtexec_profile(*json)};
    if (has_format(*json, kDiffFormat))
      return std::vector{read_profile(json->at("before")), read_profile(json->at("after"))};
    if (!has_format(*json, kProfileFormat))
      fail("it is JSON, but no profile; make one with \"burnish profile --json\"");
    return std::vector{read_profile(*json)};
  });
  for (size_t i = 0; i < runs.size(); ++i)
    runs[i].origin =
        runs.size() == 1 ? path.string() : fmt::format("{}, run {}", path.string(), i + 1);
  return runs;
}

std::optional<ProfileDiff> load_diff(const std::filesystem::path& path) {
  return with_text(path, [](const std::string& text) -> std::optional<ProfileDiff> {
    const std::optional<Json> json = parse_json(text);
    if (!json || !has_format(*json, kDiffFormat)) return std::nullopt;
    ProfileDiff diff =
        diff_profiles(read_profile(json->at("before")), read_profile(json->at("after")),
                      amount(*json, "threshold_percent", true));
    if (!json->at("noise_percent").is_null()) diff.noise_percent = amount(*json, "noise_percent");
    analysis::judge(diff);
    return diff;
  });
}

}  // namespace burnish

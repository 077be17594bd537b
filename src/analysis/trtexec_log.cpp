#include "analysis/trtexec_log.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <set>

#include "analysis/layer_matching.h"
#include "analysis/pasted_log.h"
#include "core/fail.h"
#include "core/text.h"

namespace burnish::analysis {
namespace {

using std::string_view;
constexpr size_t kNowhere = string_view::npos;

/// The number at the start, and how many characters it takes.
std::optional<std::pair<double, size_t>> leading_number(string_view text) {
  double value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc{}) return std::nullopt;
  return std::pair(value, static_cast<size_t>(end - text.data()));
}

/// The time or count that follows `label` and any of " =:".
std::optional<double> number_after(string_view text, string_view label) {
  const size_t at = text.find(label);
  const size_t start = at == kNowhere ? at : text.find_first_not_of(" =:", at + label.size());
  const auto number = start == kNowhere ? std::nullopt : leading_number(text.substr(start));
  constexpr double kAbsurd = 1e15;
  // A log that is cut off may end inside a number.
  if (!number || !(number->first >= 0 && number->first < kAbsurd) ||
      start + number->second == text.size())
    return std::nullopt;
  return number->first;
}

std::vector<string_view> words_of(string_view text) {
  std::vector<string_view> words;
  for (size_t start = 0; start < text.size(); start += words.back().size() + 1)
    words.push_back(text.substr(start, text.find(' ', start) - start));
  return words;
}

enum class Column : std::uint8_t { layer, total, mean, median, other };

/// Empty if it is no header of a profile.
std::vector<Column> columns_of(std::string header) {
  constexpr std::array<std::pair<string_view, Column>, 8> kTitles{
      {{"Layer", Column::layer},
       {"Avg.Time(ms)", Column::mean},
       {"Avg.(ms)", Column::mean},
       {"MedianTime(ms)", Column::median},
       {"Median(ms)", Column::median},
       {"Time(ms)", Column::total},
       {"Time(%)", Column::other},
       {"Time%", Column::other}}};
  std::erase(header, ' ');
  std::vector<Column> columns;
  for (string_view rest = header; !rest.empty();) {
    const auto* title = std::ranges::find_if(
        kTitles, [&](const auto& each) { return rest.starts_with(each.first); });
    if (title == kTitles.end()) return {};
    columns.push_back(title->second);
    rest.remove_prefix(title->first.size());
  }
  const bool whole = std::ranges::count(columns, Column::layer) == 1 &&
                     std::ranges::count(columns, Column::mean) == 1;
  return whole ? columns : std::vector<Column>();
}

std::optional<LayerTime> read_row(string_view text, const std::vector<Column>& columns) {
  const std::vector<string_view> words = words_of(text);
  if (words.size() < columns.size()) return std::nullopt;
  const size_t extra = words.size() - columns.size();
  std::string name;
  std::array<std::optional<double>, 5> values{};
  auto word = words.begin();
  for (const Column column : columns) {
    if (column == Column::layer) {
      name = fmt::format("{}", fmt::join(word, word + static_cast<std::ptrdiff_t>(extra) + 1, " "));
      word += static_cast<std::ptrdiff_t>(extra) + 1;
      continue;
    }
    const auto number = leading_number(*word);
    if (!number || number->second != word++->size()) return std::nullopt;
    if (column != Column::other && !(std::isfinite(number->first) && number->first >= 0))
      return std::nullopt;
    values.at(static_cast<size_t>(column)) = number->first;
  }
  LayerTime layer = layer_named(name);
  layer.ms = layer.mean_ms = *values[static_cast<size_t>(Column::mean)];
  layer.median_ms = values[static_cast<size_t>(Column::median)].value_or(0);
  return layer;
}

/// "8601" is 8.6.1, and "100300" is 10.3.0.
std::string dotted_version(string_view digits) {
  const auto number = leading_number(digits);
  if (!number || digits.find('.') != kNowhere || digits.size() > 6) return std::string(digits);
  const auto all = static_cast<int>(number->first);
  return all >= 100000 ? fmt::format("{}.{}.{}", all / 10000, all / 100 % 100, all % 100)
                       : fmt::format("{}.{}.{}", all / 1000, all / 100 % 10, all % 100);
}

class Reader {
 public:
  void read(const LogLine& line) {
    string_view text = line.text;
    if (line.severity == 'E' && first_error_.empty()) first_error_ = text;
    is_trtexec_ |= line.severity != 0 || text.starts_with("&&&& ");
    if (text.starts_with("&&&& ")) return read_banner(text);
    if (text.starts_with("[TRT] ")) text.remove_prefix(6);
    if (text.starts_with("=== ")) return read_heading(text);
    if (std::vector<Column> columns = columns_of(line.text); !columns.empty()) {
      columns_ = std::move(columns);
      return;
    }
    if (!columns_.empty()) {
      if (const std::optional<LayerTime> row = read_row(text, columns_))
        return add_row(*row, line.text);
    }
    if (line.severity != 0 && line.severity != 'I') return;
    read_summary(text);
    read_fact(text, text.size() == line.text.size());
  }

  std::vector<RunProfile> finish() {
    end_run();
    if (!runs_.empty()) return runs_;
    if (!is_trtexec_)
      fail("it is not an engine, a Burnish profile, a trtexec log or trtexec's profile JSON");
    if (!first_error_.empty()) fail("the run failed before it measured anything: {}", first_error_);
    fail(
        "the log has neither a \"GPU Compute\" time nor a profile; paste all of it, from a run "
        "without --skipInference");
  }

 private:
  bool has_results() const { return run_.compute || !run_.layers.empty(); }

  void end_run() {
    if (!run_.layers.empty()) {
      double sum = 0;
      for (const LayerTime& layer : run_.layers) sum += layer.ms;
      // Each row is rounded to four places.
      const double slack = 1e-4 * static_cast<double>(run_.layers.size());
      if (!total_ || std::abs(sum - *total_) > slack + 1e-3 * sum)
        run_.warnings.emplace_back(
            "its profile lacks rows, so some layers will seem added or removed");
    }
    const auto is_same = [&](const RunProfile& other) {
      const auto median = [](const RunProfile& run) {
        return run.compute ? run.compute->median_ms : 0;
      };
      return median(other) == median(run_) && other.flags == run_.flags &&
             std::ranges::equal(other.layers, run_.layers, {}, &LayerTime::ms, &LayerTime::ms);
    };
    if (has_results() && std::ranges::none_of(runs_, is_same)) runs_.push_back(std::move(run_));
    run_ = {};
    rows_.clear();
    columns_.clear();
    total_.reset();
  }

  void set_fact(const std::string& what, string_view value) {
    const auto known = std::ranges::find(run_.facts, what, &Facts::value_type::first);
    if (known == run_.facts.end()) {
      run_.facts.emplace_back(what, value);
    } else {
      known->second = value;
    }
  }

  void read_banner(string_view text) {
    const bool opens = text.starts_with("&&&& RUNNING");
    if (opens) end_run();
    in_options_ = false;
    columns_.clear();
    const size_t hash = text.find(" # ");
    if (!opens && !run_.flags.empty()) return;
    const size_t open = text.substr(0, hash).find('[');
    const size_t mark = text.find(" v", open);
    const size_t close = text.find(']', mark);
    set_fact("Runtime", close == kNowhere
                            ? "TensorRT 7 or earlier"
                            : fmt::format("{} {}", text.substr(open + 1, mark - open - 1),
                                          dotted_version(text.substr(mark + 2, close - mark - 2))));
    for (const string_view word : words_of(hash == kNowhere ? "" : text.substr(hash))) {
      if (word.starts_with("--")) run_.flags.emplace_back(word);
    }
  }

  void read_heading(string_view text) {
    if (text.starts_with("=== Model Options") && has_results()) end_run();
    in_options_ = text.find("Options") != kNowhere || text.find("Device Information") != kNowhere;
    if (text.starts_with("=== Profile"))
      iterations_ = static_cast<size_t>(number_after(text, "(").value_or(0));
  }

  void add_row(const LayerTime& row, const std::string& text) {
    // Scrolling back in a terminal repeats whole blocks of rows.
    if (rows_.contains(text)) return;
    if (total_) {
      const std::vector<Column> columns = columns_;
      end_run();
      columns_ = columns;
    }
    rows_.insert(text);
    run_.layer_iterations = iterations_;
    if (row.name == "Total") {
      total_ = row.ms;
    } else {
      run_.layers.push_back(row);
    }
  }

  void set_compute(double median, std::optional<double> least, std::optional<double> upper) {
    if (run_.compute && run_.compute->median_ms != median) end_run();
    const double spread = std::min(median - least.value_or(0), upper.value_or(2 * median) - median);
    run_.compute = {median, least || upper ? std::max(spread, 0.0) : 0, queries_};
  }

  void read_summary(string_view text) {
    if (text.starts_with("Timing trace has"))
      queries_ = static_cast<size_t>(number_after(text, "has").value_or(0));
    if (text.starts_with("GPU Compute Time: min")) {
      const size_t percentile = text.find("percentile(");
      const auto upper = percentile == kNowhere ? number_after(text, "max")
                                                : number_after(text.substr(percentile), ")");
      if (const auto median = number_after(text, "median"))
        set_compute(*median, number_after(text, "min"), upper);
    }
    // Version 7 gives each figure a line of its own, under a title.
    if (text == "GPU Compute") {
      old_summary_ = " ";
    } else if (!old_summary_.empty() && text.find(" ms") != kNowhere &&
               !text.starts_with("Average")) {
      old_summary_ += fmt::format("{} ", text);
      const auto upper = number_after(old_summary_, "percentile");
      if (const auto median = number_after(old_summary_, "median"))
        set_compute(*median, number_after(old_summary_, "min"),
                    upper ? upper : number_after(old_summary_, "max"));
    } else {
      const auto seconds = number_after(text, "total compute time");
      const auto mean = number_after(old_summary_, "mean");
      if (run_.compute && seconds && mean && *mean > 1e-6)
        run_.compute->iterations =
            static_cast<size_t>(std::min(std::round(1e3 * *seconds / *mean), 1e15));
      old_summary_.clear();
    }
  }

  void read_fact(string_view text, bool is_trtexecs_own) {
    if (text.starts_with("Starting inference") || text.starts_with("Engine built"))
      in_options_ = false;
    const size_t colon = text.find(':');
    if (colon == kNowhere || colon == 0) return;
    const std::string what(text.substr(0, colon));
    const string_view value = trimmed(text.substr(colon + 1));
    if (what == "TensorRT version") {
      in_options_ = false;
      set_fact("Runtime", "TensorRT " + dotted_version(value));
    } else if (what == "Selected Device") {
      set_fact("Device", value);
    } else if (what.starts_with("Producer ") || what == "Opset version" ||
               what.starts_with("Chosen ") ||
               (in_options_ && is_trtexecs_own && !what.starts_with("--"))) {
      if (!value.empty() && what != "Input filename") set_fact(what, value);
    }
  }

  std::vector<RunProfile> runs_;
  RunProfile run_;
  bool is_trtexec_ = false;
  std::string first_error_;
  bool in_options_ = false;
  size_t queries_ = 0;
  std::string old_summary_;
  /// Of the profile that is being read.
  std::vector<Column> columns_;
  std::set<std::string> rows_;
  size_t iterations_ = 0;
  std::optional<double> total_;
};

}  // namespace

std::vector<RunProfile> read_trtexec_log(string_view text) {
  Reader reader;
  for (const LogLine& line : mend_log(text)) reader.read(line);
  return reader.finish();
}

}  // namespace burnish::analysis

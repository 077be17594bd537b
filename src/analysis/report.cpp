// Profiles and diffs as CSV and as a web page.
#include "burnish/report.h"

#include "analysis/embedded.h"
#include "core/fail.h"
#include "core/file.h"

namespace burnish {
namespace {

std::string cell(std::string_view text) {
  // A spreadsheet runs a cell that starts with one of these, even in quotes or after spaces.
  const size_t first = text.find_first_not_of(' ');
  const bool is_formula =
      first != std::string_view::npos &&
      std::string_view("=+-@\t\r\n").find(text[first]) != std::string_view::npos;
  std::string quoted = is_formula ? "\"'" : "\"";
  for (const char c : text) quoted += c == '"' ? "\"\"" : std::string{c};
  return quoted + '"';
}

std::string page(const std::string& json) {
  // Inside a script element, only "<" can end the element or start a comment.
  std::string data;
  for (const char c : json) data += c == '<' ? "\\u003c" : std::string{c};
  return fmt::format(fmt::runtime(analysis::embedded("page.html")),
                     fmt::arg("style", analysis::embedded("page.css")), fmt::arg("data", data),
                     fmt::arg("drawing", analysis::embedded("drawing.js")),
                     fmt::arg("charts", analysis::embedded("charts.js")),
                     fmt::arg("script", analysis::embedded("page.js")));
}

}  // namespace

std::string to_csv(const RunProfile& profile) {
  std::string text = "name,kind,tactic,precision,ms,calls,flops,bytes,floor_ms\r\n";
  for (const LayerTime& layer : profile.layers) {
    text += fmt::format("{},{},{},{},{},{},{},{},{}\r\n", cell(layer.name),
                        cell(layer.is_reformat ? "reformat" : layer.kind), cell(layer.tactic),
                        cell(layer.precision), layer.ms, layer.calls, layer.flops, layer.bytes,
                        layer.floor_ms);
  }
  return text;
}

std::string to_csv(const ProfileDiff& diff) {
  std::string text = "name,status,before_ms,after_ms,change_ms,before_tactic,after_tactic\r\n";
  for (const LayerChange& layer : diff.layers) {
    text += fmt::format("{},{},{},{},{},{},{}\r\n", cell(layer.name), cell(to_string(layer.status)),
                        layer.before_ms, layer.after_ms, layer.after_ms - layer.before_ms,
                        cell(layer.before_tactic), cell(layer.after_tactic));
  }
  return text;
}

std::string to_html(const RunProfile& profile) { return page(to_json(profile)); }
std::string to_html(const ProfileDiff& diff) { return page(to_json(diff)); }

void save_text(const std::filesystem::path& path, std::string_view text) {
  AtomicFile file(path);
  file.append(text);
  file.commit();
}

}  // namespace burnish

#include "analysis/pasted_log.h"

#include <algorithm>
#include <cctype>
#include <utility>

#include "core/text.h"

namespace burnish::analysis {
namespace {

constexpr size_t kNowhere = std::string_view::npos;

struct Physical {
  std::string text;  ///< Without trailing spaces.
  size_t start = 0;  ///< Where its "[I]" or "&&&&" is.
  bool is_tagged = false;
  bool begins_entry = false;
};

std::string without_escapes(std::string_view line) {
  std::string text;
  for (size_t i = 0; i < line.size(); ++i) {
    if (line.substr(i).starts_with("\x1b[")) {
      for (i += 2; i < line.size() && std::isalpha(static_cast<unsigned char>(line[i])) == 0;) ++i;
    } else if (line.substr(i).starts_with("\xC2\xA0")) {
      text += ' ';
      ++i;
    } else {
      text += static_cast<unsigned char>(line[i]) < ' ' ? ' ' : line[i];
    }
  }
  text.erase(text.find_last_not_of(' ') + 1);
  return text;
}

/// The position of the "[I]" of the first prefix such as "[04/30/2021-08:51:33] [I]" from `from`
/// on.
size_t find_tag(std::string_view text, size_t from) {
  for (size_t at = text.find('[', from); at != kNowhere; at = text.find('[', at + 1)) {
    const bool is_tag = at + 2 < text.size() && text[at + 2] == ']' &&
                        std::string_view("IWEVF").find(text[at + 1]) != kNowhere;
    const bool stamped = at >= 5 && text[at - 2] == ']' && text[at - 5] == ':';
    if (is_tag && (stamped || at == text.find_first_not_of(" >"))) return at;
  }
  return kNowhere;
}

/// Whatever comes before a prefix or "&&&&" is a prompt or another tool's stamp.
Physical classify(std::string text) {
  const size_t tag = find_tag(text, 0);
  const size_t start = std::min(tag, text.find("&&&& "));
  return {std::move(text), start == kNowhere ? 0 : start, start != kNowhere && start == tag,
          start != kNowhere};
}

/// How the log was wrapped, if it was.
struct Wrapping {
  size_t width = 0;
  /// Whether lines were cut in the middle of words, as a terminal does, or only at spaces.
  bool cuts_words = true;

  bool continues(const Physical& line, const Physical& previous) const {
    if (line.begins_entry || line.text.empty() || previous.text.size() > width) return false;
    // A terminal may have cut among the spaces between two columns, and those are then lost.
    constexpr size_t kWidestGap = 16;
    const size_t word = trimmed(line.text).substr(0, trimmed(line.text).find(' ')).size();
    return previous.text.size() + std::max(word + 1, kWidestGap) > width;
  }
};

Wrapping find_wrapping(const std::vector<Physical>& lines) {
  Wrapping wrapping;
  for (size_t i = 1; i < lines.size(); ++i) {
    // What follows the closing line is likelier to be a prompt.
    const Physical& previous = lines[i - 1];
    if (previous.begins_entry && !lines[i].begins_entry && !lines[i].text.empty() &&
        (previous.is_tagged || previous.text.find("&&&& RUNNING") != kNowhere))
      wrapping.width = std::max(wrapping.width, previous.text.size());
  }
  // A log that was pieced together may have a few lines that are longer.
  const auto is_longer = [&](const Physical& line) {
    return line.is_tagged && line.text.size() > wrapping.width;
  };
  if (std::ranges::count_if(lines, is_longer) > std::ssize(lines) / 50) return {};
  int full = 0;
  int short_of_it = 0;
  for (size_t i = 1; i < lines.size(); ++i) {
    if (!lines[i - 1].begins_entry || !wrapping.continues(lines[i], lines[i - 1])) continue;
    // Only a terminal leaves a space at the start of a line.
    ++(lines[i - 1].text.size() == wrapping.width || lines[i].text.starts_with(' ') ? full
                                                                                    : short_of_it);
  }
  wrapping.cuts_words = full >= short_of_it;
  return wrapping;
}

std::string single_spaced(std::string_view text) {
  std::string result;
  for (const char c : trimmed(text)) {
    if (c != ' ' || !result.ends_with(' ')) result += c;
  }
  return result;
}

/// There are several if a line break was lost.
void add_entries(std::string_view text, bool is_tagged, std::vector<LogLine>& lines) {
  for (size_t start = 0; start != kNowhere; is_tagged = true) {
    const size_t next = find_tag(text, start + 1);
    const size_t end = next == kNowhere ? text.size() : text.rfind('[', next - 1);
    const size_t message = std::min(start + (is_tagged ? 3 : 0), end);
    LogLine line{is_tagged ? text[start + 1] : '\0',
                 single_spaced(text.substr(message, end - message))};
    if (!line.text.empty() && (lines.empty() || lines.back().text != line.text))
      lines.push_back(std::move(line));
    start = next;
  }
}

}  // namespace

std::vector<LogLine> mend_log(std::string_view text) {
  std::vector<Physical> physical;
  for (const std::string_view line : lines_of(text))
    physical.push_back(classify(without_escapes(line)));
  const Wrapping wrapping = find_wrapping(physical);
  std::vector<LogLine> lines;
  for (size_t i = 0; i < physical.size();) {
    const Physical& first = physical[i];
    std::string joined = first.text.substr(first.start);
    // A table of right-aligned names can leave a line with nothing but its prefix, and blank ones.
    bool is_padded = first.is_tagged && joined.size() == 3 && wrapping.width > 0;
    for (++i; first.begins_entry && i < physical.size() && !physical[i].begins_entry; ++i) {
      const Physical& previous = physical[i - 1];
      if (is_padded && physical[i].text.empty()) continue;
      if (!std::exchange(is_padded, false) && !wrapping.continues(physical[i], previous)) break;
      if (!wrapping.cuts_words || previous.text.size() < wrapping.width) joined += ' ';
      joined += physical[i].text;
    }
    add_entries(joined, first.is_tagged, lines);
  }
  return lines;
}

}  // namespace burnish::analysis

// TensorRT's calibration cache. What it has no place for goes on lines "NAME#low", "NAME#high",
// "NAME#peak7" and "NAME#mean7", which TensorRT takes for tensors that the model lacks.
#include <bit>
#include <charconv>
#include <cmath>

#include "burnish/calibration.h"
#include "core/fail.h"
#include "core/file.h"
#include "core/text.h"

namespace burnish {
namespace {

constexpr std::string_view kBlanks = " \t\r";

template <class Number>
bool parse_whole(std::string_view text, Number& number, int base) {
  const char* end = std::to_address(text.end());
  const auto [stop, error] = std::from_chars(std::to_address(text.begin()), end, number, base);
  return stop == end && error == std::errc{};
}

std::map<std::string, float> read_lines(std::string_view text) {
  std::map<std::string, float> values;
  bool has_header = false;
  const std::vector<std::string_view> lines = lines_of(text);
  for (size_t number = 1; number <= lines.size(); ++number) {
    const std::string_view line = trimmed(lines[number - 1]);
    if (line.empty()) continue;
    if (!has_header) {
      if (!line.starts_with("TRT-")) break;
      has_header = true;
      continue;
    }
    const size_t colon = line.rfind(':');
    std::uint32_t bits = 0;
    // TensorRT leaves out leading zeros, but only a scale of 0 has any.
    const std::string_view digits =
        colon == std::string_view::npos ? "" : trimmed(line.substr(colon + 1));
    if (!parse_whole(digits, bits, 16) || (digits.size() != 8 && bits != 0) ||
        !std::isfinite(std::bit_cast<float>(bits))) {
      fail(
          "line {} is not a name, a colon and the eight hex digits of a finite float; write the "
          "cache again",
          number);
    }
    values[std::string(line.substr(0, colon))] = std::bit_cast<float>(bits);
  }
  if (!has_header) {
    fail(
        "it is not a calibration cache, which starts with a line such as "
        "TRT-8600-EntropyCalibration2; "
        "to calibrate on samples, name their folder");
  }
  if (values.empty()) fail("the calibration cache has no tensor; write it again");
  return values;
}

}  // namespace

Calibration load_calibration(const std::filesystem::path& path) {
  const MappedFile file(path);
  return with_location(path.string(), [&] {
    const std::map<std::string, float> values = read_lines(decode_text(file.bytes()));
    Calibration calibration;
    for (const auto& [name, value] : values) {
      const size_t hash = name.rfind('#');
      const std::string owner = name.substr(0, hash);
      const std::string field =
          owner != name && values.contains(owner) ? name.substr(hash + 1) : "";
      const bool is_mean = field.starts_with("mean");
      size_t channel = 0;
      if (field == "low" || field == "high") {
        (field == "low" ? calibration[owner].low : calibration[owner].high) = value;
      } else if (value < 0 && !is_mean) {
        fail("the scale of \"{}\" is negative; write the cache again", name);
      } else if ((is_mean || field.starts_with("peak")) &&
                 parse_whole(field.substr(4), channel, 10) && channel < values.size()) {
        std::vector<float>& each = is_mean ? calibration[owner].means : calibration[owner].channels;
        each.resize(std::max(each.size(), channel + 1));
        each[channel] = value;
      } else {
        calibration[name].scale = value;
      }
    }
    return calibration;
  });
}

void save_calibration(const std::filesystem::path& path, const Calibration& calibration) {
  std::string text = "TRT-8600-EntropyCalibration2\n";
  const auto add = [&](const std::string& name, float value) {
    text += fmt::format("{}: {:08x}\n", name, std::bit_cast<std::uint32_t>(value));
  };
  for (const auto& [name, range] : calibration) {
    if (name.find_first_of("\r\n") != std::string::npos || trimmed(name) != name)
      fail("a calibration cache cannot hold the name \"{}\"; rename that tensor", name);
    add(name, range.scale);
    if (range.low) add(name + "#low", *range.low);
    if (range.high) add(name + "#high", *range.high);
    for (size_t i = 0; i < range.channels.size(); ++i)
      add(fmt::format("{}#peak{}", name, i), range.channels[i]);
    for (size_t i = 0; i < range.means.size(); ++i)
      add(fmt::format("{}#mean{}", name, i), range.means[i]);
  }
  AtomicFile file(path);
  file.append(text);
  file.commit();
}

}  // namespace burnish

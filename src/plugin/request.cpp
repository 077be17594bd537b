#include "plugin/request.h"

#include <charconv>

#include "core/fail.h"
#include "core/overloaded.h"
#include "core/text.h"

namespace burnish::plugin {
namespace {

[[noreturn]] void fail_damaged() {
  fail("the record of a plugin operator is damaged; build the engine again");
}

bool is_plain(char c) {
  return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9') || c == '_' ||
         c == '.' || c == '-';
}

std::string escape(std::string_view text) {
  std::string escaped;
  for (const char c : text) {
    escaped += is_plain(c) ? std::string{c} : fmt::format("%{:02x}", static_cast<unsigned char>(c));
  }
  return escaped;
}

std::string unescape(std::string_view escaped) {
  std::string text;
  for (size_t i = 0; i < escaped.size(); ++i) {
    auto byte = static_cast<unsigned char>(escaped[i]);
    if (byte == '%') {
      if (escaped.size() - i < 3) fail_damaged();
      const char* end = escaped.data() + i + 3;
      if (std::from_chars(end - 2, end, byte, 16).ptr != end) fail_damaged();
      i += 2;
    }
    text += static_cast<char>(byte);
  }
  return text;
}

template <class T>
std::string encode_numbers(std::string kind, const std::vector<T>& numbers) {
  for (const T number : numbers) kind += fmt::format(":{}", number);
  return kind;
}

template <class T>
std::vector<T> decode_numbers(const std::vector<std::string_view>& fields,
                              T (*parse)(std::string_view)) {
  std::vector<T> numbers;
  for (size_t i = 2; i < fields.size(); ++i) numbers.push_back(parse(fields[i]));
  return numbers;
}

Attribute decode_attribute(const std::vector<std::string_view>& fields) {
  if (fields.size() < 2) fail_damaged();
  if (fields[1] == "i") return decode_numbers(fields, parse_integer);
  if (fields[1] == "r") return decode_numbers(fields, parse_real);
  if (fields[1] != "t") {
    fail<UnsupportedError>("a plugin's attribute is of an unknown kind; upgrade Burnish");
  }
  return fields.size() > 2 ? unescape(fields[2]) : "";
}

}  // namespace

std::string encode(const Request& request) {
  const Overloaded value_text{
      [](const std::vector<std::int64_t>& values) { return encode_numbers("i", values); },
      [](const std::vector<double>& values) { return encode_numbers("r", values); },
      [](const std::string& value) { return "t:" + escape(value); }};
  std::string text =
      fmt::format("{}:{}:{}", escape(request.plugin), request.version, request.output_count);
  for (const auto& [name, value] : request.attributes) {
    text += fmt::format(";{}:{}", escape(name), std::visit(value_text, value));
  }
  return text;
}

Request decode(std::string_view text) {
  const std::vector<std::string_view> parts = split(text, ';');
  const std::vector<std::string_view> head = split(parts.empty() ? "" : parts.front(), ':');
  if (head.size() != 3) fail_damaged();
  Request request{unescape(head[0]), static_cast<int>(parse_integer(head[1])),
                  static_cast<size_t>(parse_integer(head[2]))};
  for (size_t i = 1; i < parts.size(); ++i) {
    const std::vector<std::string_view> fields = split(parts[i], ':');
    Attribute value = decode_attribute(fields);
    request.attributes[unescape(fields[0])] = std::move(value);
  }
  return request;
}

}  // namespace burnish::plugin

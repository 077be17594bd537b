// Recognising the files that people pass by mistake.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace burnish {

constexpr std::string_view kEngineMagic{"BURNISH\x01", 8};
constexpr std::string_view kTimingCacheMagic{"BURNISH\x02", 8};

/// What the bytes are and what to do about it, if they are a known kind other than ONNX.
std::optional<std::string> explain_file_kind(std::string_view bytes);

}  // namespace burnish

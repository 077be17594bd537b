// Throwing with a formatted message.
#pragma once

#include <fmt/format.h>

#include <string>
#include <utility>

#include "burnish/error.h"

namespace burnish {

template <class Exception = InputError, class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> message, Args&&... args) {
  throw Exception(fmt::format(message, std::forward<Args>(args)...));
}

/// Runs `work`, and puts `where` in front of the message of any InputError that it throws.
template <class Work>
decltype(auto) with_location(const std::string& where, Work&& work) {
  try {
    return std::forward<Work>(work)();
  } catch (const UnsupportedError& error) {
    throw UnsupportedError(where + ": " + error.what());
  } catch (const InputError& error) {
    throw InputError(where + ": " + error.what());
  }
}

}  // namespace burnish

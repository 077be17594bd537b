#pragma once

#include <stdexcept>

#include "burnish/export.h"

namespace burnish {

/// The base of every error that Burnish raises. A message names the cause and the remedy.
class BURNISH_API Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A file, tensor or option that the caller gave cannot be used.
class BURNISH_API InputError : public Error {
 public:
  using Error::Error;
};

/// The model is valid but uses something that Burnish does not implement.
class BURNISH_API UnsupportedError : public InputError {
 public:
  using InputError::InputError;
};

/// The device or one of its libraries is missing or has failed.
class BURNISH_API DeviceError : public Error {
 public:
  using Error::Error;
};

/// The device has too little free memory.
class BURNISH_API OutOfMemoryError : public DeviceError {
 public:
  using DeviceError::DeviceError;
};

}  // namespace burnish

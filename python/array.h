#pragma once

#include <nanobind/nanobind.h>

#include <memory>

#include "burnish/tensor.h"

namespace burnish::python {

/// A tensor as it crosses between Python and the library.
struct Array {
  TensorView view;
  std::shared_ptr<const void> owner;  ///< Null if the Python caller keeps the memory alive.
  bool read_only = false;
};

void define_array(nanobind::module_& module);

}  // namespace burnish::python

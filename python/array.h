#pragma once

#include <nanobind/nanobind.h>

#include <map>
#include <memory>
#include <string>

#include "burnish/tensor.h"

namespace burnish::python {

/// A tensor as it crosses between Python and the library.
struct Array {
  TensorView view;
  std::shared_ptr<const void> owner;  ///< Null if the Python caller keeps the memory alive.
  bool read_only = false;
};

using Arrays = std::map<std::string, Array>;
/// Arrays that Python holds, which can be passed without the GIL.
using HeldArrays = std::map<std::string, const Array*>;

inline std::map<std::string, TensorView> views_of(const HeldArrays& arrays) {
  std::map<std::string, TensorView> views;
  for (const auto& [name, array] : arrays) views[name] = array->view;
  return views;
}

void define_array(nanobind::module_& module);

}  // namespace burnish::python

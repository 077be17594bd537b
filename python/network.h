#pragma once

#include <nanobind/nanobind.h>

namespace burnish::python {

/// Binds Network, and the functions that add and list operators.
void define_network(nanobind::module_& module);

}  // namespace burnish::python

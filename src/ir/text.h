// The text form of attributes and graphs:
//
//   x = input f32[n,3]
//   w = constant f32[3,2] values=[1,2,3,4,5,6]
//   y = matmul x w
//   z = relu y
//   return z
#pragma once

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "ir/graph.h"

namespace burnish::ir {

using Attributes = std::vector<std::pair<std::string, std::string>>;
using SymbolLookup = std::function<Dim(const std::string&)>;

/// Every attribute, as text that reads back exactly.
Attributes attributes_of(Op op);
/// Attributes that are left out keep their defaults. A Constant still needs its weight.
Op make_op(std::string_view name, const Attributes& attributes, const SymbolLookup& symbols);

/// Values are numbered in order, so two graphs of one structure print alike.
std::string to_string(const Graph& graph);
/// A constant without `values` gets seeded random ones. Text after `#` is the node's source name.
Graph parse_graph(std::string_view text);

}  // namespace burnish::ir

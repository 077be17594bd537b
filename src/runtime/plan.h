// What a run does: stretches of kernels, and the decisions that the host makes between them.
#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "ir/graph.h"
#include "plugin/registry.h"

namespace burnish::runtime {

/// Holds a dense tensor that outlives a stretch of kernels.
using Register = std::size_t;
using Registers = std::vector<Register>;

/// Runs one of the variant's segments.
struct Launch {
  std::size_t segment = 0;
  Registers inputs;
  Registers outputs;
  /// By output: the position of the input in whose memory the segment leaves it, or -1.
  std::vector<int> in_place;
};

/// A size and the node that it belongs to.
struct NamedSize {
  Dim symbol;
  std::string origin;
};

/// Copies int64 scalars to the host and sets symbols to them, with one wait for all.
struct Read {
  Registers scalars;
  std::vector<NamedSize> sizes;
};

/// Sets a symbol from a few small nodes that read other sizes but no data, and so needs no wait.
struct Compute {
  std::vector<ir::Node> nodes;  ///< The last gives the value.
  Dims symbols;                 ///< Those that the nodes mention.
  NamedSize size;
};

struct Check {
  std::vector<ir::Constraint> constraints;
};

/// Puts the next nonce on the device.
struct Draw {
  Register output = 0;
};

struct Release {
  Registers registers;
};

/// Takes one result of a branch, a loop or a plugin.
struct Yield {
  ir::Result result;
  Register output = 0;
};

struct Sequence;

/// What If, Loop and Custom nodes have in common.
struct Invocation {
  Registers operands;
  std::vector<Yield> yields;
  std::string origin;
};

struct Branch : Invocation {
  Dim condition;
  std::array<std::shared_ptr<const Sequence>, 2> bodies;
};

struct Repeat : Invocation {
  Dim trips;
  std::size_t carried = 0;
  Dims open;
  /// Whether the body's last output says whether to go on. The others are as in ir::Loop.
  bool conditional = false;
  std::shared_ptr<const Sequence> body;
  std::vector<ir::Type> carried_types;
  std::vector<DType> stacked_types;
  /// The next carried values, then the stacks.
  Registers results;
};

struct CallPlugin : Invocation {
  plugin::Implementation implementation;
  std::vector<DType> operand_types;
  std::vector<ir::Type> result_types;
  Registers results;
};

using Action =
    std::variant<Launch, Read, Compute, Check, Draw, Release, Branch, Repeat, CallPlugin>;

/// A graph's actions, in order. They release every register of theirs but the outputs.
struct Sequence {
  Registers inputs;
  std::vector<Action> actions;
  Registers outputs;
};

struct Plan {
  /// These two need the input shapes alone, so they are done once for each set of those.
  std::vector<Compute> computes;
  Check check;
  Sequence sequence;
  std::size_t register_count = 0;
  /// The first node that needs the host in the middle of a run.
  std::optional<std::string> host_step;
};

/// Throws InputError if the value is outside the symbol's range.
void set_size(const NamedSize& size, int64_t value, Sizes& sizes);
int64_t compute_size(const Compute& compute, const Sizes& sizes);
void check_sizes(const Check& check, const Sizes& sizes);

}  // namespace burnish::runtime

// Builds Ifs and Loops from plain functions, and works out the shapes of their results.
#pragma once

#include <functional>
#include <optional>
#include <unordered_map>

#include "ir/builder.h"

namespace burnish::ir {

/// Makes a value of the graph around a body usable inside it.
using Capture = std::function<Value(Value)>;

/// A body being built.
class BodyBuilder {
 public:
  explicit BodyBuilder(const Builder& outer) : inner_(outer.nested()) {}
  BodyBuilder(const BodyBuilder&) = delete;
  BodyBuilder& operator=(const BodyBuilder&) = delete;

  Builder& builder() { return inner_; }
  /// Constants and sizes are made again, so that they fold and weights get packed. Anything else
  /// becomes an input, after those that the body already has.
  Value capture(Value outer);
  Capture capturer() {
    return [this](Value outer) { return capture(outer); };
  }

  struct Finished {
    Graph graph;
    Values captured;  ///< The operands for the graph's last inputs.
  };
  Finished finish(const Values& outputs);

 private:
  Builder inner_;
  std::unordered_map<NodeId, Value> inside_;
  Values captured_;
};

/// The one element of a boolean tensor as 0 or 1. Only one that depends on data costs a sync.
Dim condition_of(Value flag);

/// Whether data, and not the inputs' shapes alone, decides the size.
bool depends_on_data(Dim size);

/// `condition` is 0 or 1. The bodies' outputs must pair up in type and rank.
Values build_if(Builder& builder, Dim condition, BodyBuilder::Finished yes,
                BodyBuilder::Finished no);

/// One trip of a loop. Values from outside must pass through `capture`.
struct Trip {
  Builder& builder;
  Capture capture;
  Value number;  ///< An int64 scalar that counts from 0.
  Values carried;
};

struct TripResult {
  Values carried;  ///< They may change in shape, but not in type or rank.
  Values stacked;
  std::optional<Value> go_on;  ///< Left out, the loop makes all its trips and needs no sync.
};

using LoopStep = std::function<TripResult(const Trip&)>;

/// Gives the last carried values, then each stacked value along a new first axis. `step` is called
/// several times, to find which values and sizes change. A loop that is known to make at most
/// `unroll_up_to` trips is written out.
Values build_loop(Builder& builder, Dim trips, const Values& initial, const LoopStep& step,
                  int64_t unroll_up_to = 1);

/// x[position] along an axis, which is dropped. The position is an integer scalar.
Value element_at(Value x, Value position, int64_t axis = 0);
/// Joins values of one shape along a new axis.
Value stack(const Values& parts, int64_t axis = 0);

}  // namespace burnish::ir

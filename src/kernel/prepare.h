// The rewrites that bring a portable graph to the form that fusion reads.
#pragma once

#include "ir/builder.h"
#include "kernel/lower.h"

namespace burnish::kernel {

/// Spells out Quantize and Dequantize. A product of dequantized operands multiplies their codes, or
/// unpacks its weights, where the target can.
ir::Graph lower_quantization(ir::Graph graph, const Target& target);

/// Moves the factor by which a value is scaled before it saturates into the constants that made it.
ir::Graph fold_output_scales(const ir::Graph& graph);

/// Does the scale, bias and activation after a group norm while the channels are still split into
/// groups, where they fuse with it. A norm with very large groups is spread over several kernels.
ir::Graph arrange_group_norms(ir::Graph graph);

/// Spells out the tiny products after a global mean, as in squeeze-and-excite, as reductions, which
/// can share a kernel with their neighbours.
ir::Graph reduce_pooled_products(ir::Graph graph);

/// Rewrites the mean and the scaling of one large image's channels, so that no core reads the lines
/// that another wrote, and the image is not written again.
ir::Graph localize_excitations(ir::Graph graph);

/// The same value, which its readers load and never compute again.
inline ir::Value stored(ir::Value x) { return x.builder->emit(ir::Stage{}, {x}); }

/// Where a concat of products is only combined with constants, as a class token and patches are
/// with their positions, does that to each operand. The products then write the result themselves.
ir::Graph spread_maps_over_concats(ir::Graph graph);

/// Spells out the composites, and the anchors that tensor cores do not serve. A stem keeps its
/// pool.
ir::Graph decompose(const ir::Graph& graph, const Target& target);

/// Makes the channels of each convolution that is no stem a whole number of 16-byte vectors.
ir::Graph pad_channels(const ir::Graph& graph, const Target& target);

/// Gives matrix products one batch axis, and puts a Stage before each anchor operand and output.
/// An output still overwrites its input only if scatters write it in place.
ir::Graph add_stages(ir::Graph graph, const Target& target);

}  // namespace burnish::kernel

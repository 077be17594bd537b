// Joins the tables of the operator families. Each is defined in the file of its name.
#include "ops/onnx_node.h"

namespace burnish::ops {

OperatorTable attention_operators();
OperatorTable conversion_operators();
OperatorTable convolution_operators();
OperatorTable einsum_operators();
OperatorTable elementwise_operators();
OperatorTable fused_layers_operators();
OperatorTable indexing_operators();
OperatorTable linear_operators();
OperatorTable microsoft_attention_operators();
OperatorTable ngrams_operators();
OperatorTable normalization_operators();
OperatorTable packing_operators();
OperatorTable pooling_operators();
OperatorTable quantization_operators();
OperatorTable random_operators();
OperatorTable recurrent_operators();
OperatorTable reduction_operators();
OperatorTable resize_operators();
OperatorTable sampling_operators();
OperatorTable scatter_operators();
OperatorTable selection_operators();
OperatorTable shape_operators();
OperatorTable signal_operators();
OperatorTable stepwise_operators();

const OperatorTable& operator_table() {
  static const OperatorTable table = [] {
    OperatorTable all;
    all.merge(attention_operators());
    all.merge(conversion_operators());
    all.merge(convolution_operators());
    all.merge(einsum_operators());
    all.merge(elementwise_operators());
    all.merge(fused_layers_operators());
    all.merge(indexing_operators());
    all.merge(linear_operators());
    all.merge(microsoft_attention_operators());
    all.merge(ngrams_operators());
    all.merge(normalization_operators());
    all.merge(packing_operators());
    all.merge(pooling_operators());
    all.merge(quantization_operators());
    all.merge(random_operators());
    all.merge(recurrent_operators());
    all.merge(reduction_operators());
    all.merge(resize_operators());
    all.merge(sampling_operators());
    all.merge(scatter_operators());
    all.merge(selection_operators());
    all.merge(shape_operators());
    all.merge(signal_operators());
    all.merge(stepwise_operators());
    return all;
  }();
  return table;
}

}  // namespace burnish::ops

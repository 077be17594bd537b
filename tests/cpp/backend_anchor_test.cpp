// Matrix products, convolutions and attention against the reference evaluator.
#include <algorithm>
#include <cfloat>

#include "backend_suite.h"
#include "core/tensor.h"

namespace burnish::testing::backend_anchor_cases {
namespace {

std::string dense_layer(const std::string& type, const std::string& rows, int depth, int columns,
                        const std::string& attributes = "") {
  return fmt::format(R"(
    x = input {0}[{1},{2}]
    w = constant {0}[{2},{3}]
    b = constant {0}[1,{3}]
    p = matmul x w {4}
    s = add p b
    y = relu s
    return y)",
                     type, rows, depth, columns, attributes);
}

TEST_P(Backends, MatMulInEachType) {
  for (const char* type : {"f32", "f16", "bf16"}) check(dense_layer(type, "37", 40, 24));
  check(dense_layer("f32", "37", 40, 24, "tf32=true"));
}

TEST_P(Backends, MatMulWithOddSizes) {
  check(dense_layer("f16", "5", 13, 7));
  for (const char* type : {"f32", "f16"}) {
    check_on_hardware(dense_layer(type, "1", 1, 1));
    check_on_hardware(dense_layer(type, "1", 520, 100));
    check_on_hardware(dense_layer(type, "263", 3, 131));
    check_on_hardware(dense_layer(type, "29", 1100, 65));
    check_on_hardware(dense_layer(type, "31", 70, 601));
  }
}

TEST_P(Backends, MatMulWithSymbolicRows) {
  check(dense_layer("f32", "n", 16, 24), {{"n", 7}});
  for (const int n : {1, 2, 3, 4, 5, 6, 25, 440}) {
    check_on_hardware(dense_layer("f32", "n", 16, 24), {{"n", n}});
  }
  check_on_hardware(dense_layer("f16", "n", 64, 136), {{"n", 150}});
}

TEST_P(Backends, BatchedMatMulOfTwoInputs) {
  constexpr const char* kGraph = R"(
    a = input {0}[b,3,m,k]
    c = input {0}[b,3,n,k]
    t = transpose c perm=[0,1,3,2]
    y = matmul a t
    return y)";
  check(fmt::format(kGraph, "f32"), {{"b", 2}, {"m", 9}, {"n", 11}, {"k", 5}});
  check_on_hardware(fmt::format(kGraph, "f16"), {{"b", 2}, {"m", 33}, {"n", 70}, {"k", 19}});
  check_on_hardware(R"(
    a = input bf16[4,20,32]
    b = input bf16[4,32,72]
    y = matmul a b
    return y)");
}

TEST_P(Backends, MatMulWithTransposedAndBatchedWeights) {
  check_on_hardware(R"(
    x = input f32[3,10,24]
    w = constant f32[3,70,24]
    t = transpose w perm=[0,2,1]
    y = matmul x t
    return y)");
  check(R"(
    w = constant f32[12,8]
    x = input f32[8,n]
    y = matmul w x
    return y)",
        {{"n", 21}});
}

TEST_P(Backends, MatMulOfSlicesOfOneWeight) {
  check(R"(
    x = input f32[6,8]
    w = constant f32[8,32]
    l = slice w start=[0,0] step=[1,1] shape=[8,16]
    r = slice w start=[0,16] step=[1,1] shape=[8,16]
    p = matmul x l
    q = matmul x r
    y = mul p q
    return y)");
}

TEST_P(Backends, MatMulEpilogueSplitsHeads) {
  check(R"(
    x = input f16[b,s,32]
    w = constant f16[32,48]
    r = input f16[b,s,48]
    p = matmul x w
    a = add p r
    e = erf a
    g = mul a e
    h = reshape g shape=[b,s,4,12]
    y = transpose h perm=[0,2,1,3]
    return y)",
        {{"b", 2}, {"s", 7}});
}

TEST_P(Backends, MatMulOfIntegersAndDoubles) {
  for (const char* type : {"i32", "f64"}) {
    check(fmt::format("a = input {0}[5,7]\nb = input {0}[7,3]\ny = matmul a b\nreturn y", type));
  }
}

TEST_P(Backends, MatMulWithNothingToSumGivesZeros) {
  check("a = input f32[3,0]\nb = input f32[0,5]\ny = matmul a b\nreturn y");
}

struct Convolution {
  std::string type = "f32";
  std::string input;
  int filters = 8;
  int depth = 8;
  Shape size{3, 3};
  int64_t step = 1;
  int64_t dilation = 1;
  int64_t before = 1;
  int64_t after = 1;
  int groups = 1;
  bool tf32 = false;

  std::string text() const {
    const auto each = [&](int64_t value) {
      return fmt::format("{}", fmt::join(Shape(size.size(), value), ","));
    };
    return fmt::format(R"(
      x = input {0}[{1}]
      w = constant {0}[{2},{3},{4}]
      b = constant {0}[1,{2},{5}]
      c = conv x w size=[{4}] step=[{6}] dilation=[{7}] before=[{8}] after=[{9}] groups={10} tf32={11}
      s = add c b
      y = relu s
      return y)",
                       type, input, filters, depth, fmt::format("{}", fmt::join(size, ",")),
                       each(1), each(step), each(dilation), each(before), each(after), groups,
                       tf32);
  }
};

TEST_P(Backends, ConvInEachType) {
  for (const char* type : {"f32", "f16"})
    check(Convolution{.type = type, .input = "2,8,6,5"}.text());
  check_on_hardware(Convolution{.type = "bf16", .input = "2,8,6,5"}.text());
  check_on_hardware(Convolution{.input = "2,8,6,5", .tf32 = true}.text());
}

TEST_P(Backends, ConvInOneAndThreeDimensions) {
  check(Convolution{.input = "2,8,19", .size = {5}, .step = 2, .before = 2}.text());
  check(Convolution{.type = "f16", .input = "1,8,4,5,3", .size = {3, 2, 3}}.text());
  check_on_hardware(Convolution{.type = "f16", .input = "2,8,19", .size = {5}}.text());
  check_on_hardware(Convolution{.input = "2,8,4,5,6", .size = {3, 3, 3}, .step = 2}.text());
}

TEST_P(Backends, ConvWithStrideDilationAndUnevenPadding) {
  check(Convolution{
      .type = "f16", .input = "1,8,11,9", .step = 2, .dilation = 2, .before = 3, .after = 0}
            .text());
  for (const char* type : {"f32", "f16"}) {
    check_on_hardware(Convolution{
        .type = type, .input = "2,8,9,9", .size = {1, 1}, .step = 2, .before = 0, .after = 0}
                          .text());
    check_on_hardware(
        Convolution{.type = type, .input = "2,8,9,9", .size = {1, 1}, .before = 0, .after = 0}
            .text());
    check_on_hardware(
        Convolution{.type = type, .input = "1,8,3,4", .size = {1, 1}, .before = 2}.text());
    check_on_hardware(
        Convolution{.type = type, .input = "1,8,7,8", .size = {1, 7}, .before = 3, .after = 3}
            .text());
  }
}

TEST_P(Backends, ConvWithFewOrOddChannels) {
  check(Convolution{.type = "f16",
                    .input = "1,3,12,12",
                    .depth = 3,
                    .size = {7, 7},
                    .step = 2,
                    .before = 3,
                    .after = 3}
            .text());
  for (const char* type : {"f32", "f16"}) {
    check_on_hardware(Convolution{.type = type,
                                  .input = "2,3,34,30",
                                  .filters = 24,
                                  .depth = 3,
                                  .size = {7, 7},
                                  .step = 2,
                                  .before = 3,
                                  .after = 3}
                          .text());
    check_on_hardware(Convolution{.type = type,
                                  .input = "2,3,16,16",
                                  .filters = 20,
                                  .depth = 3,
                                  .size = {4, 4},
                                  .step = 4,
                                  .before = 0,
                                  .after = 0}
                          .text());
    check_on_hardware(
        Convolution{.type = type, .input = "1,13,7,6", .filters = 67, .depth = 13}.text());
    check_on_hardware(
        Convolution{.type = type, .input = "3,1,8,8", .filters = 1, .depth = 1}.text());
  }
}

TEST_P(Backends, ConvWithManyChannels) {
  if (is_emulated()) GTEST_SKIP() << "too large to emulate";
  for (const char* type : {"f32", "f16"}) {
    check(Convolution{.type = type, .input = "1,128,7,7", .filters = 72, .depth = 128}.text());
    check(Convolution{.type = type, .input = "2,64,13,10", .filters = 64, .depth = 64}.text());
    check(Convolution{.type = type, .input = "1,520,3,3", .depth = 520, .size = {2, 2}}.text());
  }
}

TEST_P(Backends, GroupedAndDepthwiseConv) {
  check(Convolution{.input = "2,12,5,5", .filters = 9, .depth = 4, .groups = 3}.text());
  check(Convolution{.type = "f16", .input = "1,8,7,6", .depth = 1, .step = 2, .groups = 8}.text());
  check_on_hardware(
      Convolution{.type = "f16", .input = "2,32,5,5", .filters = 64, .depth = 16, .groups = 2}
          .text());
  check_on_hardware(Convolution{.input = "2,37,9,11",
                                .filters = 37,
                                .depth = 1,
                                .size = {5, 5},
                                .before = 2,
                                .after = 2,
                                .groups = 37}
                        .text());
  check_on_hardware(Convolution{.input = "1,6,7,7", .filters = 12, .depth = 1, .groups = 6}.text());
}

TEST_P(Backends, ConvWithSymbolicSizes) {
  check(Convolution{.input = "n,8,h,w", .step = 2}.text(), {{"n", 2}, {"h", 7}, {"w", 4}});
  check_on_hardware(Convolution{.type = "f16", .input = "n,8,h,w"}.text(),
                    {{"n", 3}, {"h", 1}, {"w", 90}});
}

TEST_P(Backends, ResidualBlockEndsInAConcat) {
  check(R"(
    x = input f32[n,8,6,6]
    u = constant f32[8,8,1,1]
    v = constant f32[8,8,3,3]
    a = conv x u size=[1,1] step=[1,1] dilation=[1,1] before=[0,0] after=[0,0]
    r = relu a
    b = conv r v size=[3,3] step=[1,1] dilation=[1,1] before=[1,1] after=[1,1]
    s = add b r
    c = concat r s axis=1
    y = reduce c kind=mean axes=[2,3]
    return y s)",
        {{"n", 2}});
}

TEST_P(Backends, ConvWithWeightsThatAreAnInput) {
  check(R"(
    x = input f32[1,5,6,6]
    w = input f32[7,5,3,3]
    y = conv x w size=[3,3] step=[1,1] dilation=[1,1] before=[1,1] after=[1,1]
    return y)");
}

struct Attention {
  std::string type = "f32";
  int heads = 2;
  int key_heads = 2;
  std::string queries = "9";
  std::string keys = "11";
  int width = 16;
  int value_width = 16;
  std::string bias;
  bool zero_masked_rows = false;

  std::string text() const {
    return fmt::format(R"(
      q = input {0}[2,{1},{3},{5}]
      k = input {0}[2,{2},{4},{5}]
      v = input {0}[2,{2},{4},{6}]
      {7}
      y = attention q k v {8} scale=0.7 zero_masked_rows={9}
      return y)",
                       type, heads, key_heads, queries, keys, width, value_width,
                       bias.empty() ? "" : "b = input " + bias, bias.empty() ? "" : "b",
                       zero_masked_rows);
  }
};

TEST_P(Backends, AttentionInEachType) {
  for (const char* type : {"f32", "f16"}) check(Attention{.type = type}.text());
  check_on_hardware(Attention{.type = "bf16"}.text());
}

TEST_P(Backends, AttentionWithOddLengthsAndWidths) {
  check(
      Attention{.type = "f16", .queries = "3", .keys = "70", .width = 5, .value_width = 7}.text());
  for (const char* type : {"f32", "f16"}) {
    check_on_hardware(Attention{.type = type, .queries = "1", .keys = "1"}.text());
    check_on_hardware(
        Attention{.type = type, .queries = "67", .keys = "131", .width = 64, .value_width = 64}
            .text());
    check_on_hardware(
        Attention{.type = type, .queries = "26", .width = 40, .value_width = 72}.text());
    check_on_hardware(Attention{.type = type, .width = 128, .value_width = 128}.text());
  }
}

TEST_P(Backends, AttentionWithGroupedHeadsAndSymbolicLengths) {
  check(Attention{.type = "f16", .heads = 6, .queries = "s", .keys = "t", .bias = "f32[2,1,1,t]"}
            .text(),
        {{"s", 5}, {"t", 19}});
  check_on_hardware(Attention{.heads = 3, .key_heads = 1, .queries = "s", .keys = "s"}.text(),
                    {{"s", 30}});
}

TEST_P(Backends, AnchorsWhoseDepthIsZeroOnlyAtRunTime) {
  for (const char* type : {"f32", "f16"}) {
    check(Attention{.type = type, .keys = "_n0", .bias = "f32[2,1,1,_n0]"}.text(), {{"_n0", 0}});
    check(fmt::format(R"(
      a = input {0}[5,_n0]
      b = input {0}[_n0,8]
      c = input {0}[5,8]
      p = matmul a b
      y = add p c
      return y)",
                      type),
          {{"_n0", 0}});
  }
}

TEST_P(Backends, AttentionBiasBroadcasts) {
  check(Attention{.type = "f16", .bias = "f16[1,2,9,11]"}.text());
  for (const char* bias : {"f32[2,2,9,11]", "f32[1,1,9,1]", "f16[2,1,1,11]", "bf16[1,2,9,1]"}) {
    check_on_hardware(Attention{.bias = bias}.text());
  }
}

TEST_P(Backends, AttentionWithMaskedKeysAndRows) {
  constexpr int64_t kKeys = 80;
  for (const char* type : {"f32", "f16"}) {
    for (const bool zero_masked_rows : {false, true}) {
      const ir::Graph graph = ir::parse_graph(Attention{
          .type = type, .keys = "80", .bias = "f32[2,1,9,80]", .zero_masked_rows = zero_masked_rows}
                                                  .text());
      for (const float masked : {-INFINITY, -FLT_MAX}) {
        const std::vector<Tensor> inputs = random_inputs(graph, {});
        auto* bias = inputs[3].data<float>();
        // Rows lose their last keys, their first keys, or all of them.
        for (int64_t row = 0; row < 18; ++row) {
          const int64_t count = row % 4 == 3 ? kKeys : 4 * row + 5;
          std::fill_n(bias + row * kKeys + (row % 2 == 0 ? kKeys - count : 0), count, masked);
        }
        check_on(graph, inputs);
      }
    }
  }
}

TEST_P(Backends, AttentionReadsSlicesOfOneProjection) {
  check(R"(
    x = input f16[b,s,16]
    w = constant f16[16,96]
    p = matmul x w
    h = reshape p shape=[b,s,6,16]
    t = transpose h perm=[0,2,1,3]
    q = slice t start=[0,0,0,0] step=[1,1,1,1] shape=[b,2,s,16]
    k = slice t start=[0,2,0,0] step=[1,1,1,1] shape=[b,2,s,16]
    v = slice t start=[0,4,0,0] step=[1,1,1,1] shape=[b,2,s,16]
    a = attention q k v scale=0.1
    u = transpose a perm=[0,2,1,3]
    y = reshape u shape=[b,s,32]
    return y)",
        {{"b", 2}, {"s", 13}});
}

}  // namespace
}  // namespace burnish::testing::backend_anchor_cases

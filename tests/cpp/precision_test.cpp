#include <gmock/gmock.h>

#include "burnish/error.h"
#include "ir/text.h"
#include "pass_harness.h"
#include "passes/passes.h"

namespace burnish::passes::precision_cases {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

constexpr double kHalfTolerance = 3e-3;

Pass assign(const PrecisionPolicy& policy, const Reporter& reporter = {}) {
  return [=](const ir::Graph& given) { return assign_precision(given, policy, reporter); };
}

std::string in_fp16(std::string_view text) {
  return after(assign({Precision::fp16}), text, kHalfTolerance);
}

constexpr const char* kTwoLayers = R"(
    x = input f32[n,10]
    w = constant f32[10,10]
    bias = constant f32[1,10]
    scale = constant f32[1,10]
    w2 = constant f32[10,10]
    a = matmul x w # /body/MatMul
    b = add a bias # /body/Add
    c = norm b axes=[1] epsilon=1e-12
    d = mul c scale
    y = matmul d w2 # /head/MatMul
    return y)";

/// The type in which the last node that stands for `name` is stored, after the pass.
std::string type_of(const std::string& name, std::string_view text,
                    const PrecisionPolicy& policy = {Precision::fp16}) {
  const ir::Graph result = assign_precision(ir::parse_graph(text), policy, {});
  std::string type = "absent";
  for (const ir::Node& node : result.nodes) {
    for (const auto source : node.sources) {
      if (result.source_names[source] == name && !node.is(ir::Fn::cast)) {
        type = short_name(node.type.dtype);
      }
    }
  }
  return type;
}

/// The type of `y`, which `lines` compute from the float16 value `h`.
std::string type_after_layer(const std::string& lines) {
  const std::string text =
      "x = input f32[n,10]\nw = constant f32[10,10]\na = matmul x w\nh = tanh a\n" + lines +
      "\nreturn y";
  in_fp16(text);
  return type_of("y", text);
}

TEST(AssignPrecision, CastsOnlyAtTheEndsAndKeepsNormScalesWide) {
  EXPECT_EQ(in_fp16(kTwoLayers), graph(R"(
    x = input f32[n,10]
    w = constant f16[10,10]
    bias = constant f16[1,10]
    scale = constant f32[1,10]
    w2 = constant f16[10,10]
    low = cast x dtype=f16
    a = matmul low w
    b = add a bias
    c = norm b axes=[1] epsilon=1e-12
    d = mul c scale
    e = matmul d w2
    y = cast e dtype=f32
    return y)"));
}

TEST(AssignPrecision, EachPolicyGivesItsType) {
  EXPECT_TRUE(keeps(assign({Precision::model}), kTwoLayers));
  EXPECT_TRUE(keeps(assign({Precision::fp32}), kTwoLayers));
  EXPECT_EQ(after(assign({Precision::tf32}), kTwoLayers),
            graph(with(with(kTwoLayers, "x w", "x w tf32=true"), "d w2", "d w2 tf32=true")));
  after(assign({Precision::bf16}), kTwoLayers, 2e-2);
  EXPECT_EQ(type_of("d", kTwoLayers, {Precision::bf16}), "bf16");
}

TEST(AssignPrecision, Fp32WidensASixteenBitModel) {
  const std::string text = R"(
    x = input f16[n,10]
    w = constant f16[10,10]
    a = matmul x w
    y = exp a
    return y)";
  EXPECT_TRUE(keeps(assign({Precision::model}), text));
  EXPECT_TRUE(keeps(assign({Precision::fp16}), text));
  EXPECT_EQ(after(assign({Precision::fp32}), text, kHalfTolerance), graph(R"(
    x = input f16[n,10]
    w = constant f32[10,10]
    wide = cast x dtype=f32
    a = matmul wide w
    b = exp a
    y = cast b dtype=f16
    return y)"));
}

TEST(AssignPrecision, DoublesAndIntegersAreUntouched) {
  EXPECT_TRUE(keeps(assign({Precision::fp16}), R"(
    x = input f64[n,n]
    i = input i64[n,n]
    a = matmul x x
    b = matmul i i
    return a b)"));
}

TEST(AssignPrecision, LaterLayerPatternsWin) {
  const PrecisionPolicy policy{Precision::fp32,
                               {{"/*/MatMul", Precision::fp16}, {"/head/*", Precision::model}}};
  after(assign(policy), kTwoLayers, kHalfTolerance);
  EXPECT_EQ(type_of("/body/MatMul", kTwoLayers, policy), "f16");
  EXPECT_EQ(type_of("/body/Add", kTwoLayers, policy), "f32");
  EXPECT_EQ(type_of("/head/MatMul", kTwoLayers, policy), "f32");
}

TEST(AssignPrecision, APatternThatMatchesNothingIsAnError) {
  EXPECT_THAT([] { after(assign({Precision::fp16, {{"/haed/*", Precision::fp32}}}), kTwoLayers); },
              ::testing::ThrowsMessage<InputError>(HasSubstr("\"/haed/*\" matches no node")));
}

TEST(AssignPrecision, WeightsOutOfRangeKeepTheirLayerWide) {
  for (const std::string values : {"[1,2,3,70000]", "[1e-8,2e-8,3e-8,0]"}) {
    std::vector<std::string> log;
    const Reporter reporter{[&](LogLevel, const std::string& line) { log.push_back(line); }, {}};
    EXPECT_TRUE(keeps(assign({Precision::fp16}, reporter),
                      "x = input f32[n,2]\nw = constant f32[2,2] values=" + values +
                          "\nlayer = matmul x w\nreturn layer"));
    EXPECT_THAT(log, ElementsAre(HasSubstr("\"layer\" stays in fp32")));
  }
}

TEST(AssignPrecision, WhatCannotLeaveTheRangeStaysLow) {
  for (const char* lines : {
           "y = mul h a",
           "c = constant f32[1,1] values=[1.5]\ny = div h c",
           "y = reduce h kind=max axes=[1]",
           "y = softmax h axis=1",
           "y = pool h kind=max size=[2] step=[2] dilation=[1] before=[0] after=[0]",
           "c = constant f32[] values=[0]\ny = pad h c before=[0,1] after=[0,1]",
           ("c = constant f32[1,3] values=[1e-6]\nd = broadcast c shape=[n,3]\n"
            "y = concat d h axis=1"),
           "i = input i64[n]\nc = constant f32[20,10]\ne = gather c i axis=0\ny = add h e",
       }) {
    EXPECT_EQ(type_after_layer(lines), "f16") << lines;
  }
}

TEST(AssignPrecision, WhatMayLeaveTheRangeIsWide) {
  for (const char* lines : {
           "y = exp h",
           "c = constant f32[1,10] values=[1e-7,2e-7]\ny = mul h c",
           "y = mul h h",
           "y = div a h",
           "y = add h x",
           "y = concat h x axis=1",
           "y = reduce h kind=sum axes=[1]",
           "y = reduce h kind=mean axes=[1]",
           "y = expm1 h",
           "c = constant f32[1,1] values=[1e6]\ny = mul h c",
           "c = constant f32[1,1] values=[1e-9]\ny = max h c",
           "c = constant f32[1,10] values=[0,-10000]\ny = add h c",
           "c = constant f32[1,10] values=[1,70000]\ny = add a c",
           "c = constant f32[] values=[-1e9]\ny = pad h c before=[0,1] after=[0,1]",
           "i = input i64[n]\nc = constant f32[20,10] values=[1,70000]\ny = gather c i axis=0",
       }) {
    EXPECT_EQ(type_after_layer(lines), "f32") << lines;
  }
}

TEST(AssignPrecision, AMaskMadeFromIntegersStaysWide) {
  const std::string inputs = R"(
    q = input f32[1,2,n,4]
    ids = input u8[1,1,1,n]
    lowest = constant f32[1,1,1,1] values=[-1e30]
    real = cast ids dtype=f32
    mask = mul real lowest)";
  EXPECT_EQ(in_fp16(inputs + "\ny = attention q q q mask\nreturn y"), graph(inputs + R"(
    low = cast q dtype=f16
    attended = attention low low low mask
    y = cast attended dtype=f32
    return y)"));
}

}  // namespace
}  // namespace burnish::passes::precision_cases

#include <gmock/gmock.h>

#include "burnish/error.h"
#include "ir/text.h"
#include "pass_harness.h"
#include "passes/passes.h"

namespace burnish::passes::simplify_cases {
namespace {

TEST(DeadNodes, WhatNoOutputNeedsVanishesButInputsStay) {
  EXPECT_EQ(after(simplify, R"(
    x = input f32[n]
    unused = input f32[n]
    dead = add x unused
    y = relu x
    return y)"),
            graph("x = input f32[n]\nunused = input f32[n]\ny = relu x\nreturn y"));
}

TEST(DeadNodes, AnOutputThatNothingReadsStays) {
  EXPECT_TRUE(keeps(simplify, "x = input f32[n]\na = exp x\nb = relu x\nreturn a b"));
}

TEST(NoOps, NeutralArithmeticAndMovementVanish) {
  EXPECT_EQ(after(simplify, R"(
    x = input f32[n,3]
    one = constant f32[1,1] values=[1]
    zero = constant f32[1,1] values=[0]
    fill = constant f32[] values=[0]
    a = mul one x
    b = add a zero
    c = div b one
    d = cast c dtype=f32
    e = reshape d shape=[3*n]
    f = reshape e shape=[n,3]
    g = slice f start=[0,0] step=[1,1] shape=[n,3]
    h = pad g fill before=[0,0] after=[0,0]
    i = concat h axis=1
    j = broadcast i shape=[n,3]
    return j)"),
            graph("x = input f32[n,3]\nreturn x"));
}

TEST(NoOps, InverseTransposesVanishAndOthersMerge) {
  const std::string text = R"(
    x = input f32[n,3,5]
    a = transpose x perm=[2,0,1]
    b = transpose a perm=[1,2,0]
    return b)";
  EXPECT_EQ(after(simplify, text), graph("x = input f32[n,3,5]\nreturn x"));
  EXPECT_EQ(after(simplify, with(text, "[1,2,0]", "[2,0,1]")),
            graph("x = input f32[n,3,5]\nb = transpose x perm=[1,2,0]\nreturn b"));
}

TEST(NoOps, ASliceWithinOnePartSkipsTheConcat) {
  const std::string text = R"(
    x = input f32[n]
    y = input f32[4]
    joined = concat x y axis=0
    part = slice joined start=[n] step=[1] shape=[4]
    return part)";
  EXPECT_EQ(after(simplify, text), graph("x = input f32[n]\ny = input f32[4]\nreturn y"));
  EXPECT_TRUE(keeps(simplify, with(text, "start=[n]", "start=[n-1]")));
  EXPECT_TRUE(keeps(simplify, with(text, "start=[n]", "start=[0]")));
}

TEST(NoOps, WhatOnlyLooksNeutralStays) {
  EXPECT_TRUE(keeps(simplify, R"(
    x = input f32[3,3]
    zero = constant f32[1,1] values=[0]
    one = constant f32[1,1] values=[1]
    fill = constant f32[] values=[0]
    negated = sub zero x
    inverse = div one x
    flipped = slice x start=[2,0] step=[-1,1] shape=[3,3]
    shifted = pad x fill before=[1,0] after=[-1,0]
    turned = transpose x perm=[1,0]
    return negated inverse flipped shifted turned)"));
}

TEST(NoOps, ACastPairVanishesOnlyIfItDoesNotRound) {
  EXPECT_EQ(
      after(simplify, "x = input f16[n]\na = cast x dtype=f32\nb = cast a dtype=f16\nreturn b"),
      graph("x = input f16[n]\nreturn x"));
  EXPECT_TRUE(
      keeps(simplify, "x = input f32[n]\na = cast x dtype=f16\nb = cast a dtype=f32\nreturn b"));
}

TEST(ConstantFolding, ArithmeticOnConstantsBecomesAConstant) {
  EXPECT_EQ(after(simplify, R"(
    x = input f32[2,2]
    a = constant f32[2,2] values=[1,2,3,4]
    b = constant f32[1,2] values=[10,100]
    c = mul a b
    d = transpose c perm=[1,0]
    y = add x d
    return y)"),
            graph(R"(
    x = input f32[2,2]
    d = constant f32[2,2] values=[10,30,200,400]
    y = add x d
    return y)"));
}

TEST(ConstantFolding, AResultThatOutgrowsItsOperandsIsNotStored) {
  EXPECT_TRUE(keeps(simplify, R"(
    rows = constant f32[300,1]
    columns = constant f32[1,300]
    outer = mul rows columns
    return outer)"));
}

TEST(ConstantFolding, ALargeResultIsARecipe) {
  const std::string text = "w = constant f32[300,300]\nt = transpose w perm=[1,0]\nreturn t";
  EXPECT_EQ(after(simplify, text), graph("t = constant f32[300,300]\nreturn t"));
  EXPECT_FALSE(simplify(ir::parse_graph(text))[0].as<ir::Constant>()->weight->resident);
}

TEST(ShapeFolding, ArithmeticOnSizesBecomesFormulas) {
  EXPECT_EQ(after(simplify, R"(
    x = input f32[n,m]
    shape = dim_value type=i64[2] values=[n,m]
    last = slice shape start=[1] step=[1] shape=[1]
    two = constant i64[1] values=[2]
    doubled = mul last two
    joined = concat doubled two axis=0
    return joined)"),
            graph("x = input f32[n,m]\ns = dim_value type=i64[2] values=[2*m,2]\nreturn s"));
}

TEST(ShapeFolding, AComparisonIsAConstantOnlyOnProof) {
  const std::string text = R"(
    x = input f32[n]
    size = dim_value type=i64[1] values=[n]
    other = constant i64[1] values=[3]
    same = equal size other
    return same)";
  const ir::Graph folded = simplify(ir::parse_graph(text));
  const Dim same = folded.nodes.back().as<ir::DimValue>()->values.front();
  for (const int64_t n : {1, 2, 3, 4, 9}) EXPECT_EQ(evaluate(same, {{"n", n}}), n == 3 ? 1 : 0);
  EXPECT_EQ(after(simplify, with(text, "values=[3]", "values=[-1]")),
            graph("x = input f32[n]\nsame = constant bool[1] values=[0]\nreturn same"));
}

TEST(CommonSubexpressions, EqualNodesAreShared) {
  EXPECT_EQ(after(simplify, R"(
    x = input f32[n]
    c = constant f32[1] values=[3]
    d = constant f32[1] values=[3]
    a = add x c
    b = add x d
    y = max a b
    return y)"),
            graph(R"(
    x = input f32[n]
    c = constant f32[1] values=[3]
    a = add x c
    y = max a a
    return y)"));
}

TEST(CommonSubexpressions, AttributesOrderAndContentsTellNodesApart) {
  EXPECT_TRUE(keeps(simplify, R"(
    x = input f32[20,20]
    y = input f32[20,20]
    v = constant f32[20,20]
    w = constant f32[20,20]
    a = softmax x axis=0
    b = softmax x axis=1
    c = sub x y
    d = sub y x
    e = matmul x v
    f = matmul x w
    return a b c d e f)"));
}

TEST(Specialize, NamedSymbolsBecomeNumbersAndFold) {
  const auto fix_n = [](const ir::Graph& given) { return specialize(given, {{"n", 3}}); };
  EXPECT_EQ(after(fix_n, R"(
    x = input f32[n,m]
    y = reshape x shape=[n*m]
    positions = iota length=n
    return y positions)"),
            graph(R"(
    x = input f32[3,m]
    y = reshape x shape=[3*m]
    positions = constant i64[3] values=[0,1,2]
    return y positions)"));
}

TEST(Specialize, RefusesASizeThatBreaksAConstraint) {
  ir::Graph limited = ir::parse_graph("x = input f32[n]\nreturn x");
  limited.constraints.push_back({ir::Constraint::Kind::at_most, Dim::symbol("n"), 512, ""});
  EXPECT_TRUE(specialize(limited, {{"n", 512}}).constraints.empty());
  EXPECT_THROW(specialize(limited, {{"n", 513}}), InputError);
}

}  // namespace
}  // namespace burnish::passes::simplify_cases

#include <gmock/gmock.h>

#include "ir/text.h"
#include "pass_harness.h"
#include "passes/passes.h"

namespace burnish::passes::recognize_cases {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;

constexpr const char* kLayerNorm = R"(
    x = input f32[n,6]
    epsilon = constant f32[1,1] values=[0.25]
    mean = reduce x kind=mean axes=[1]
    d = sub x mean
    square = mul d d
    variance = reduce square kind=mean axes=[1]
    sum = add variance epsilon
    root = sqrt sum
    y = div d root
    return y)";

TEST(RecognizeNorms, RaisesALayerNorm) {
  const std::string norm = graph("x = input f32[n,6]\ny = norm x axes=[1] epsilon=0.25\nreturn y");
  EXPECT_EQ(after(recognize_norms, kLayerNorm), norm);
  EXPECT_EQ(
      after(recognize_norms, with(with(kLayerNorm, "sqrt", "rsqrt"), "div d root", "mul root d")),
      norm);
}

TEST(RecognizeNorms, RaisesAnRmsNorm) {
  EXPECT_EQ(after(recognize_norms, R"(
    x = input f32[n,6]
    epsilon = constant f32[1,1] values=[0.25]
    one = constant f32[1,1] values=[1]
    square = mul x x
    mean = reduce square kind=mean axes=[1]
    sum = add epsilon mean
    root = sqrt sum
    inverse = div one root
    y = mul x inverse
    return y)"),
            graph("x = input f32[n,6]\ny = norm x axes=[1] epsilon=0.25 center=false\nreturn y"));
}

TEST(RecognizeNorms, AStatisticThatIsAnOutputStopsIt) {
  for (const std::string name : {"square", "variance", "sum", "root"}) {
    EXPECT_TRUE(keeps(recognize_norms, with(kLayerNorm, "return y", "return y " + name))) << name;
  }
}

TEST(RecognizeNorms, ACenteringThatIsSharedOrAlongOtherAxesStaysOutside) {
  for (const std::string& text :
       {with(kLayerNorm, "return y", "z = relu d\nreturn y z"),
        with(kLayerNorm, "return y", "return y mean"), with(kLayerNorm, "axes=[1]", "axes=[0]")}) {
    EXPECT_THAT(after(recognize_norms, text), HasSubstr("center=false")) << text;
  }
}

constexpr const char* kSoftmax = R"(
    x = input f32[n,6]
    top = reduce x kind=max axes=[1]
    shifted = sub x top
    powers = exp shifted
    total = reduce powers kind=sum axes=[1]
    y = div powers total
    return y)";

TEST(RecognizeNorms, RaisesASoftmax) {
  EXPECT_EQ(after(recognize_norms, kSoftmax),
            graph("x = input f32[n,6]\ny = softmax x axis=1\nreturn y"));
}

TEST(RecognizeNorms, LeavesWhatIsNotOnlyASoftmax) {
  EXPECT_TRUE(keeps(recognize_norms, with(kSoftmax, "max axes=[1]", "max axes=[0]")));
  EXPECT_TRUE(keeps(recognize_norms, with(kSoftmax, "return y", "return y powers")));
  EXPECT_TRUE(keeps(recognize_norms, with(kSoftmax, "return y", "z = relu total\nreturn y z")));
}

const std::string kOperands = R"(
    q = input f32[b,2,n,4]
    k = input f32[b,2,m,4]
    v = input f32[b,2,m,6]
    mask = input f32[b,1,1,m]
    allowed = input bool[b,1,n,1])";

const std::string kAttention = kOperands + R"(
    half = constant f32[1,1,1,1] values=[0.5]
    kt = transpose k perm=[0,1,3,2]
    qs = mul q half
    ks = mul half kt
    scores = matmul qs ks
    masked = add scores mask
    p = softmax masked axis=3
    y = matmul p v
    return y)";

/// Hides whole rows, which makes the softmax NaN where the fill is infinite.
std::string with_row_mask(const std::string& fill) {
  return with(kAttention, "p = softmax masked",
              "fill = constant f32[1,1,1,1] values=[" + fill +
                  "]\nhidden = select allowed masked fill\np = softmax hidden");
}

TEST(RecognizeAttention, TakesInTheScalesAndKeepsTheMaskSmall) {
  EXPECT_EQ(after(recognize_attention, kAttention),
            graph(kOperands + "\ny = attention q k v mask scale=0.25\nreturn y"));
}

TEST(RecognizeAttention, AScaleAfterTheMaskScalesTheMaskToo) {
  EXPECT_EQ(after(recognize_attention,
                  with(kAttention, "p = softmax masked", "s = div masked half\np = softmax s")),
            graph(kOperands + R"(
    half = constant f32[1,1,1,1] values=[0.5]
    bias = div mask half
    y = attention q k v bias scale=0.5
    return y)"));
}

TEST(RecognizeAttention, DropsAMaskOfZeros) {
  EXPECT_EQ(after(recognize_attention,
                  with(kAttention, "masked = add scores mask",
                       "zeros = constant f32[1,2,1,1] values=[0]\nmasked = add zeros scores")),
            graph(kOperands + "\ny = attention q k v scale=0.25\nreturn y"));
}

TEST(RecognizeAttention, ASelectedFillBecomesTheBiasOnlyIfItSwallowsTheScores) {
  for (const std::string fill : {"-inf", "-3e38"}) {
    EXPECT_EQ(after(recognize_attention, with_row_mask(fill)),
              graph(kOperands + "\nfill = constant f32[1,1,1,1] values=[" + fill + R"(]
    bias = select allowed mask fill
    y = attention q k v bias scale=0.25
    return y)"));
  }
  EXPECT_TRUE(keeps(recognize_attention, with_row_mask("-10000")));
}

TEST(RecognizeAttention, ReplacingNansZeroesMaskedRows) {
  const std::string text = with(with_row_mask("-inf"), "y = matmul p v", R"(
    zero = constant f32[1,1,1,1] values=[0]
    nan = is_nan p
    safe = select nan zero p
    y = matmul safe v)");
  EXPECT_THAT(after(recognize_attention, text), HasSubstr("zero_masked_rows=true"));
  EXPECT_TRUE(keeps(recognize_attention, with(text, "values=[0]", "values=[1]")));
  EXPECT_TRUE(keeps(recognize_attention, with(text, "return y", "return y nan")));
}

TEST(RecognizeAttention, SeesThroughCastsAndAddsAHeadToRankThree) {
  const std::string result = after(recognize_attention, R"(
    q = input f16[b,n,4]
    kt = input f16[b,4,n]
    v = input f16[b,n,4]
    scores = matmul q kt
    wide = cast scores dtype=f32
    p = softmax wide axis=2
    narrow = cast p dtype=f16
    y = matmul narrow v
    return y)",
                                   2e-3);
  EXPECT_THAT(result, HasSubstr("attention"));
  EXPECT_THAT(result, Not(HasSubstr("cast")));
}

TEST(RecognizeAttention, AnIntermediateThatIsReadElsewhereStopsIt) {
  for (const std::string name : {"scores", "masked", "p"}) {
    EXPECT_TRUE(keeps(recognize_attention, with(kAttention, "return y", "return y " + name)));
    EXPECT_TRUE(keeps(recognize_attention,
                      with(kAttention, "return y", "z = exp " + name + "\nreturn y z")));
  }
}

TEST(RecognizeAttention, LeavesOtherComputations) {
  EXPECT_TRUE(keeps(recognize_attention, with(kAttention, "axis=3", "axis=2")));
  EXPECT_TRUE(keeps(recognize_attention, with(kAttention, "add scores mask", "mul scores mask")));
  EXPECT_TRUE(keeps(recognize_attention, with(kAttention, "add scores mask", "sub mask scores")));
  EXPECT_TRUE(keeps(recognize_attention, with(kAttention, "add scores mask", "add scores scores")));
  EXPECT_TRUE(keeps(recognize_attention, with(kAttention, "add scores mask", "div half scores")));
}

TEST(RecognizeAttention, RemembersTheNodesItReplaced) {
  const ir::Graph result = recognize_attention(ir::parse_graph(kAttention));
  std::vector<std::string> names;
  for (const auto source : result.nodes.back().sources)
    names.push_back(result.source_names[source]);
  EXPECT_THAT(names, ::testing::IsSupersetOf({"qs", "ks", "scores", "masked", "p", "y"}));
}

}  // namespace
}  // namespace burnish::passes::recognize_cases

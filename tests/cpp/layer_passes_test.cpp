// The passes that rewrite weights: batch-norm folding and the merging of siblings.
#include <gmock/gmock.h>

#include "pass_harness.h"
#include "passes/passes.h"

namespace burnish::passes::layer_passes_cases {
namespace {

ir::Graph fold_all(const ir::Graph& given) { return fold_batch_norms(given, false); }
ir::Graph merge_all(const ir::Graph& given) { return merge_siblings(given, false); }

const std::string kWindow = " size=[3] step=[1] dilation=[1] before=[1] after=[1]";

const std::string kConv = R"(
    x = input f32[n,4,10]
    w = constant f32[10,2,3]
    bias = constant f32[1,10,1]
    conv = conv x w groups=2)" +
                          kWindow + "\nbiased = add conv bias";

const std::string kBatchNorm = kConv + R"(
    scale = constant f32[1,10,1]
    shift = constant f32[1,10,1]
    scaled = mul biased scale
    y = add shift scaled
    return y)";

TEST(FoldBatchNorms, LeavesAConvolutionAndOneBias) {
  EXPECT_EQ(after(fold_all, kBatchNorm), graph(kConv + "\nreturn biased"));
}

TEST(FoldBatchNorms, ScalesTheColumnsOfAMatrix) {
  EXPECT_EQ(after(fold_all, R"(
    x = input f32[n,2]
    w = constant f32[2,2] values=[1,2,3,4]
    mean = constant f32[1,2] values=[1,3]
    deviation = constant f32[1,2] values=[2,0.5]
    product = matmul x w
    centered = sub product mean
    y = div centered deviation
    return y)"),
            graph(R"(
    x = input f32[n,2]
    w = constant f32[2,2] values=[0.5,4,1.5,8]
    bias = constant f32[1,2] values=[-0.5,-6]
    product = matmul x w
    y = add product bias
    return y)"));
}

TEST(FoldBatchNorms, AResultThatIsReadElsewhereKeepsItsValues) {
  for (const std::string name : {"conv", "biased"}) {
    EXPECT_TRUE(keeps(fold_all, with(kBatchNorm, "return y", "return y " + name)));
    EXPECT_TRUE(keeps(fold_all, with(kBatchNorm, "return y", "z = add y " + name + "\nreturn z")));
  }
}

TEST(FoldBatchNorms, LeavesWhatIsNotAScalePerChannel) {
  const auto keeps_with = [](std::string_view from, std::string_view to) {
    return keeps(fold_all, with(kBatchNorm, from, to));
  };
  EXPECT_TRUE(keeps_with("scaled = mul biased", "active = relu biased\nscaled = mul active"));
  EXPECT_TRUE(keeps_with("scale = constant f32[1,10,1]", "scale = constant f32[1,1,10]"));
  EXPECT_TRUE(keeps_with("mul biased scale", "div scale biased"));
  EXPECT_TRUE(keeps_with("scale = constant", "scale = input"));
  EXPECT_TRUE(keeps_with("w = constant", "w = input"));
}

TEST(FoldBatchNorms, KeepsWeightsWithinTheirRange) {
  const std::string text = R"(
    x = input f16[n,2]
    w = constant f16[2,2] values=[1,2,3,400]
    scale = constant f16[1,2] values=[2,400]
    product = matmul x w
    y = mul product scale
    return y)";
  EXPECT_TRUE(keeps(fold_all, text));
  EXPECT_TRUE(keeps(fold_all, with(text, "[2,400]", "[2,inf]")));
  EXPECT_TRUE(keeps(fold_all, with(text, "[2,400]", "[1e-6,2e-6]")));
}

TEST(MergeSiblings, ProjectionsBecomeOneProductAndSlices) {
  EXPECT_EQ(after(merge_all, R"(
    x = input f32[b,n,5]
    wq = constant f32[5,16]
    bq = constant f32[1,1,16]
    q0 = matmul x wq
    q = add bq q0
    wk = constant f32[5,8]
    k = matmul x wk
    wv = constant f32[5,8]
    bv = constant f32[1,1,8]
    v0 = matmul x wv
    v = add v0 bv
    return q k v)"),
            graph(R"(
    x = input f32[b,n,5]
    w = constant f32[5,32]
    bias = constant f32[1,1,32]
    product = matmul x w
    all = add product bias
    q = slice all start=[0,0,0] step=[1,1,1] shape=[b,n,16]
    k = slice all start=[0,0,16] step=[1,1,1] shape=[b,n,8]
    v = slice all start=[0,0,24] step=[1,1,1] shape=[b,n,8]
    return q k v)"));
}

const std::string kBranches = R"(
    x = input f32[n,4,6]
    wa = constant f32[8,4,3]
    wb = constant f32[16,4,3]
    ca = conv x wa)" + kWindow +
                              "\ncb = conv x wb" + kWindow + R"(
    a = relu ca
    b = relu cb
    return a b)";

TEST(MergeSiblings, ConvolutionsShareTheirActivation) {
  EXPECT_EQ(after(merge_all, kBranches), graph(R"(
    x = input f32[n,4,6]
    w = constant f32[24,4,3]
    conv = conv x w)" + kWindow + R"(
    all = relu conv
    a = slice all start=[0,0,0] step=[1,1,1] shape=[n,8,6]
    b = slice all start=[0,8,0] step=[1,1,1] shape=[n,16,6]
    return a b)"));
}

TEST(MergeSiblings, LayersThatDifferStayApart) {
  const auto keeps_with = [](std::string_view from, std::string_view to) {
    return keeps(merge_all, with(kBranches, from, to));
  };
  EXPECT_TRUE(keeps_with("relu cb", "tanh cb"));
  EXPECT_TRUE(keeps_with("before=[1] after=[1]", "before=[2] after=[0]"));
  EXPECT_TRUE(keeps_with("cb = conv x", "other = neg x\ncb = conv other"));
  EXPECT_TRUE(keeps_with("wb = constant", "wb = input"));
  EXPECT_TRUE(keeps_with("[16,4,3]", "[12,4,3]"));
}

TEST(MergeSiblings, GroupedConvolutionsStayApart) {
  const std::string halved = with(with(kBranches, "[8,4,3]", "[8,2,3]"), "[16,4,3]", "[16,2,3]");
  EXPECT_TRUE(
      keeps(merge_all, with(with(halved, "x wa", "x wa groups=2"), "x wb", "x wb groups=2")));
}

TEST(MergeSiblings, ALayerKeepsItsRawResultAndItsEpilogue) {
  EXPECT_TRUE(keeps(merge_all, with(kBranches, "return a b", "return a b cb")));
  EXPECT_TRUE(keeps(merge_all, with(kBranches, "return a b", "c = mul b b\nreturn a c")));
}

}  // namespace
}  // namespace burnish::passes::layer_passes_cases

// Pointwise, movement and reduction kernels against the reference evaluator.
#include <algorithm>
#include <cfloat>

#include "backend_suite.h"
#include "core/tensor.h"
#include "ir/evaluate.h"

namespace burnish::testing::backend_fused_cases {
namespace {

/// A graph that applies each function that takes `dtype`.
std::string every_function(DType dtype) {
  std::string text =
      fmt::format("a = input {0}[n]\nb = input {0}[n]\nc = input bool[n]\n", short_name(dtype));
  std::string outputs;
  for (int i = 1; i <= static_cast<int>(ir::Fn::select); ++i) {
    const ir::FnInfo& function = ir::info(static_cast<ir::Fn>(i));
    if (is_float(dtype) ? function.real == nullptr : function.integer == nullptr) continue;
    const bool makes_codes = static_cast<ir::Fn>(i) == ir::Fn::saturate;
    if (makes_codes && dtype != DType::float32) continue;
    text += fmt::format("y{} = {} {}{}\n", i, function.name,
                        std::array{"a", "a b", "c a b"}[function.arity - 1],
                        makes_codes ? " dtype=i8" : "");
    outputs += fmt::format(" y{}", i);
  }
  return text + "return" + outputs;
}

Tensor tensor_of(const std::vector<double>& values, DType dtype) {
  const Tensor tensor(DType::float64, {std::ssize(values)});
  std::ranges::copy(values, tensor.data<double>());
  return tensor.converted(dtype);
}

TEST_P(Backends, EveryFunctionInEveryType) {
  if (is_emulated()) GTEST_SKIP() << "too many kernels to emulate";
  for (int dtype = 0; dtype <= static_cast<int>(DType::boolean); ++dtype) {
    check(every_function(static_cast<DType>(dtype)), {{"n", 77}});
  }
}

TEST_P(Backends, EveryFunctionOnInfinitiesNaNsAndZeros) {
  if (is_emulated()) GTEST_SKIP() << "too many kernels to emulate";
  const std::vector<double> special{INFINITY, -INFINITY, NAN, 0.0, -0.0, 1, -1, 0.5, 2.5, -3};
  std::vector<double> left;
  std::vector<double> right;
  for (const double a : special) {
    left.insert(left.end(), special.size(), a);
    right.insert(right.end(), special.begin(), special.end());
  }
  for (const DType dtype : {DType::float32, DType::float16}) {
    check_on(ir::parse_graph(every_function(dtype)),
             {tensor_of(left, dtype), tensor_of(right, dtype), tensor_of(right, DType::boolean)});
  }
}

TEST_P(Backends, ChainsOfFunctions) {
  check(R"(
    x = input f32[n,19]
    e = exp x
    l = log e
    p = softplus l
    s = sqrt p
    t = tanh s
    c = less x t
    g = sigmoid x
    w = select c g t
    q = pow p w
    y = max q x
    return y)",
        {{"n", 5}});
  check(R"(
    a = input i8[40]
    b = input i8[40]
    m = mul a b
    w = mul m m
    d = div w b
    r = mod d a
    y = cast r dtype=i64
    return y)");
}

TEST_P(Backends, CastsBetweenAllTypes) {
  if (is_emulated()) GTEST_SKIP() << "too many kernels to emulate";
  const std::vector<double> values{0,    1,     -1,    0.49, -2.75, 127.5, 255,  256,      -129,
                                   2049, 65519, 65520, 1e-7, 3e9,   -1e19, 1e19, INFINITY, NAN};
  for (int from = 0; from <= static_cast<int>(DType::boolean); ++from) {
    std::string text = fmt::format("x = input {}[n]\n", short_name(static_cast<DType>(from)));
    std::string outputs;
    for (int to = 0; to <= static_cast<int>(DType::boolean); ++to) {
      text += fmt::format("y{} = cast x dtype={}\n", to, short_name(static_cast<DType>(to)));
      outputs += fmt::format(" y{}", to);
    }
    check_on(ir::parse_graph(text + "return" + outputs),
             {tensor_of(values, static_cast<DType>(from))});
  }
}

TEST_P(Backends, ACastInsideAKernelRounds) {
  // The result is the rounding error itself, so it is zero if the cast is skipped.
  for (const char* type : {"f16", "bf16"}) {
    check(fmt::format("x = input f32[3,50]\nh = cast x dtype={}\ny = sub x h\nreturn y", type));
  }
}

TEST_P(Backends, BroadcastsAlongEachAxis) {
  constexpr const char* kGraph = R"(
    x = input f32[n,c,w]
    a = input f32[n,1,1]
    b = input f32[1,c,1]
    d = input f16[1,1,w]
    p = mul a b
    q = add x p
    y = sub q d
    return y)";
  check(kGraph, {{"n", 2}, {"c", 5}, {"w", 7}});
  check_on_hardware(kGraph, {{"n", 3}, {"c", 7}, {"w", 1700}});
  check_on_hardware(kGraph, {{"n", 900}, {"c", 3}, {"w", 1}});
}

TEST_P(Backends, ScalarsAndEmptyTensors) {
  check("a = input f32[]\nb = input f32[]\ny = add a b\nreturn y");
  check("x = input f32[0,3]\ny = exp x\nreturn y");
  check("x = input f32[3,0]\ny = reduce x kind=sum axes=[1]\nreturn y");
  check(R"(
    x = input f32[n,4]
    s = slice x start=[1,0] step=[1,1] shape=[n-1,4]
    e = exp s
    t = reduce e kind=sum axes=[0]
    return e t)",
        {{"n", 1}});
}

TEST_P(Backends, NothingIsReadFromWhatIsEmptyAtRunTime) {
  const std::string text = R"(
    x = input f32[_n0,_n1]
    z = input f32[3]
    t = transpose x perm=[1,0]
    flat = reshape t shape=[_n0*_n1]
    joined = concat flat z axis=0
    y = exp joined
    sum = reduce flat kind=sum axes=[0]
    return y sum)";
  check(text, {{"_n0", 0}, {"_n1", 2}});
  check(text, {{"_n0", 2}, {"_n1", 0}});
}

TEST_P(Backends, Transposes) {
  check("x = input f32[37,70]\ny = transpose x perm=[1,0]\nreturn y");
  for (const char* type : {"f32", "f16", "u8", "i64"}) {
    check_on_hardware(
        fmt::format("x = input {}[n,3,33,130]\ny = transpose x perm=[0,2,3,1]\nreturn y", type),
        {{"n", 2}});
    check_on_hardware(
        fmt::format("x = input {}[150,2,140]\ny = transpose x perm=[2,1,0]\nreturn y", type));
  }
}

TEST_P(Backends, ReshapeThatNoStridesDescribe) {
  check(R"(
    x = input f32[n,6,10]
    t = transpose x perm=[2,0,1]
    r = reshape t shape=[4,15*n]
    u = transpose r perm=[1,0]
    y = neg u
    return y)",
        {{"n", 3}});
}

TEST_P(Backends, SlicesPadsAndConcats) {
  check(R"(
    x = input f32[n,9,20]
    z = constant f32[] values=[7]
    s = slice x start=[0,8,1] step=[1,-2,3] shape=[n,5,6]
    e = exp s
    y = pad e z before=[1,-1,2] after=[0,2,-1]
    return y)",
        {{"n", 2}});
  for (const int axis : {0, 1}) {
    check(fmt::format(R"(
      a = input f16[n,n]
      b = input f16[n,n]
      r = relu b
      c = concat a r a axis={}
      y = tanh c
      return y)",
                      axis),
          {{"n", 19}});
  }
  check_on_hardware(R"(
    x = input i32[50,70]
    z = constant i32[] values=[-3]
    p = pad x z before=[2,3] after=[1,4]
    r = reshape p shape=[77,53]
    y = abs r
    return y)");
}

TEST_P(Backends, GathersWrapAndClamp) {
  check(R"(
    table = constant f32[7,33]
    ids = input i64[n,5]
    y = gather table ids axis=0
    return y)",
        {{"n", 3}});
  check(R"(
    x = input f16[4,m,3]
    i = input i32[20]
    j = input i32[20]
    y = gather x i j axis=1
    return y)",
        {{"m", 12}});
  check_on_hardware(R"(
    x = input f32[40,12]
    map = input i64[6]
    ids = input i64[90]
    z = constant f32[] values=[2]
    picks = gather map ids axis=0
    g = gather x picks axis=1
    y = pad g z before=[1,2] after=[0,3]
    return y)");
}

TEST_P(Backends, IotaAndSizes) {
  check(R"(
    x = input f32[n,m]
    i = iota length=n
    j = iota length=m
    r = reshape i shape=[n,1]
    c = reshape j shape=[1,m]
    causal = less_equal c r
    z = constant f32[1,1] values=[-5]
    y = select causal x z
    d = dim_value type=i32[3] values=[n,2*m+1,(n+m)/2]
    return y d)",
        {{"n", 6}, {"m", 21}});
}

TEST_P(Backends, ReductionsAlongAnyAxes) {
  constexpr const char* kGraph = "x = input {}[a,b,c]\ny = reduce x kind={} axes=[{}]\nreturn y";
  check(fmt::format(kGraph, "f32", "sum", "2"), {{"a", 2}, {"b", 3}, {"c", 70}});
  check(fmt::format(kGraph, "f16", "max", "1"), {{"a", 2}, {"b", 9}, {"c", 35}});
  check(fmt::format(kGraph, "i32", "min", "0,2"), {{"a", 2}, {"b", 3}, {"c", 5}});
  for (const char* axes : {"0", "1", "2", "0,2", "0,1,2"}) {
    for (const char* kind : {"mean", "min", "max"}) {
      check_on_hardware(fmt::format(kGraph, "f32", kind, axes), {{"a", 3}, {"b", 50}, {"c", 37}});
    }
    check_on_hardware(fmt::format(kGraph, "f32", "product", axes), {{"a", 2}, {"b", 3}, {"c", 4}});
  }
  for (const char* type : {"f64", "i64", "u8", "bf16"}) {
    check_on_hardware(fmt::format(kGraph, type, "sum", "1"), {{"a", 3}, {"b", 70}, {"c", 5}});
  }
  check_on_hardware(fmt::format(kGraph, "bool", "min", "2"), {{"a", 9}, {"b", 9}, {"c", 2}});
}

TEST_P(Backends, LongSumsStayAccurate) {
  if (is_emulated()) GTEST_SKIP() << "too large to emulate";
  check("x = input f32[300001]\na = abs x\ny = reduce a kind=sum axes=[0]\nreturn y");
  check("x = input f32[40000,8]\na = abs x\ny = reduce a kind=mean axes=[0]\nreturn y");
}

TEST_P(Backends, ReductionOfABroadcastCountsEachCopy) {
  check(R"(
    x = input f32[5,1]
    b = broadcast x shape=[5,40]
    y = reduce b kind=sum axes=[1]
    return y)");
}

TEST_P(Backends, ExtremesKeepNaN) {
  for (const char* axes : {"0", "1"}) {
    const ir::Graph graph = ir::parse_graph(
        fmt::format("x = input f32[35,35]\ny = reduce x kind=max axes=[{}]\nreturn y", axes));
    const std::vector<Tensor> inputs = random_inputs(graph, {});
    for (int64_t i = 0; i < 35; i += 2) inputs[0].data<float>()[i * 36] = NAN;
    check_on(graph, inputs);
  }
}

TEST_P(Backends, Softmax) {
  constexpr const char* kGraph = "x = input {}[3,n,m]\ny = softmax x axis={}\nreturn y";
  check(fmt::format(kGraph, "f32", 2), {{"n", 2}, {"m", 45}});
  check(fmt::format(kGraph, "f16", 1), {{"n", 10}, {"m", 9}});
  for (const int m : {1, 3, 1000, 5001}) {
    check_on_hardware(fmt::format(kGraph, "f32", 2), {{"n", 5}, {"m", m}});
  }
}

TEST_P(Backends, Norms) {
  constexpr const char* kLayerNorm = R"(
    x = input {0}[b,s,{1}]
    r = input {0}[b,s,{1}]
    g = constant {0}[1,1,{1}]
    a = add x r
    n = norm a axes=[2] epsilon=1e-5 center={2}
    y = mul n g
    return y)";
  check(fmt::format(kLayerNorm, "f16", 64, true), {{"b", 2}, {"s", 3}});
  check(fmt::format(kLayerNorm, "f32", 13, false), {{"b", 2}, {"s", 3}});
  check_on_hardware(fmt::format(kLayerNorm, "f32", 768, true), {{"b", 2}, {"s", 9}});
  check_on_hardware(fmt::format(kLayerNorm, "bf16", 4100, true), {{"b", 1}, {"s", 3}});
}

TEST_P(Backends, NormsAfterAConvolution) {
  constexpr const char* kGraph = R"(
    x = input f32[2,4,7,6]
    w = constant f32[24,4,1,1]
    c = conv x w size=[1,1] step=[1,1] dilation=[1,1] before=[0,0] after=[0,0]
    g = reshape c shape=[2,{},{},42]
    n = norm g axes=[2,3] epsilon=1e-5
    y = reshape n shape=[2,24,7,6]
    return y)";
  check(fmt::format(kGraph, 3, 8));
  check_on_hardware(fmt::format(kGraph, 24, 1));
}

TEST_P(Backends, NormOfALargeMeanKeepsItsVariance) {
  check(R"(
    x = input f32[4,256]
    k = constant f32[1,1] values=[30]
    a = add x k
    y = norm a axes=[1] epsilon=1e-5
    return y)");
}

TEST_P(Backends, Pools) {
  constexpr const char* kPool =
      "pool {} kind={} size=[3,3] step=[2,2] dilation=[1,1] before=[1,1] after=[1,1]";
  for (const char* kind : {"max", "mean"}) {
    check(fmt::format("x = input f32[n,3,h,10]\ny = {}\nreturn y", fmt::format(kPool, "x", kind)),
          {{"n", 2}, {"h", 9}});
    check_on_hardware(fmt::format(R"(
      x = input f16[2,8,13,60]
      w = constant f16[40,8,1,1]
      c = conv x w size=[1,1] step=[1,1] dilation=[1,1] before=[0,0] after=[0,0]
      y = {}
      return y)",
                                  fmt::format(kPool, "c", kind)));
  }
  check_on_hardware(
      "x = input f32[2,3,50]\ny = pool x kind=max size=[4] step=[1] dilation=[3] before=[2] "
      "after=[3]\nreturn y");
}

TEST_P(Backends, WindowsOverChannelsLastMemory) {
  constexpr const char* kGraph = R"(
    x = input f32[n,4,h,w]
    u = constant f32[{0},4,1,1]
    c = conv x u size=[1,1] step=[1,1] dilation=[1,1] before=[0,0] after=[0,0]
    k = constant f32[{0},1,3,3]
    z = constant f32[] values=[0.25]
    {1} size=[3,3] step=[1,2] dilation=[2,1] before=[2,1] after=[3,0] {2}
    {3}
    return y)";
  const Sizes sizes{{"n", 2}, {"h", 6}, {"w", 45}};
  check(fmt::format(kGraph, 8, "y = conv c k", "groups=8", ""), {{"n", 1}, {"h", 4}, {"w", 5}});
  for (const int channels : {9, 83}) {
    check_on_hardware(fmt::format(kGraph, channels, "d = conv c k",
                                  fmt::format("groups={}", channels), "y = sigmoid d"),
                      sizes);
    for (const char* kind : {"min", "max", "mean"}) {
      check_on_hardware(
          fmt::format(kGraph, channels, "y = pool c", fmt::format("kind={}", kind), ""), sizes);
    }
    // This padding takes part in the result.
    for (const char* kind : {"sum", "max", "product"}) {
      check_on_hardware(fmt::format(kGraph, channels, "p = window c z", "",
                                    fmt::format("y = reduce p kind={} axes=[4,5]", kind)),
                        sizes);
    }
  }
}

TEST_P(Backends, OutputsThatAreInputsConstantsOrRepeats) {
  check(R"(
    x = input f32[3,4]
    k = constant i64[2] values=[5,6]
    y = relu x
    return x k y y)");
}

}  // namespace
}  // namespace burnish::testing::backend_fused_cases

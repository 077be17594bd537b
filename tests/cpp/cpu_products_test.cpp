// Every tactic of the CPU's products, on every instruction set, against the reference evaluator.
#include <gmock/gmock.h>

#include <array>
#include <set>

#include "backend_suite.h"
#include "burnish/error.h"
#include "coded_text.h"
#include "core/tensor.h"
#include "cpu/backend.h"
#include "ir/evaluate.h"

namespace burnish::testing::cpu_products_cases {
namespace {

using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::IsSupersetOf;

std::string square(int size) {
  return fmt::format("size=[{0},{0}] step=[1,1] dilation=[1,1] before=[{1},{1}] after=[{1},{1}]",
                     size, size / 2);
}

const std::string kPlain = square(3);

/// Gives the families of tactics that took part.
std::set<std::string> check_every_tactic(const ir::Graph& graph,
                                         const std::vector<Tensor>& inputs) {
  const std::vector<Tensor> expected = ir::evaluate(graph, inputs);
  std::set<std::string> families;
  std::vector<std::shared_ptr<backend::Backend>> backends = cpu_backends(1);
  backends.push_back(cpu::create_backend(3));
  for (const auto& backend : backends) {
    for (const kernel::Step& step : kernel::lower(graph, backend->target()).steps) {
      if (step.problem.product() == nullptr) continue;
      const auto tactics = backend->candidates(step.problem, sizes_of(graph, inputs), kEveryTactic);
      for (int i = 0; i < std::ssize(tactics); ++i) {
        families.insert(tactics[i].substr(0, tactics[i].find(':')));
        EXPECT_EQ(difference_from(expected, *backend, graph, inputs, i), "") << tactics[i];
      }
    }
  }
  return families;
}

std::set<std::string> check_every_tactic(const std::string& text, const Sizes& sizes = {}) {
  const ir::Graph graph = ir::parse_graph(text);
  return check_every_tactic(graph, random_inputs(graph, sizes));
}

/// `rest` goes on from the biased sums, `s`, to `y`.
std::string conv(const std::string& x, int filters, const std::string& filter,
                 const std::string& window, const std::string& rest = "y = relu s") {
  return fmt::format(R"(
    x = input {0}
    w = constant {1}[{2},{3}]
    b = constant {1}[1,{2},1,1]
    c = conv x w {4}
    s = add c b
    {5}
    return y)",
                     x, x.substr(0, x.find('[')), filters, filter, window, rest);
}

/// Makes the layer before it store with the channels last, as within a network.
const std::string kChannelsLast = "y = transpose r perm=[0,2,3,1]";

TEST(CpuProducts, WinogradAtEveryRemainderOfATile) {
  for (const auto& [height, width] : {std::pair{1, 1}, {2, 7}, {5, 4}, {11, 30}}) {
    EXPECT_THAT(check_every_tactic(conv("f32[n,16,h,w]", 21, "16,3,3", kPlain),
                                   {{"n", 2}, {"h", height}, {"w", width}}),
                IsSupersetOf({"cpu.panels", "cpu.winograd2", "cpu.winograd4"}));
  }
}

TEST(CpuProducts, WinogradWithGroupsUnevenPaddingAndHalves) {
  const std::string uneven = "size=[3,3] step=[1,1] dilation=[1,1] before=[0,3] after=[2,0]";
  for (const std::string& text :
       {conv("f32[1,32,9,6]", 160, "16,3,3", kPlain + " groups=2", "r = relu s\n" + kChannelsLast),
        conv("f32[1,16,7,6]", 16, "16,3,3", uneven), conv("f16[1,16,6,6]", 32, "16,3,3", kPlain)}) {
    EXPECT_THAT(check_every_tactic(text), Contains("cpu.winograd4"));
  }
}

TEST(CpuProducts, WinogradOnCodesIsExact) {
  for (const int zero : {0, -128}) {
    EXPECT_THAT(check_every_tactic(coded_conv("i8", "2,32,7,5", {20, 32, 3, 3}, kPlain, zero)),
                Contains("cpu.winograd2"));
  }
}

TEST(CpuProducts, CodesAtEveryRemainderOfAWord) {
  for (const int depth : {33, 34, 35, 36, 1100}) {
    for (const int zero : {0, -128}) check_every_tactic(coded_dense("i8", "11", depth, 48, zero));
  }
}

TEST(CpuProducts, LargeCodesDoNotSaturate) {
  // Each row repeats a few codes, whose pairs lie on both sides of what int16 can hold.
  const std::vector<std::vector<std::uint8_t>> rows{
      {255},         {0},   {128}, {128, 129}, {255, 1}, {2, 255}, {255, 255, 0, 0, 0},
      {129, 129, 7}, {3, 4}};
  for (const int depth : {2, 31, 64, 262, 2309}) {
    for (const int weight : {-128, 127}) {
      const ir::Graph graph = ir::parse_graph(fmt::format(R"(
        x = input u8[9,{0}]
        w = constant i8[{0},24] values=[{1}]
        y = matmul x w codes=true
        return y)",
                                                          depth, weight));
      const std::vector<Tensor> inputs = random_inputs(graph, {});
      for (int64_t i = 0; i < inputs[0].size(); ++i)
        inputs[0].data<std::uint8_t>()[i] = rows[i / depth][i % depth % rows[i / depth].size()];
      check_every_tactic(graph, inputs);
    }
  }
}

TEST(CpuProducts, CodesUnderAWindowOfOneThatSteps) {
  for (const char* window :
       {"step=[2,3] before=[0,0] after=[0,0]", "step=[2,2] before=[1,0] after=[0,3]"}) {
    for (const int zero : {0, -128}) {
      check_every_tactic(coded_conv("i8", "2,36,7,8", {20, 36, 1, 1},
                                    fmt::format("size=[1,1] dilation=[1,1] {}", window), zero));
    }
  }
}

TEST(CpuProducts, OnlyUnsignedCodesWithAZeroPointAreShifted) {
  for (const auto& [codes, zero, shifted] :
       {std::tuple{"u8", 0, false}, {"u8", 100, true}, {"i8", -128, false}, {"i8", 5, false}}) {
    for (const std::string& text : {coded_dense(codes, "11", 40, 24, zero),
                                    coded_conv(codes, "1,32,4,5", {20, 32, 3, 3}, kPlain, zero)}) {
      const kernel::Program program =
          kernel::lower(ir::parse_graph(text), cpu::create_backend(1)->target());
      EXPECT_EQ(std::ranges::any_of(program.steps,
                                    [](const kernel::Step& step) {
                                      return step.problem.product() != nullptr &&
                                             step.problem.product()->shifted;
                                    }),
                shifted)
          << text;
      check_every_tactic(text);
    }
  }
}

TEST(CpuProducts, DepthwiseAndNarrowGroups) {
  const std::string wide = "size=[5,5] step=[2,2] dilation=[1,2] before=[2,7] after=[1,3]";
  const std::string silu = "g = sigmoid s\ny = mul s g";
  for (const std::string& text :
       {conv("f32[2,48,6,17]", 48, "1,3,3", kPlain + " groups=48", "r = relu s\n" + kChannelsLast),
        conv("f32[1,19,9,21]", 19, "1,5,5", wide + " groups=19", silu),
        conv("f32[1,16,8,14]", 16, "1,5,5", square(5) + " groups=16",
             "g = sigmoid s\nr = mul s g\n" + kChannelsLast),
        conv("f32[1,16,3,16]", 16, "1,7,7", square(7) + " groups=16"),
        conv("f16[1,32,4,9]", 32, "1,3,3", kPlain + " groups=32"),
        conv("f32[1,1600,2,3]", 1600, "1,3,3", kPlain + " groups=1600", silu),
        conv("f32[1,32,5,8]", 32, "4,3,3", kPlain + " groups=8", "r = relu s\n" + kChannelsLast),
        conv("f32[1,20,5,8]", 20, "4,3,3", kPlain + " groups=5")}) {
    EXPECT_THAT(check_every_tactic(text), Contains("cpu.depthwise"));
  }
}

TEST(CpuProducts, RollingAtEveryKindOfRim) {
  const std::string clamped = R"(
    high = constant f32[1,1,1,1] values=[0.5]
    q = relu s
    r = min q high
    )" + kChannelsLast;
  for (const char* window : {"step=[1,1] dilation=[1,1] before=[1,1] after=[1,1]",
                             "step=[2,2] dilation=[1,1] before=[1,1] after=[1,1]",
                             "step=[3,2] dilation=[2,1] before=[2,0] after=[3,2]",
                             "step=[1,1] dilation=[1,1] before=[4,3] after=[0,0]"}) {
    const std::string text =
        conv("f32[n,32,h,w]", 32, "1,3,3", fmt::format("size=[3,3] {} groups=32", window), clamped);
    for (const auto& [height, width] : {std::pair{1, 1}, {2, 2}, {5, 34}, {23, 35}}) {
      EXPECT_THAT(check_every_tactic(text, {{"n", 2}, {"h", height}, {"w", width}}),
                  Contains("cpu.roll"));
    }
  }
  const std::string flat =
      "size=[1,3] step=[1,1] dilation=[1,1] before=[0,0] after=[0,0] groups=16";
  const ir::Graph graph = ir::parse_graph(conv("f32[1,16,3,9]", 16, "1,1,3", flat, clamped));
  const std::vector<Tensor> inputs = random_inputs(graph, {});
  inputs[0].data<float>()[4] = NAN;
  EXPECT_THAT(check_every_tactic(graph, inputs), Contains("cpu.roll"));
}

TEST(CpuProducts, SweepsAtEveryRemainderOfAStripAndAPanel) {
  for (const char* rest : {"y = relu s", "t = add s r\ny = relu t", "g = sigmoid s\ny = mul s g"}) {
    for (const auto& [depth, columns] : {std::pair{1, 16}, {24, 48}, {101, 352}}) {
      const std::string text = fmt::format(R"(
        x = input f32[n,{0}]
        r = input f32[n,{1}]
        w = constant f32[{0},{1}]
        b = constant f32[1,{1}]
        p = matmul x w
        s = add p b
        {2}
        return y)",
                                           depth, columns, rest);
      for (const int rows : {1, 2, 3, 9, 230})
        EXPECT_THAT(check_every_tactic(text, {{"n", rows}}), Contains("cpu.sweep"));
    }
  }
  for (const std::string& text :
       {conv("f32[2,3,9,10]", 32, "3,3,3", kPlain, "r = relu s\n" + kChannelsLast),
        conv("f32[1,40,5,6]", 160, "20,3,3", kPlain + " groups=2",
             "r = relu s\n" + kChannelsLast)}) {
    EXPECT_THAT(check_every_tactic(text), Contains("cpu.sweep"));
  }
}

TEST(CpuProducts, ShallowWindowsJoinTheirLastAxis) {
  for (const char* window : {"size=[7,7] step=[2,2] dilation=[1,1] before=[3,3] after=[3,3]",
                             "size=[7,7] step=[7,9] dilation=[2,1] before=[0,8] after=[0,0]"}) {
    check_every_tactic(conv("f32[2,3,h,w]", 16, "3,7,7", window), {{"h", 15}, {"w", 22}});
  }
}

TEST(CpuProducts, WinogradStemsAtEveryRemainderOfABand) {
  const std::string usual = "size=[7,7] step=[2,2] dilation=[1,1] before=[3,3] after=[3,3]";
  for (const auto& [height, width] : {std::pair{1, 1}, {4, 9}, {13, 3}, {16, 55}, {17, 12}}) {
    EXPECT_THAT(check_every_tactic(conv("f32[n,3,h,w]", 70, "3,7,7", usual),
                                   {{"n", 2}, {"h", height}, {"w", width}}),
                Contains("cpu.winograd_stem"));
  }
  for (const std::string& text :
       {conv("f16[1,3,20,20]", 64, "3,7,7", usual, "r = relu s\n" + kChannelsLast),
        conv("f32[1,1,19,8]", 16, "1,6,2",
             "size=[6,2] step=[2,1] dilation=[1,1] before=[0,1] after=[5,0]"),
        conv("f32[1,15,9,14]", 8, "15,8,5",
             "size=[8,5] step=[2,3] dilation=[1,1] before=[21,0] after=[18,2]")}) {
    EXPECT_THAT(check_every_tactic(text), Contains("cpu.winograd_stem"));
  }
}

TEST(CpuProducts, TapsThatLieWhollyInThePadding) {
  const std::string wide = "size=[3,3] step=[1,1] dilation=[1,1] before=[4,9] after=[3,8]";
  check_every_tactic(conv("f32[2,24,3,4]", 64, "24,3,3", wide));
  for (const int zero : {0, -128})
    check_every_tactic(coded_conv("i8", "2,36,3,4", {64, 36, 3, 3}, wide, zero));
}

TEST(CpuProducts, TailsSaturateAnyFloatIntoCodes) {
  for (const char* codes : {"i8", "u8"}) {
    for (const char* map : {"relu s", "max s low", "min s low"}) {
      const ir::Graph graph =
          ir::parse_graph(fmt::format(R"(
            x = input f32[7,1]
            r = input f32[7,80]
            w = constant f32[1,80] values=[1]
            low = constant f32[1,1] values=[3]
            p = matmul x w
            s = add p r
            y = {}
            {}return z_codes)",
                                      map, through_codes("z", "y", 2, codes, 1)));
      const std::vector<Tensor> inputs = random_inputs(graph, {});
      const std::array<float, 13> values{NAN,  INFINITY, -INFINITY, 3e9,   -3e9,   7e4,  -7e4,
                                         0.5F, 1.5F,     -2.5F,     127.5, -128.5, 255.5};
      std::fill_n(inputs[0].data<float>(), inputs[0].size(), 0.0F);
      for (int64_t i = 0; i < inputs[1].size(); ++i)
        inputs[1].data<float>()[i] = values[i % values.size()];
      check_every_tactic(graph, inputs);
    }
  }
}

TEST(CpuProducts, TailsInEveryOrderKeepNaNs) {
  for (const char* rest :
       {"a = mul p k\nc = add a b\nd = add c r\ne = max d low\ny = min e high",
        "a = add p r\nc = add a b\ny = mul c k", "a = min p high\ny = max a low",
        "a = relu p\ny = add a p", "a = max p high\ny = min a low", "a = add p p\ny = relu a",
        "a = mul p r\ny = add b a", "g = sigmoid p\ny = mul g p",
        "g = sigmoid p\na = mul p g\ny = add a g", "g = sigmoid p\na = mul p g\ny = add a r"}) {
    const ir::Graph graph = ir::parse_graph(fmt::format(R"(
      x = input f32[13,70]
      r = input f32[13,32]
      w = constant f32[70,32]
      k = constant f32[1,32]
      b = constant f32[1,32]
      low = constant f32[1,1] values=[-0.5]
      high = constant f32[1,1] values=[1.5]
      p = matmul x w
      {}
      return y)",
                                                        rest));
    const std::vector<Tensor> inputs = random_inputs(graph, {});
    inputs[0].data<float>()[75] = NAN;
    check_every_tactic(graph, inputs);
  }
}

TEST(CpuProducts, WeightsOfEachTypeAtFewAndManyRows) {
  for (const char* type : {"f32", "f16", "bf16"}) {
    for (const int rows : {1, 2, 3, 20}) {
      check_every_tactic(
          fmt::format("x = input {0}[n,200]\nw = constant {0}[200,330]\ny = matmul x w\nreturn y",
                      type),
          {{"n", rows}});
    }
  }
}

TEST(CpuProducts, OneRowReadsTransposedWeightsAsTheyAre) {
  for (const int columns : {601, 608}) {
    const std::string text = fmt::format(R"(
      x = input f32[1,80]
      t = constant f32[{0},80]
      b = constant f32[1,{0}]
      w = transpose t perm=[1,0]
      p = matmul x w
      y = add p b
      return y)",
                                         columns);
    EXPECT_THAT(check_every_tactic(text), ElementsAre("cpu.dots"));
  }
}

TEST(CpuProducts, QuantizedWeightsStayCodes) {
  for (const std::string& text : {packed_dense("f32", "u4", "n", 328, 150, 64, true),
                                  packed_dense("f32", "i4", "n", 64, 16, 16, false),
                                  packed_dense("f32", "i8", "n", 136, 17, 0, false),
                                  packed_dense("f32", "u8", "n", 264, 144, 256, true)}) {
    for (const int rows : {1, 2, 3, 100})
      EXPECT_THAT(check_every_tactic(text, {{"n", rows}}), ElementsAre("cpu.coded"));
  }
}

TEST(CpuProducts, SmallLayersAreNotTimedAndBadTacticsAreRefused) {
  const auto backend = cpu::create_backend(2);
  const ir::Graph graph =
      ir::parse_graph("x = input f32[4,8]\nw = constant f32[8,8]\ny = matmul x w\nreturn y");
  const kernel::Problem problem = kernel::lower(graph, backend->target()).steps.back().problem;
  EXPECT_THAT(backend->candidates(problem, {}, {}), ElementsAre("cpu.panels"));
  backend::CodeCache code;
  for (const char* tactic : {"cpu.winograd4", "cpu.depthwise", "cpu.roll", "cpu.panels:rows=0",
                             "cpu.panels:depth=7", "cpu.panels:rows=x", "cpu.panels:wide=1"}) {
    EXPECT_THROW(backend->prepare(problem, {}, tactic, code), Error) << tactic;
  }
}

}  // namespace
}  // namespace burnish::testing::cpu_products_cases

// Casts and bit operations, which every backend must get right to the last bit.
#include <random>

#include "backend_suite.h"
#include "core/tensor.h"
#include "cuda/compiler.h"
#include "cuda/source.h"
#include "kernel/lower.h"

namespace burnish::testing::backend_bits_cases {
namespace {

/// Hashes many results into one integer, so that a few kernels check them all.
class Checksum {
 public:
  explicit Checksum(const std::string& inputs) : text_(inputs + "\n") {}

  std::string add(const std::string& expression) {
    text_ += fmt::format("t{} = {}\n", count_, expression);
    return fmt::format("t{}", count_++);
  }
  std::string cast(const std::string& x, DType dtype, const char* function = "cast") {
    return add(fmt::format("{} {} dtype={}", function, x, short_name(dtype)));
  }
  void mix(const std::string& integer) {
    const std::string wide = cast(integer, DType::uint64);
    const auto triple = [&] {
      return add("add " + total_ + " " + add("add " + total_ + " " + total_));
    };
    total_ = total_.empty() ? wide : add("add " + triple() + " " + wide);
  }
  /// NaN counts as one value, whatever its bits.
  void mix_float(const std::string& x) {
    const std::string bits = cast(x, DType::int32, "bit_cast");
    const std::string nan = add("is_nan " + x);
    mix(add(fmt::format("select {} {} {}", nan, cast(nan, DType::int32), bits)));
  }
  ir::Graph graph() const { return ir::parse_graph(text_ + "return " + total_); }

 private:
  std::string text_;
  std::string total_;
  int count_ = 0;
};

ir::Graph narrow_casts() {
  Checksum sum("x = input f64[n]\nk = input i64[n]");
  const std::string single = sum.cast("x", DType::float32);
  const std::string byte = sum.cast("k", DType::uint8);
  for (auto dtype = DType::float8_e4m3fn; dtype <= DType::uint2;
       dtype = static_cast<DType>(static_cast<int>(dtype) + 1)) {
    for (const std::string& source : {std::string("x"), single, std::string("k")}) {
      sum.mix(sum.cast(sum.cast(source, dtype), DType::uint8, "bit_cast"));
    }
    sum.mix_float(sum.cast(sum.cast(byte, dtype, "bit_cast"), DType::float32));
  }
  for (const DType half : {DType::float16, DType::bfloat16}) {
    sum.mix_float(sum.cast(sum.cast("x", half), DType::float32));
    sum.mix(sum.cast(sum.cast("k", half), DType::uint16, "bit_cast"));
  }
  return sum.graph();
}

ir::Graph bit_operations() {
  Checksum sum("a = input i64[n]\nb = input i64[n]");
  for (const DType dtype :
       {DType::int8, DType::uint16, DType::int32, DType::int64, DType::uint64}) {
    const std::string a = sum.cast("a", dtype);
    const std::string b = sum.cast("b", dtype);
    for (const char* function : {"bit_and", "bit_or", "bit_xor", "shift_left", "shift_right"}) {
      sum.mix(sum.add(fmt::format("{} {} {}", function, a, b)));
    }
  }
  const std::string small = sum.cast("b", DType::float64);
  sum.mix(sum.cast(small, DType::int64, "bit_cast"));
  sum.mix(sum.cast(sum.cast("b", DType::uint8), DType::boolean, "bit_cast"));
  const std::string zero = sum.add("sub " + small + " " + small);
  sum.mix(sum.cast(sum.add("expm1 " + sum.add("log1p " + zero)), DType::int32));
  return sum.graph();
}

Tensor counting_from(int64_t first, int64_t count) {
  Shape values;
  for (int64_t i = 0; i < count; ++i) values.push_back(first + i);
  return integer_tensor({count}, values);
}

TEST_P(Backends, NarrowCastsAreExact) {
  std::vector<double> values{0, -0.0, INFINITY, -INFINITY, NAN, 1e300, 1e-300, 0x1p-127, 0x1p127};
  // Every tie of the narrow types, one of each 16-bit type, and the doubles on either side.
  for (int exponent = -20; exponent <= 17; ++exponent) {
    for (const double step : {0., 1., 2., 3., 4., 6., 8., 12., 13., 14., 15., 0x1p-4, 0x1p-7}) {
      const double tie = std::ldexp(1 + step / 16, exponent);
      values.insert(values.end(), {tie, -tie, std::nextafter(tie, 0), std::nextafter(tie, 1e9)});
    }
  }
  const Tensor x(DType::float64, {std::ssize(values)});
  std::ranges::copy(values, x.data<double>());
  check_on(narrow_casts(), {x, counting_from(-500, x.size())});
}

TEST_P(Backends, BitOperationsAreExact) {
  const Tensor counts = counting_from(-5, 80);
  const Tensor bits(DType::int64, counts.shape());
  std::generate_n(bits.data<int64_t>(), bits.size(), std::mt19937_64(1));
  check_on(bit_operations(), {bits, counts});
}

TEST_P(Backends, ABitCastSeesTheTypeOfItsOperandAndNotOfItsRegister) {
  const Tensor x = counting_from(1, 8).reshaped({2, 4}).converted(DType::float16);
  check_on(ir::parse_graph(R"(
    x = input f16[2,4]
    total = reduce x kind=sum axes=[1]
    narrow = bit_cast total dtype=u16
    single = cast x dtype=f32
    wide = bit_cast single dtype=u32
    return narrow wide)"),
           {x});
}

TEST(NvrtcBits, CompilesTheCastsAndBitOperations) {
  const cuda::Hardware hardware{90, 132, 227 * 1024};
  for (const ir::Graph& graph : {narrow_casts(), bit_operations()}) {
    for (const kernel::Step& step : kernel::lower(graph, {.vector_operands = true}).steps) {
      const std::string tactic = cuda::own_tactics(step.problem, {{"n", 9}}, hardware, 1).front();
      const cuda::KernelSource source = cuda::generate(step.problem, tactic, hardware);
      EXPECT_TRUE(cuda::compile(source.text, hardware.capability).starts_with("\177ELF"));
    }
  }
}

}  // namespace
}  // namespace burnish::testing::backend_bits_cases

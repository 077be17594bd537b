// Reductions with few results, which Hopper spreads over the blocks of a cluster.
#include "backend_suite.h"

namespace burnish::testing::backend_long_reduction_cases {
namespace {

TEST_P(Backends, FewLongRows) {
  check_on_hardware("x = input f32[3,n]\ny = softmax x axis=1\nreturn y", {{"n", 50'257}});
  check_on_hardware("x = input f16[2,40960]\ny = norm x axes=[1] epsilon=1e-5\nreturn y");
  check_on_hardware("x = input i64[70001]\ny = reduce x kind=sum axes=[0]\nreturn y");
}

TEST_P(Backends, FewLongColumns) {
  check_on_hardware("x = input f16[12544,40]\ny = reduce x kind=mean axes=[0]\nreturn y");
  check_on_hardware("x = input f64[n,3]\ny = softmax x axis=0\nreturn y", {{"n", 9001}});
}

}  // namespace
}  // namespace burnish::testing::backend_long_reduction_cases

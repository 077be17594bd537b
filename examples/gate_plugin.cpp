// A plugin with one operator, for the CPU and CUDA. It needs neither nvcc nor libburnish:
//   g++ -std=c++17 -O2 -shared -fPIC -Iinclude examples/gate_plugin.cpp -o libgate_plugin.so
#include <burnish/plugin.h>
#include <dlfcn.h>

#include <array>
#include <functional>
#include <numeric>

namespace {

using burnish::plugin::Attributes;
using burnish::plugin::RunCall;
using burnish::plugin::ShapeCall;
using burnish::plugin::Type;

// With nvcc, this would be a __global__ function, launched with <<<blocks, threads, 0, stream>>>.
constexpr const char* kGatePtx = R"(
.version 7.0
.target sm_75
.address_size 64

.visible .entry gate(.param .u64 x_param, .param .u64 y_param, .param .u64 count_param,
                     .param .u64 width_param, .param .f32 slope_param) {
  .reg .pred %p;
  .reg .u32 %block, %threads, %thread;
  .reg .u64 %i, %lane, %x, %y, %count, %width, %at;
  .reg .f32 %value, %gate, %slope;

  mov.u32 %block, %ctaid.x;
  mov.u32 %threads, %ntid.x;
  mov.u32 %thread, %tid.x;
  cvt.u64.u32 %lane, %thread;
  mad.wide.u32 %i, %block, %threads, %lane;
  ld.param.u64 %count, [count_param];
  setp.ge.u64 %p, %i, %count;
  @%p ret;

  ld.param.u64 %x, [x_param];
  ld.param.u64 %width, [width_param];
  div.u64 %at, %i, %width;
  mad.lo.u64 %at, %at, %width, %i;
  mad.lo.u64 %x, %at, 4, %x;
  ld.f32 %value, [%x];
  mad.lo.u64 %x, %width, 4, %x;
  ld.f32 %gate, [%x];

  ld.param.f32 %slope, [slope_param];
  setp.lt.f32 %p, %gate, 0f00000000;
  @%p mul.rn.f32 %gate, %gate, %slope;
  mul.rn.f32 %value, %value, %gate;
  ld.param.u64 %y, [y_param];
  mad.lo.u64 %y, %i, 4, %y;
  st.f32 [%y], %value;
  ret;
}
)";

/// The kernel, through the CUDA driver. A CUlibrary serves every context, so one is enough.
class GateKernel {
 public:
  GateKernel() : driver_(dlopen("libcuda.so.1", RTLD_LAZY)) {
    if (driver_ == nullptr) throw std::runtime_error("the CUDA driver was not found");
    void* library = nullptr;
    call("cuLibraryLoadData", &library, kGatePtx, kNone, kNone, 0U, kNone, kNone, 0U);
    call("cuLibraryGetKernel", &kernel_, library, "gate");
  }

  void launch(std::int64_t threads, void* stream, void** arguments) const {
    constexpr unsigned kBlock = 256;
    const auto blocks = static_cast<unsigned>((threads + kBlock - 1) / kBlock);
    call("cuLaunchKernel", kernel_, blocks, 1U, 1U, kBlock, 1U, 1U, 0U, stream, arguments, kNone);
  }

 private:
  static constexpr void* kNone = nullptr;

  template <class... Arguments>
  void call(const std::string& name, Arguments... arguments) const {
    const auto function = reinterpret_cast<int (*)(Arguments...)>(dlsym(driver_, name.c_str()));
    if (function == nullptr) throw std::runtime_error("the CUDA driver lacks " + name);
    if (const int status = function(arguments...); status != 0) {
      throw std::runtime_error(name + " gave CUDA error " + std::to_string(status));
    }
  }

  void* driver_;
  void* kernel_ = nullptr;
};

/// Splits the last axis into values and gates, and gives value * leaky_relu(gate, slope).
class Gate {
 public:
  static constexpr const char* kName = "com.example.Gate";

  explicit Gate(const Attributes& attributes)
      : slope_(static_cast<float>(attributes.real("slope", 0))) {}

  void shape_rule(const ShapeCall& call) const {
    Type type = call.input(0);
    if (type.dtype != BURNISH_FLOAT32 || type.shape.empty()) {
      throw std::invalid_argument("its input must be float32, with at least one axis");
    }
    call.require_equal(type.shape.back() % 2, 0);
    type.shape.back() = type.shape.back() / 2;
    call.set_output(0, type);
  }

  void run_cpu(const RunCall& call) const {
    const auto [x, y, count, width] = operands(call);
    for (std::int64_t i = 0; i < count; ++i) {
      const float* value = x + i + i / width * width;
      const float gate = value[width];
      y[i] = *value * (gate < 0 ? gate * slope_ : gate);
    }
  }

  void run_cuda(const RunCall& call) const {
    static const GateKernel kernel;
    auto [x, y, count, width] = operands(call);
    float slope = slope_;
    std::array<void*, 5> arguments{&x, &y, &count, &width, &slope};
    if (count > 0) kernel.launch(count, call.stream, arguments.data());
  }

 private:
  struct Operands {
    const float* x;
    float* y;
    std::int64_t count;  // Of the output's elements.
    std::int64_t width;  // Of its last axis.
  };

  static Operands operands(const RunCall& call) {
    const BurnishTensor& y = call.outputs[0];
    return {static_cast<const float*>(call.inputs[0].data), static_cast<float*>(y.data),
            std::accumulate(y.shape, y.shape + y.rank, std::int64_t{1}, std::multiplies<>()),
            y.shape[y.rank - 1]};
  }

  float slope_;
};

}  // namespace

const BurnishPlugin* burnish_plugin() {
  static const BurnishPlugin plugin = burnish::plugin::define<Gate>("gate", /*version=*/1);
  return &plugin;
}

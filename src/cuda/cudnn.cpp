// cuDNN as a tactic for convolution and attention. Its plans are per shape, so it serves static
// problems.
#include <algorithm>
#include <mutex>

#include "core/fail.h"
#include "core/hash.h"
#include "cuda/cudnn_graph.h"
#include "cuda/library_product.h"
#include "cuda/rival.h"
#include "cuda/schedules.h"

namespace burnish::cuda {
namespace {

using kernel::Operand;
using kernel::Problem;

/// A matrix with a row for each output pixel, as [image, channel, spatial].
cudnn::Layout pixel_layout(const Shape& shape, int64_t stride) {
  Shape strides(shape.size(), 1);
  for (size_t i = shape.size(); i-- > 2;) strides[i] = std::exchange(stride, stride * shape[i]);
  strides[0] = stride;
  return {shape, strides};
}

cudnn::Convolution describe_convolution(const Problem& problem) {
  const kernel::Product& p = *problem.product();
  const PlainEpilogue epilogue = split_epilogue(problem).absorbed;
  const int64_t filters = (p.batch * p.columns).value();
  cudnn::Convolution conv{p.dtype, p.tf32};
  conv.x = {{p.images.value(), (p.batch * p.depth).value()}, {p.a.strides[1].value(), 1}};
  Shape weight{filters, p.depth.value()};
  Shape result{p.images.value(), filters};
  std::vector<kernel::WindowAxis> window = p.window;
  Shape strides = evaluate(Dims(p.a.strides.begin() + 3, p.a.strides.end()), {});
  // cuDNN has no 1-D convolution, so that is a 2-D one of height 1.
  if (window.size() == 1) {
    strides.insert(strides.begin(), strides[0] * window[0].input.value());
    window.insert(window.begin(), {1, 1});
  }
  for (size_t i = 0; i < window.size(); ++i) {
    const kernel::WindowAxis& axis = window[i];
    conv.x.shape.push_back(axis.input.value());
    conv.x.strides.push_back(strides[i]);
    weight.push_back(axis.size);
    result.push_back(axis.output.value());
    conv.step.push_back(axis.step);
    conv.dilation.push_back(axis.dilation);
    conv.before.push_back(axis.before.value());
    // Any padding in this range gives the same result, and the fast engines want both sides equal.
    const int64_t least = ((axis.output - 1) * axis.step + (axis.size - 1) * axis.dilation + 1 -
                           axis.before - axis.input)
                              .value();
    conv.after.push_back(std::clamp(conv.before.back(), least, least + axis.step - 1));
  }
  conv.w = pixel_layout(weight, weight[1]);
  conv.y = pixel_layout(result, epilogue.result.strides[1].value());
  if (epilogue.residual)
    conv.residual = pixel_layout(result, epilogue.residual->strides[1].value());
  if (epilogue.bias) {
    Shape shape(result.size(), 1);
    shape[1] = filters;
    conv.bias = pixel_layout(shape, filters);
  }
  conv.relu = epilogue.relu;
  return conv;
}

cudnn::Attention describe_attention(const kernel::AttentionProblem& a) {
  const auto layout = [&](const Operand& operand, Dim heads, Dim length, int64_t width) {
    cudnn::Layout result{evaluate({a.batch, heads, length, width}, {}),
                         evaluate(operand.strides, {})};
    result.strides.push_back(1);
    return result;
  };
  return {a.dtype,
          layout(a.q, a.heads, a.queries, a.width),
          layout(a.k, a.key_heads, a.keys, a.width),
          layout(a.v, a.key_heads, a.keys, a.value_width),
          layout(a.result, a.heads, a.queries, a.value_width),
          static_cast<float>(a.scale)};
}

std::optional<cudnn::Operation> describe(const Problem& problem) {
  if (!problem.symbols().empty()) return std::nullopt;
  // Masks stay with our kernel, which gives a fully masked row the value that the model does.
  if (const auto* a = problem.attention(); a != nullptr) {
    // A plan keeps its addresses, and those of the caller's memory change from run to run.
    const auto suits = [&](const Operand& x) {
      return is_aligned(x, a->dtype) && problem.slots[x.slot].role != kernel::Role::input;
    };
    const bool served = is_half(a->dtype) && !a->bias && !a->key_counts &&
                        std::ranges::all_of(std::array{a->q, a->k, a->v, a->result}, suits);
    return served ? std::optional<cudnn::Operation>(describe_attention(*a)) : std::nullopt;
  }
  const kernel::Product* p = problem.product();
  if (p == nullptr || !is_float(p->dtype) || p->window.empty() || p->window.size() > 3 ||
      !has_aligned_starts(*p)) {
    return std::nullopt;
  }
  return describe_convolution(problem);
}

struct StoredPlan {
  std::string key;
  cudnn::Plan plan;
};

class ConvolutionRoutine final : public LibraryProduct {
 public:
  ConvolutionRoutine(const Gpu& gpu, const Problem& problem, StoredPlan plan,
                     backend::CodeCache& code)
      : LibraryProduct(gpu, problem, {}, code), stored_(std::move(plan)) {}

  std::vector<std::string> code_keys() const override {
    std::vector<std::string> keys = LibraryProduct::code_keys();
    keys.push_back(stored_.key);
    return keys;
  }

 private:
  size_t library_workspace() const override { return stored_.plan.workspace(); }

  LibraryLaunch bind(const Addresses& at, const Sizes& /*sizes*/) const override {
    return [this, at](CUstream stream) {
      stored_.plan.run({at.a, at.b, at.result, at.bias, at.residual}, at.workspace, stream);
    };
  }

  StoredPlan stored_;
};

class AttentionRoutine final : public Routine {
 public:
  AttentionRoutine(kernel::AttentionProblem problem, StoredPlan plan)
      : problem_(std::move(problem)), stored_(std::move(plan)) {}

  size_t workspace(const Sizes& /*sizes*/) const override { return stored_.plan.workspace(); }
  std::vector<std::string> code_keys() const override { return {stored_.key}; }

  void emit(const backend::Call& call, const Sizes& sizes, Launches& launches) const override {
    std::vector<void*> addresses;
    for (const Operand& operand : {problem_.q, problem_.k, problem_.v, problem_.result}) {
      addresses.push_back(address_of(operand, problem_.dtype, call, sizes));
    }
    launches.emplace_back([this, addresses, scratch = call.workspace](CUstream stream) {
      stored_.plan.run(addresses, scratch, stream);
    });
  }

 private:
  kernel::AttentionProblem problem_;
  StoredPlan stored_;
};

class Cudnn final : public Rival {
 public:
  explicit Cudnn(Gpu gpu) : gpu_(std::move(gpu)) {}

  std::string name() const override { return "cudnn"; }

  std::vector<std::string> variants(const Problem& problem, const Sizes& /*sizes*/,
                                    const backend::SearchOptions& options) override {
    const std::optional<cudnn::Operation> operation = describe(problem);
    if (!operation) return {};
    // An engine that compiles takes up to a second. Attention has no other kind.
    const bool attention = problem.attention() != nullptr;
    return cudnn::suggest(*handle(), *operation,
                          attention ? (options.level + 1) / 2 : options.level + 1,
                          attention || options.level > 3);
  }

  std::shared_ptr<const Routine> prepare(const Problem& problem, const Sizes& /*sizes*/,
                                         const std::string& variant,
                                         backend::CodeCache& code) override {
    const std::optional<cudnn::Operation> operation = describe(problem);
    if (!operation) fail<Error>("cuDNN does not serve this {}", problem.kind());
    const std::string key = digest(fmt::format("cudnn {} {} {} {}", cudnn::version(*handle()),
                                               gpu_.name, variant, problem.key()));
    backend::CodeCache::Code stored = code.find(key);
    if (!stored) {
      code.count_compilation();
      stored = code.insert(key, cudnn::build_plan(*handle(), *operation, variant));
    }
    StoredPlan plan{key, {handle(), *stored}};
    if (problem.attention() != nullptr)
      return std::make_shared<AttentionRoutine>(*problem.attention(), std::move(plan));
    return std::make_shared<ConvolutionRoutine>(gpu_, problem, std::move(plan), code);
  }

 private:
  std::shared_ptr<cudnn::Handle> handle() {
    const std::scoped_lock lock(mutex_);
    if (!handle_) handle_ = cudnn::create_handle();
    return handle_;
  }

  Gpu gpu_;
  std::mutex mutex_;
  std::shared_ptr<cudnn::Handle> handle_;
};

}  // namespace

std::unique_ptr<Rival> create_cudnn(const Gpu& gpu) { return std::make_unique<Cudnn>(gpu); }

}  // namespace burnish::cuda

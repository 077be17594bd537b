// cuBLASLt as a tactic for matrix products and for convolutions with a one-pixel window.
#include <cublasLt.h>

#include <algorithm>
#include <charconv>
#include <mutex>

#include "core/fail.h"
#include "core/text.h"
#include "cuda/capture.h"
#include "cuda/installation.h"
#include "cuda/library_product.h"
#include "cuda/product_text.h"
#include "cuda/rival.h"
#include "cuda/schedules.h"

namespace burnish::cuda {
namespace {

using kernel::Product;

// clang-format off
#define BURNISH_CUBLAS_FUNCTIONS(X) \
  X(cublasLtCreate) X(cublasLtDestroy) X(cublasLtGetStatusName) X(cublasLtMatmul) X(cublasLtMatmulDescCreate) \
  X(cublasLtMatmulDescDestroy) X(cublasLtMatmulDescSetAttribute) X(cublasLtMatrixLayoutCreate) \
  X(cublasLtMatrixLayoutDestroy) X(cublasLtMatrixLayoutSetAttribute) X(cublasLtMatmulPreferenceCreate) \
  X(cublasLtMatmulPreferenceDestroy) X(cublasLtMatmulPreferenceSetAttribute) \
  X(cublasLtMatmulAlgoGetHeuristic) X(cublasLtMatmulAlgoCheck)
// clang-format on

struct Api {
  Api() {
    const Library library = open_component(Component::cublaslt, driver_version());
    BURNISH_CUBLAS_FUNCTIONS(BURNISH_FIND_FUNCTION)
  }
  BURNISH_CUBLAS_FUNCTIONS(BURNISH_DECLARE_FUNCTION)
};

const Api& api() {
  static const Api instance;
  return instance;
}

void check(cublasStatus_t status) {
  if (status != CUBLAS_STATUS_SUCCESS)
    fail<DeviceError>("cuBLASLt reported {}", api().cublasLtGetStatusName(status));
}

template <class Handle, class Key, class Value>
void set(cublasStatus_t (*setter)(Handle, Key, const void*, size_t), Handle handle, Key key,
         Value value) {
  check(setter(handle, key, static_cast<const void*>(&value), sizeof(value)));
}

/// The elements between rows of `a`, if the product is a plain one that the library takes.
std::optional<Dim> row_stride(const Product& p) {
  const std::optional<Dim> stride = matrix_row_stride(p);
  const bool usable = stride && p.b.strides[2] == 1 && provably_le(p.depth, *stride) &&
                      provably_le(p.depth, p.b.strides[1]) && provably_le(1, p.depth) &&
                      has_aligned_starts(p);
  return usable ? stride : std::nullopt;
}

/// The product at one shape. The library is column-major, so it computes resultᵀ = b aᵀ.
class Description {
 public:
  Description(const Product& p, const PlainEpilogue& epilogue, const Sizes& sizes,
              const void* bias) {
    const Api& lt = api();
    cublasLtMatmulDesc_t operation = nullptr;
    check(lt.cublasLtMatmulDescCreate(
        &operation, p.tf32 && !is_half(p.dtype) ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F,
        CUDA_R_32F));
    operation_ = {operation, lt.cublasLtMatmulDescDestroy};
    set(lt.cublasLtMatmulDescSetAttribute, operation, CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T);
    set(lt.cublasLtMatmulDescSetAttribute, operation, CUBLASLT_MATMUL_DESC_EPILOGUE,
        epilogue.bias ? (epilogue.relu ? CUBLASLT_EPILOGUE_RELU_BIAS : CUBLASLT_EPILOGUE_BIAS)
                      : (epilogue.relu ? CUBLASLT_EPILOGUE_RELU : CUBLASLT_EPILOGUE_DEFAULT));
    if (epilogue.bias)
      set(lt.cublasLtMatmulDescSetAttribute, operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias);

    const cudaDataType type = p.dtype == DType::float16    ? CUDA_R_16F
                              : p.dtype == DType::bfloat16 ? CUDA_R_16BF
                                                           : CUDA_R_32F;
    const auto layout = [&](Dim length, Dim count, Dim stride,
                            Dim batch_stride) -> Shared<cublasLtMatrixLayout_t> {
      cublasLtMatrixLayout_t handle = nullptr;
      check(lt.cublasLtMatrixLayoutCreate(&handle, type, evaluate(length, sizes),
                                          evaluate(count, sizes), evaluate(stride, sizes)));
      Shared<cublasLtMatrixLayout_t> owner(handle, lt.cublasLtMatrixLayoutDestroy);
      if (p.batch == 1) return owner;
      set(lt.cublasLtMatrixLayoutSetAttribute, handle, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT,
          static_cast<int>(evaluate(p.batch, sizes)));
      set(lt.cublasLtMatrixLayoutSetAttribute, handle, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
          evaluate(batch_stride, sizes));
      return owner;
    };
    const Dims added = epilogue.residual.value_or(epilogue.result).strides;
    const Dims& result = epilogue.result.strides;
    layouts_ = {layout(p.depth, p.columns, p.b.strides[1], p.b.strides[0]),
                layout(p.depth, p.rows(), row_stride(p).value(), p.a.strides[0]),
                layout(p.columns, p.rows(), added[1], added[0]),
                layout(p.columns, p.rows(), result[1], result[0])};
  }

  std::vector<cublasLtMatmulHeuristicResult_t> suggest(cublasLtHandle_t handle, size_t workspace,
                                                       int count) const {
    const Api& lt = api();
    cublasLtMatmulPreference_t preference = nullptr;
    check(lt.cublasLtMatmulPreferenceCreate(&preference));
    const Shared<cublasLtMatmulPreference_t> owner(preference, lt.cublasLtMatmulPreferenceDestroy);
    set(lt.cublasLtMatmulPreferenceSetAttribute, preference,
        CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, workspace);
    // The other schemes add partial sums in the output's type.
    set(lt.cublasLtMatmulPreferenceSetAttribute, preference,
        CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
    for (const auto key :
         {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
          CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
      set(lt.cublasLtMatmulPreferenceSetAttribute, preference, key, std::uint32_t{16});
    }
    std::vector<cublasLtMatmulHeuristicResult_t> results(count);
    int found = 0;
    lt.cublasLtMatmulAlgoGetHeuristic(handle, operation_.get(), layouts_[0].get(),
                                      layouts_[1].get(), layouts_[2].get(), layouts_[3].get(),
                                      preference, count, results.data(), &found);
    results.resize(found);
    return results;
  }

  /// Whether the algorithm can serve, as `state`, and the workspace that it needs.
  cublasLtMatmulHeuristicResult_t assess(cublasLtHandle_t handle,
                                         const cublasLtMatmulAlgo_t& algorithm) const {
    cublasLtMatmulHeuristicResult_t result{};
    const cublasStatus_t status = api().cublasLtMatmulAlgoCheck(
        handle, operation_.get(), layouts_[0].get(), layouts_[1].get(), layouts_[2].get(),
        layouts_[3].get(), &algorithm, &result);
    result.state = status;
    return result;
  }

  cublasLtMatmulDesc_t operation() const { return operation_.get(); }
  cublasLtMatrixLayout_t layout(size_t index) const { return layouts_.at(index).get(); }

 private:
  Shared<cublasLtMatmulDesc_t> operation_;
  std::array<Shared<cublasLtMatrixLayout_t>, 4> layouts_;
};

/// Stands for a bias while none is bound. The heuristic looks only at its alignment.
alignas(256) constexpr char kSomeBias = 0;

/// The library documents this struct as fit to be stored, and checks it when it comes back.
std::string to_text(const cublasLtMatmulAlgo_t& algorithm) {
  return fmt::format("{:x}", fmt::join(algorithm.data, "."));
}

cublasLtMatmulAlgo_t parse_algorithm(const std::string& text) {
  cublasLtMatmulAlgo_t algorithm{};
  const std::vector<std::string_view> words = split(text, '.');
  if (words.size() != std::size(algorithm.data))
    fail<Error>("\"{}\" is not a cuBLASLt algorithm", text);
  for (size_t i = 0; i < words.size(); ++i)
    std::from_chars(words[i].begin(), words[i].end(), algorithm.data[i], 16);
  return algorithm;
}

class CublasRoutine final : public LibraryProduct {
 public:
  CublasRoutine(const Gpu& gpu, Shared<cublasLtHandle_t> handle, const kernel::Problem& problem,
                const Sizes& sizes, const std::string& variant, backend::CodeCache& code)
      : LibraryProduct(gpu, problem, sizes, code),
        handle_(std::move(handle)),
        algorithm_(parse_algorithm(variant)),
        tuned_work_(work(sizes)) {
    const auto assessment =
        Description(product(), epilogue(), sizes, &kSomeBias).assess(handle_.get(), algorithm_);
    check(assessment.state);
    workspace_ = assessment.workspaceSize;
    if (problem.symbols().empty()) return;
    // An algorithm that needs none for one wave of tiles needs a little to schedule more.
    constexpr size_t kLeastWorkspace = size_t{256} << 10U;
    workspace_ = std::max(workspace_ * kNear, kLeastWorkspace);
    load_kernels(gpu, sizes);
  }

 private:
  /// The tuned algorithm is kept within this factor of the work that it was tuned at.
  static constexpr int kNear = 3;

  double work(const Sizes& sizes) const {
    const Product& p = product();
    return static_cast<double>(evaluate(p.batch * p.rows() * p.columns, sizes)) *
           static_cast<double>(evaluate(p.depth, sizes));
  }

  size_t library_workspace() const override { return workspace_; }

  /// The library loads a kernel at its first launch, which takes milliseconds. Launching into a
  /// graph that never runs moves that from a call at some new shape to now.
  void load_kernels(const Gpu& gpu, const Sizes& sizes) const {
    static std::mutex one_workspace;
    const std::scoped_lock lock(one_workspace);
    const std::shared_ptr<void> memory = gpu.allocate(workspace_);
    void* const any = memory.get();
    const LibraryLaunch call = bind(
        {any, any, any, epilogue().bias ? any : nullptr, epilogue().residual ? any : nullptr, any},
        sizes);
    capture_graph(gpu, call);
  }

  // The library's suggestion for the very shape is a little faster, but may not be loaded yet.
  cublasLtMatmulAlgo_t choose(const Description& description, const Sizes& sizes) const {
    if (work(sizes) <= kNear * tuned_work_ && tuned_work_ <= kNear * work(sizes)) {
      const auto assessment = description.assess(handle_.get(), algorithm_);
      if (assessment.state == CUBLAS_STATUS_SUCCESS && assessment.workspaceSize <= workspace_) {
        return algorithm_;
      }
    }
    const auto suggested = description.suggest(handle_.get(), workspace_, 1);
    return suggested.empty() ? algorithm_ : suggested.front().algo;
  }

  LibraryLaunch bind(const Addresses& at, const Sizes& sizes) const override {
    const Description description(product(), epilogue(), sizes, at.bias);
    const cublasLtMatmulAlgo_t algorithm = choose(description, sizes);
    return [this, description, algorithm, at](CUstream stream) {
      const float one = 1;
      const float beta = at.residual != nullptr ? 1 : 0;
      check(api().cublasLtMatmul(handle_.get(), description.operation(), &one, at.b,
                                 description.layout(0), at.a, description.layout(1), &beta,
                                 at.residual != nullptr ? at.residual : at.result,
                                 description.layout(2), at.result, description.layout(3),
                                 &algorithm, at.workspace, workspace_, stream));
    };
  }

  Shared<cublasLtHandle_t> handle_;
  cublasLtMatmulAlgo_t algorithm_;
  double tuned_work_;
  size_t workspace_ = 0;
};

/// Whether 16-bit sums are first multiplied by a float32 for each row, as after a folded norm. They
/// may be out of range until then, so they must not be stored.
bool scales_rows_of_sums(const kernel::Problem& problem) {
  using kernel::Instr;
  const std::vector<Instr>& body = problem.kernel.body;
  const std::vector<bool> by_column = varies_with(problem.kernel, {problem.kernel.outer.back()});
  return is_half(problem.dtype()) && std::ranges::any_of(body, [&](const Instr& instr) {
           if (instr.kind != Instr::Kind::map || instr.fn != ir::Fn::mul) return false;
           const Instr& scale = body[instr.operands[1]];
           return body[instr.operands[0]].kind == Instr::Kind::accumulator &&
                  scale.kind != Instr::Kind::constant && scale.dtype == DType::float32 &&
                  !by_column[instr.operands[1]];
         });
}

class Cublas final : public Rival {
 public:
  explicit Cublas(Gpu gpu) : gpu_(std::move(gpu)) {}

  std::string name() const override { return "cublaslt"; }

  std::vector<std::string> variants(const kernel::Problem& problem, const Sizes& sizes,
                                    const backend::SearchOptions& options) override {
    constexpr size_t kUsefulWorkspace = size_t{32} << 20U;
    std::vector<std::string> names;
    if (!serves(problem)) return names;
    const Description description(*problem.product(), split_epilogue(problem).absorbed, sizes,
                                  &kSomeBias);
    for (const auto& result :
         description.suggest(handle().get(), std::min(options.workspace_limit, kUsefulWorkspace),
                             1 << options.level)) {
      names.push_back(to_text(result.algo));
    }
    return names;
  }

  std::shared_ptr<const Routine> prepare(const kernel::Problem& problem, const Sizes& sizes,
                                         const std::string& variant,
                                         backend::CodeCache& code) override {
    if (!serves(problem)) fail<Error>("cuBLASLt does not serve this {}", problem.kind());
    return std::make_shared<CublasRoutine>(gpu_, handle(), problem, sizes, variant, code);
  }

 private:
  static bool serves(const kernel::Problem& problem) {
    return problem.product() != nullptr && is_float(problem.dtype()) &&
           row_stride(*problem.product()) && !scales_rows_of_sums(problem);
  }

  Shared<cublasLtHandle_t> handle() {
    const std::scoped_lock lock(mutex_);
    if (!handle_) {
      cublasLtHandle_t created = nullptr;
      check(api().cublasLtCreate(&created));
      handle_ = gpu_.own<cublasLtHandle_t>(created, [](cublasLtHandle_t held) {
        api().cublasLtDestroy(held);
        return CUDA_SUCCESS;
      });
    }
    return handle_;
  }

  Gpu gpu_;
  std::mutex mutex_;
  Shared<cublasLtHandle_t> handle_;
};

}  // namespace

std::unique_ptr<Rival> create_cublas(const Gpu& gpu) { return std::make_unique<Cublas>(gpu); }

}  // namespace burnish::cuda

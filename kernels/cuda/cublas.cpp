#include <troupe/kernels/cuda/cublas.hpp>
#include <troupe/kernels/cuda/shared_library.hpp>

#include <limits>

namespace troupe::gpu {
namespace {

struct cublas_functions {
  // The second is where the toolkit that built this had it.
  shared_library library{TROUPE_CUBLAS_FILE, TROUPE_CUDA_LIBRARY_DIR "/" TROUPE_CUBLAS_FILE};
  decltype(&cublasCreate_v2) create = library.find<decltype(cublasCreate_v2)>("cublasCreate_v2");
  decltype(&cublasDestroy_v2) destroy = library.find<decltype(cublasDestroy_v2)>("cublasDestroy_v2");
  decltype(&cublasSetStream_v2) set_stream = library.find<decltype(cublasSetStream_v2)>("cublasSetStream_v2");
  decltype(&cublasSgemm_v2) sgemm = library.find<decltype(cublasSgemm_v2)>("cublasSgemm_v2");
  decltype(&cublasGetStatusString) explain =
      library.find<decltype(cublasGetStatusString)>("cublasGetStatusString");
};

const cublas_functions& blas() {
  static const cublas_functions loaded = explain_failure(
      [] {
        return "a matrix product on a GPU needs cuBLAS, which comes with CUDA, or with `pip install "
               "nvidia-cublas`";
      },
      [] { return cublas_functions{}; });
  return loaded;
}

void check_blas(cublasStatus_t status, std::string_view call) {
  if (status != CUBLAS_STATUS_SUCCESS) {
    fail(status == CUBLAS_STATUS_ALLOC_FAILED ? errc::out_of_memory : errc::system, "{}: {}", call,
         blas().explain(status));
  }
}

int blas_size(std::int64_t size) {
  if (size > std::numeric_limits<int>::max()) {
    refuse("a matrix has {} rows or columns, which is more than cuBLAS takes", size);
  }
  return static_cast<int>(size);
}

}  // namespace

cublas::cublas() {
  check_blas(blas().create(&handle_), "cublasCreate");
}

cublas::~cublas() {
  std::ignore = blas().destroy(handle_);  // It fails only with the context, which takes the handle along.
}

void cublas::multiply(const matrix_product& work, cudaStream_t stream) const {
  const auto operation = [](bool transpose) { return transpose ? CUBLAS_OP_T : CUBLAS_OP_N; };
  const float one = 1;
  check_blas(blas().set_stream(handle_, stream), "cublasSetStream");
  check_blas(
      blas().sgemm(handle_, operation(work.transpose_a), operation(work.transpose_b), blas_size(work.m),
                   blas_size(work.n), blas_size(work.k), &one, work.a, blas_size(work.a_stride), work.b,
                   blas_size(work.b_stride), &work.keep, work.c, blas_size(work.m)),
      "cublasSgemm");
}

}  // namespace troupe::gpu

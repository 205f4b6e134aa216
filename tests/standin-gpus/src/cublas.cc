// cuBLAS and cuBLASLt, with the signatures of CUDA 13. Nothing is computed, but a plain matrix product takes its time.

#include <cstring>

#include "api.h"
#include "host.h"

constexpr double FLOPS = 50e12;
constexpr size_t HEURISTIC_RESULT_BYTES = 96;  // sizeof(cublasLtMatmulHeuristicResult_t)
constexpr int DEFAULT_MATH = 0;                // CUBLAS_DEFAULT_MATH
constexpr int POINTERS_ON_HOST = 0;            // CUBLAS_POINTER_MODE_HOST

// A cublasHandle_t or a cublasLtHandle_t points to one of these.
struct Blas {
  StreamHandle stream = nullptr;
};

static int enqueue_product(StreamHandle handle, double operations = 0) {
  enqueue_kernel(stream_of(handle), Load::compute, KERNEL_DURATION_S + operations / FLOPS);
  return SUCCESS;
}

// ---- Handles

API int cublasCreate_v2(Blas** blas) {
  *blas = new Blas;
  return SUCCESS;
}

API int cublasSetStream_v2(Blas* blas, StreamHandle stream) {
  blas->stream = stream;
  return SUCCESS;
}

API int cublasGetMathMode(Blas*, int* mode) {
  *mode = DEFAULT_MATH;
  return SUCCESS;
}

API int cublasGetPointerMode_v2(Blas*, int* mode) {
  *mode = POINTERS_ON_HOST;
  return SUCCESS;
}

ALWAYS_SUCCEEDS(cublasDestroy_v2)
ALWAYS_SUCCEEDS(cublasSetWorkspace_v2)
ALWAYS_SUCCEEDS(cublasSetMathMode)
ALWAYS_SUCCEEDS(cublasSetPointerMode_v2)

// ---- Products

// All of these begin with the same parameters. A batch takes the time of one product.
#define MATRIX_PRODUCT(name)                                                                \
  API int name(Blas* blas, int /*transpose_a*/, int /*transpose_b*/, int m, int n, int k) { \
    return enqueue_product(blas->stream, 2.0 * m * n * k);                                  \
  }

MATRIX_PRODUCT(cublasSgemm_v2)
MATRIX_PRODUCT(cublasDgemm_v2)
MATRIX_PRODUCT(cublasSgemmEx)
MATRIX_PRODUCT(cublasGemmEx)
MATRIX_PRODUCT(cublasSgemmStridedBatched)
MATRIX_PRODUCT(cublasDgemmStridedBatched)
MATRIX_PRODUCT(cublasGemmStridedBatchedEx)

#define VECTOR_PRODUCT(name)              \
  API int name(Blas* blas) {              \
    return enqueue_product(blas->stream); \
  }

VECTOR_PRODUCT(cublasSgemv_v2)
VECTOR_PRODUCT(cublasDgemv_v2)
VECTOR_PRODUCT(cublasSdot_v2)
VECTOR_PRODUCT(cublasDdot_v2)
VECTOR_PRODUCT(cublasDotEx)

// ---- cuBLASLt, which torch uses for a product with a bias. Its descriptors are not kept, so sizes are not known.

API int cublasLtCreate(Blas** blas) {
  return cublasCreate_v2(blas);
}

API int cublasLtMatmulAlgoGetHeuristic(Blas*, void* /*operation*/, void* /*a_layout*/, void* /*b_layout*/,
                                       void* /*c_layout*/, void* /*d_layout*/, void* /*preference*/, int /*wanted*/,
                                       void* results, int* result_count) {
  memset(results, 0, HEURISTIC_RESULT_BYTES);
  *result_count = 1;
  return SUCCESS;
}

API int cublasLtMatmul(Blas*, void* /*operation*/, void* /*alpha*/, void* /*a*/, void* /*a_layout*/, void* /*b*/,
                       void* /*b_layout*/, void* /*beta*/, void* /*c*/, void* /*c_layout*/, void* /*d*/,
                       void* /*d_layout*/, void* /*algorithm*/, void* /*workspace*/, size_t /*workspace_bytes*/,
                       StreamHandle stream) {
  return enqueue_product(stream);
}

ALWAYS_SUCCEEDS(cublasLtDestroy)
ALWAYS_SUCCEEDS(cublasLtMatmulDescCreate)
ALWAYS_SUCCEEDS(cublasLtMatmulDescDestroy)
ALWAYS_SUCCEEDS(cublasLtMatmulDescSetAttribute)
ALWAYS_SUCCEEDS(cublasLtMatrixLayoutCreate)
ALWAYS_SUCCEEDS(cublasLtMatrixLayoutDestroy)
ALWAYS_SUCCEEDS(cublasLtMatrixLayoutSetAttribute)
ALWAYS_SUCCEEDS(cublasLtMatmulPreferenceCreate)
ALWAYS_SUCCEEDS(cublasLtMatmulPreferenceDestroy)
ALWAYS_SUCCEEDS(cublasLtMatmulPreferenceSetAttribute)

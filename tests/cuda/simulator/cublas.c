/* cuBLASLt: D = alpha op(A) op(B) + beta C + bias, on column-major matrices. */
#include "memory.h"
#include "numbers.h"
#include "streams.h"

#include <cublasLt.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { A, B, C, D, MATRICES };
enum { WORKSPACE = 4096, BEST_ALIGNMENT = 256, VECTOR_ALIGNMENT = 16 };

struct cublasLtContext {
  int device;
};

typedef struct {
  sim_type type;
  int64_t rows, cols, ld, batch_stride;
  int64_t read_ld; /* Differs from `ld` only by a planted fault. */
  int32_t batches;
} layout;

typedef struct {
  cublasComputeType_t compute;
  sim_type scale;
  int32_t operations[2];
  uint32_t epilogue;
  const void *bias;
} description;

/* Both a preference, and the algorithm that takes it at its word. */
typedef struct {
  uint64_t workspace;
  uint32_t alignments[MATRICES], bias_alignment, reductions;
} terms;

typedef struct {
  description how;
  layout layouts[MATRICES];
  const void *inputs[D];
  void *output, *workspace;
  size_t workspace_bytes;
  double alpha, beta;
} product;

static sim_type type_of(cudaDataType type) {
  if (type == CUDA_R_64F) return SIM_F64;
  if (type == CUDA_R_32F) return SIM_F32;
  if (type == CUDA_R_16F) return SIM_F16;
  return type == CUDA_R_16BF ? SIM_BF16 : SIM_UNKNOWN;
}

static cublasStatus_t set(void *field, size_t field_bytes, const void *value, size_t bytes) {
  if (!value || bytes != field_bytes) return CUBLAS_STATUS_INVALID_VALUE;
  memcpy(field, value, bytes);
  return CUBLAS_STATUS_SUCCESS;
}

static cublasStatus_t destroy(void *object) {
  free(object);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtCreate(cublasLtHandle_t *lightHandle) {
  if (sim_refuse_in_capture()) return CUBLAS_STATUS_NOT_INITIALIZED;
  *lightHandle = sim_allocate(sizeof **lightHandle);
  (*lightHandle)->device = sim_device();
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t lightHandle) {
  if (!lightHandle) return CUBLAS_STATUS_NOT_INITIALIZED;
  sim_check_device(lightHandle->device, "a cuBLASLt handle");
  return destroy(lightHandle);
}

const char *cublasLtGetStatusString(cublasStatus_t status) {
  switch (status) {
  case CUBLAS_STATUS_SUCCESS:
    return "success";
  case CUBLAS_STATUS_NOT_INITIALIZED:
    return "the library was not initialized";
  case CUBLAS_STATUS_INVALID_VALUE:
    return "an invalid value was passed";
  case CUBLAS_STATUS_NOT_SUPPORTED:
    return "the operation is not supported";
  default:
    return "execution failed";
  }
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t *matmulDesc,
                                        cublasComputeType_t computeType, cudaDataType_t scaleType) {
  description *how = sim_allocate(sizeof *how);
  *how = (description){computeType, type_of(scaleType), .epilogue = CUBLASLT_EPILOGUE_DEFAULT};
  *matmulDesc = (cublasLtMatmulDesc_t)how;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t matmulDesc) {
  return destroy(matmulDesc);
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t matmulDesc,
                                              cublasLtMatmulDescAttributes_t attr, const void *buf,
                                              size_t sizeInBytes) {
  description *how = (description *)matmulDesc;
  switch (attr) {
  case CUBLASLT_MATMUL_DESC_TRANSA:
    return set(&how->operations[A], sizeof(int32_t), buf, sizeInBytes);
  case CUBLASLT_MATMUL_DESC_TRANSB:
    return set(&how->operations[B], sizeof(int32_t), buf, sizeInBytes);
  case CUBLASLT_MATMUL_DESC_EPILOGUE:
    return set(&how->epilogue, sizeof how->epilogue, buf, sizeInBytes);
  case CUBLASLT_MATMUL_DESC_BIAS_POINTER:
    return set((void *)&how->bias, sizeof how->bias, buf, sizeInBytes);
  default:
    sim_fail("matmul attribute %d is not simulated", attr);
  }
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t *matLayout, cudaDataType type,
                                          uint64_t rows, uint64_t cols, int64_t ld) {
  layout *matrix = sim_allocate(sizeof *matrix);
  *matrix = (layout){type_of(type), (int64_t)rows, (int64_t)cols, ld, .read_ld = ld, .batches = 1};
  if (sim_planted("leading-dimension")) {
    /* The padding is forgotten, or else columns are taken for rows where that stays in bounds. */
    if (ld > matrix->rows)
      matrix->read_ld = matrix->rows;
    else if (matrix->cols < ld)
      matrix->read_ld = matrix->cols;
  }
  *matLayout = (cublasLtMatrixLayout_t)matrix;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t matLayout) {
  return destroy(matLayout);
}

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t matLayout,
                                                cublasLtMatrixLayoutAttribute_t attr,
                                                const void *buf, size_t sizeInBytes) {
  layout *matrix = (layout *)matLayout;
  if (attr == CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT)
    return set(&matrix->batches, sizeof matrix->batches, buf, sizeInBytes);
  if (attr == CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET)
    return set(&matrix->batch_stride, sizeof matrix->batch_stride, buf, sizeInBytes);
  sim_fail("layout attribute %d is not simulated", attr);
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t *pref) {
  terms *wanted = sim_allocate(sizeof *wanted);
  for (int i = A; i < MATRICES; i++)
    wanted->alignments[i] = BEST_ALIGNMENT;
  *pref = (cublasLtMatmulPreference_t)wanted;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t pref) {
  return destroy(pref);
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t pref,
                                                    cublasLtMatmulPreferenceAttributes_t attr,
                                                    const void *buf, size_t sizeInBytes) {
  terms *wanted = (terms *)pref;
  if (attr == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES)
    return set(&wanted->workspace, sizeof wanted->workspace, buf, sizeInBytes);
  if (attr == CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK)
    return set(&wanted->reductions, sizeof wanted->reductions, buf, sizeInBytes);
  int matrix = (int)attr - CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES;
  if (matrix < A || matrix > D) sim_fail("preference %d is not simulated", attr);
  return set(&wanted->alignments[matrix], sizeof(uint32_t), buf, sizeInBytes);
}

/* The extent of op(A) or op(B) along the sum, or else across it. */
static int64_t extent(const product *p, int matrix, bool along_sum) {
  bool sums_rows = (p->how.operations[matrix] == CUBLAS_OP_N) == (matrix == B);
  return sums_rows == along_sum ? p->layouts[matrix].rows : p->layouts[matrix].cols;
}

static bool shapes_agree(const product *p) {
  const layout *l = p->layouts;
  for (int i = A; i < MATRICES; i++) {
    if (l[i].rows < 1 || l[i].cols < 1 || l[i].ld < l[i].rows) return false;
    if (l[i].batches < 1 || l[i].batches != l[D].batches || l[i].batch_stride < 0) return false;
  }
  for (int i = A; i <= B; i++)
    if (p->how.operations[i] < CUBLAS_OP_N || p->how.operations[i] > CUBLAS_OP_C) return false;
  if (l[D].batches > 1 && l[D].batch_stride < l[D].rows) return false;
  return extent(p, A, true) == extent(p, B, true) && extent(p, A, false) == l[D].rows &&
         extent(p, B, false) == l[D].cols && l[C].rows == l[D].rows && l[C].cols == l[D].cols;
}

static bool types_supported(const product *p) {
  sim_type in = p->layouts[A].type, out = p->layouts[D].type, scale = p->how.scale;
  if (p->layouts[B].type != in || p->layouts[C].type != out) return false;
  switch (p->how.compute) {
  case CUBLAS_COMPUTE_32F:
  case CUBLAS_COMPUTE_32F_PEDANTIC:
    return scale == SIM_F32 && in != SIM_UNKNOWN && in != SIM_F64 && (out == in || out == SIM_F32);
  case CUBLAS_COMPUTE_32F_FAST_TF32:
    return scale == SIM_F32 && in == SIM_F32 && out == SIM_F32;
  case CUBLAS_COMPUTE_64F:
    return scale == SIM_F64 && in == SIM_F64 && out == SIM_F64;
  default:
    return false;
  }
}

static cublasStatus_t describe(product *p, cublasLtHandle_t handle, cublasLtMatmulDesc_t how,
                               const cublasLtMatrixLayout_t layouts[MATRICES]) {
  if (!handle) return CUBLAS_STATUS_NOT_INITIALIZED;
  sim_check_device(handle->device, "a cuBLASLt handle");
  if (!how) return CUBLAS_STATUS_INVALID_VALUE;
  p->how = *(const description *)how;
  for (int i = A; i < MATRICES; i++) {
    if (!layouts[i]) return CUBLAS_STATUS_INVALID_VALUE;
    p->layouts[i] = *(const layout *)layouts[i];
  }
  if (p->how.epilogue != CUBLASLT_EPILOGUE_DEFAULT && p->how.epilogue != CUBLASLT_EPILOGUE_BIAS)
    sim_fail("epilogue %u is not simulated", p->how.epilogue);
  if (!shapes_agree(p)) return CUBLAS_STATUS_INVALID_VALUE;
  return types_supported(p) ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_NOT_SUPPORTED;
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(
    cublasLtHandle_t lightHandle, cublasLtMatmulDesc_t operationDesc, cublasLtMatrixLayout_t Adesc,
    cublasLtMatrixLayout_t Bdesc, cublasLtMatrixLayout_t Cdesc, cublasLtMatrixLayout_t Ddesc,
    cublasLtMatmulPreference_t preference, int requestedAlgoCount,
    cublasLtMatmulHeuristicResult_t heuristicResultsArray[], int *returnAlgoCount) {
  if (requestedAlgoCount <= 0 || !preference) return CUBLAS_STATUS_INVALID_VALUE;
  *returnAlgoCount = 0;
  product p;
  cublasLtMatrixLayout_t layouts[] = {Adesc, Bdesc, Cdesc, Ddesc};
  cublasStatus_t status = describe(&p, lightHandle, operationDesc, layouts);
  if (status) return status;
  if (p.how.epilogue == CUBLASLT_EPILOGUE_BIAS && sim_planted("no-epilogue"))
    return CUBLAS_STATUS_NOT_SUPPORTED;

  terms chosen = *(const terms *)preference;
  for (int i = A; i < MATRICES; i++)
    if (chosen.alignments[i] < sim_size(p.layouts[i].type)) return CUBLAS_STATUS_NOT_SUPPORTED;
  if (chosen.workspace > WORKSPACE) chosen.workspace = WORKSPACE;
  chosen.bias_alignment = VECTOR_ALIGNMENT;
  heuristicResultsArray[0] = (cublasLtMatmulHeuristicResult_t){.workspaceSize = chosen.workspace};
  memcpy(&heuristicResultsArray[0].algo, &chosen, sizeof chosen);
  *returnAlgoCount = 1;
  return CUBLAS_STATUS_SUCCESS;
}

static int64_t position(const layout *matrix, int64_t batch, int64_t row, int64_t col) {
  return batch * matrix->batch_stride + col * matrix->ld + row;
}

/* One batch of A or B, with the summed index innermost. The caller frees it. */
static double *gather(const product *p, int matrix, int64_t batch) {
  layout stored = p->layouts[matrix];
  stored.ld = stored.read_ld;
  bool sums_rows = (p->how.operations[matrix] == CUBLAS_OP_N) == (matrix == B);
  double *values = sim_allocate((size_t)(stored.rows * stored.cols) * sizeof *values);
  for (int64_t col = 0; col < stored.cols; col++) {
    for (int64_t row = 0; row < stored.rows; row++) {
      double value = sim_load(stored.type, p->inputs[matrix], position(&stored, batch, row, col));
      if (p->how.compute == CUBLAS_COMPUTE_32F_FAST_TF32) value = sim_round_tf32(value);
      values[sums_rows ? col * stored.rows + row : row * stored.cols + col] = value;
    }
  }
  return values;
}

static void multiply(const product *p, int64_t batch) {
  const layout *c = &p->layouts[C], *d = &p->layouts[D];
  int64_t depth = extent(p, A, true);
  double *a = gather(p, A, batch), *b = gather(p, B, batch);
  for (int64_t col = 0; col < d->cols; col++) {
    for (int64_t row = 0; row < d->rows; row++) {
      double sum = 0;
      for (int64_t k = 0; k < depth; k++)
        sum += a[row * depth + k] * b[col * depth + k];
      sum *= p->alpha;
      if (p->beta != 0)
        sum += p->beta * sim_load(c->type, p->inputs[C], position(c, batch, row, col));
      if (p->how.epilogue == CUBLASLT_EPILOGUE_BIAS) sum += sim_load(d->type, p->how.bias, row);
      sim_store(d->type, p->output, position(d, batch, row, col), sum);
    }
  }
  free(a);
  free(b);
}

/* An input that shares memory with D must give a wrong answer, as it may on a GPU. */
static void spoil_output(const product *p) {
  const layout *d = &p->layouts[D];
  if (p->beta != 0 && p->inputs[C] == p->output) return;
  for (int64_t batch = 0; batch < d->batches; batch++)
    for (int64_t col = 0; col < d->cols; col++)
      for (int64_t row = 0; row < d->rows; row++)
        sim_store(d->type, p->output, position(d, batch, row, col), NAN);
}

static bool run_product(void *job) {
  const product *p = job;
  spoil_output(p);
  if (p->workspace_bytes) memset(p->workspace, SIM_NAN_BYTE, p->workspace_bytes);
  for (int64_t batch = 0; batch < p->layouts[D].batches; batch++)
    multiply(p, batch);
  if (p->workspace_bytes) memset(p->workspace, SIM_NAN_BYTE, p->workspace_bytes);
  return true;
}

static void check_buffers(const product *p, const terms *promised) {
  static const char *const names[] = {"matrix A", "matrix B", "matrix C", "matrix D"};
  for (int i = A; i < MATRICES; i++) {
    const layout *l = &p->layouts[i];
    const void *start = i == D ? p->output : p->inputs[i];
    if (i == C && !start && p->beta == 0) continue;
    size_t count = (size_t)position(l, l->batches - 1, l->rows, l->cols - 1);
    sim_check_buffer(start, count * sim_size(l->type), promised->alignments[i], names[i]);
  }
  const layout *c = &p->layouts[C], *d = &p->layouts[D];
  if (p->inputs[C] == p->output && (c->ld != d->ld || c->batch_stride != d->batch_stride))
    sim_fail("matrices C and D share memory but not a layout");
  if (p->how.epilogue == CUBLASLT_EPILOGUE_BIAS) {
    size_t bytes = (size_t)d->rows * sim_size(d->type);
    sim_check_buffer(p->how.bias, bytes, promised->bias_alignment, "the bias");
  }
  if (p->workspace_bytes)
    sim_check_buffer(p->workspace, p->workspace_bytes, BEST_ALIGNMENT, "cuBLASLt's workspace");
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t lightHandle, cublasLtMatmulDesc_t computeDesc,
                              const void *alpha, const void *inputA, cublasLtMatrixLayout_t Adesc,
                              const void *inputB, cublasLtMatrixLayout_t Bdesc, const void *beta,
                              const void *inputC, cublasLtMatrixLayout_t Cdesc, void *outputD,
                              cublasLtMatrixLayout_t Ddesc, const cublasLtMatmulAlgo_t *algo,
                              void *workspace, size_t workspaceSizeInBytes, cudaStream_t stream) {
  SIM_LOCK();
  product p = {.inputs = {inputA, inputB, inputC}, .output = outputD, .workspace = workspace};
  cublasLtMatrixLayout_t layouts[] = {Adesc, Bdesc, Cdesc, Ddesc};
  cublasStatus_t status = describe(&p, lightHandle, computeDesc, layouts);
  if (status) return status;
  terms promised = {0};
  if (algo) memcpy(&promised, algo, sizeof promised);
  if (!promised.bias_alignment) sim_fail("a matmul needs an algorithm from the heuristic");
  if (!alpha || !beta || workspaceSizeInBytes < promised.workspace)
    return CUBLAS_STATUS_INVALID_VALUE;
  p.alpha = sim_load(p.how.scale, alpha, 0);
  p.beta = sim_load(p.how.scale, beta, 0);
  p.workspace_bytes = workspaceSizeInBytes;
  check_buffers(&p, &promised);
  p.workspace_bytes = promised.workspace;
  if (sim_submit(stream, (sim_work){run_product, sizeof p}, &p))
    return CUBLAS_STATUS_EXECUTION_FAILED;
  return CUBLAS_STATUS_SUCCESS;
}

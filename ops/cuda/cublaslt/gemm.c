/* Products by cuBLASLt. Its matrices are column-major, so for a row-major c = a * b it computes
 * c^T = b^T * a^T: its first operand is our second. */
#include "ops/cuda/cuda.h"
#include "ops/walk.h"

#include <cublasLt.h>
#include <string.h>

// clang-format off
#define CALLS(X) \
  X(cublasLtGetStatusString) X(cublasLtCreate) X(cublasLtDestroy) \
  X(cublasLtMatmulDescCreate) X(cublasLtMatmulDescDestroy) X(cublasLtMatmulDescSetAttribute) \
  X(cublasLtMatrixLayoutCreate) X(cublasLtMatrixLayoutDestroy) X(cublasLtMatrixLayoutSetAttribute) \
  X(cublasLtMatmulPreferenceCreate) X(cublasLtMatmulPreferenceDestroy) \
  X(cublasLtMatmulPreferenceSetAttribute) X(cublasLtMatmulAlgoGetHeuristic) X(cublasLtMatmul)
// clang-format on

static struct {
  CALLS(LK_CALL_POINTER)
} lt;
static lk_library library = LK_LIBRARY("libcublasLt.so.13", CALLS, lt);

enum { MAX_WORKSPACE_BYTES = 32 << 20, WORKSPACE_ALIGNMENT = 256, MAX_BATCH = 65535 };
enum { BIAS_ALIGNMENT = 16 };

static lk_status check(cublasStatus_t code, const char *call) {
  if (code == CUBLAS_STATUS_SUCCESS) return LK_OK;
  return lk_fail(code == CUBLAS_STATUS_NOT_SUPPORTED ? LK_UNSUPPORTED : LK_FAILED, "%.*s: %s",
                 LK_NAME_IN(call), lt.cublasLtGetStatusString(code));
}

#define LT(call) LK_TRY(check(lt.call, #call))

lk_status lk_load_cublaslt(void) {
  return lk_load_library(&library);
}

void lk_close_cublaslt(lk_cuda_backend *backend) {
  if (backend->cublaslt) lt.cublasLtDestroy(backend->cublaslt);
}

/* The node's operands, and then the step's own. */
enum { A, B, BIAS, ADDEND, OUT, OPERANDS };
enum { WORKSPACE = OPERANDS };

/* A batch of matrices as they lie in memory, each of `lines` runs of `length` elements. */
typedef struct stored_matrices {
  lk_dtype dtype;
  int64_t length, lines, pitch, batch_stride;
  cublasOperation_t operation; /* What makes one the transpose of our operand. */
} stored_matrices;

/* One call does `batch` products. Batch axes that no single stride spans take several calls. */
typedef struct batching {
  int32_t batch;
  lk_shape calls;
  lk_view views[OPERANDS];
} batching;

typedef struct product {
  lk_cuda_step step;
  cublasLtHandle_t handle;
  cublasLtMatmulDesc_t operation;
  cublasLtMatrixLayout_t layouts[OPERANDS];
  cublasLtMatmulPreference_t preference;
  cublasLtMatmulHeuristicResult_t choice;
  batching batches;
  size_t sizes[OPERANDS];
} product;

static lk_status run(lk_cuda_step *step, cudaStream_t stream, void *const *addresses) {
  const product *self = (const product *)step;
  const float alpha = 1;
  const float beta = addresses[ADDEND] ? 1 : 0;
  char *workspace = addresses[WORKSPACE];
  workspace += lk_round_up((uintptr_t)workspace, WORKSPACE_ALIGNMENT) - (uintptr_t)workspace;
  if (addresses[BIAS])
    LT(cublasLtMatmulDescSetAttribute(self->operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER,
                                      (const void *)&addresses[BIAS], sizeof(void *)));
  for (size_t call = 0; call < lk_elements(&self->batches.calls); call++) {
    char *at[OPERANDS];
    for (int k = 0; k < OPERANDS; k++) {
      int64_t place = lk_view_locate(&self->batches.calls, &self->batches.views[k], call);
      at[k] = addresses[k] ? (char *)addresses[k] + place * (int64_t)self->sizes[k] : NULL;
    }
    LT(cublasLtMatmul(self->handle, self->operation, &alpha, at[B], self->layouts[B], at[A],
                      self->layouts[A], &beta, at[ADDEND] ? at[ADDEND] : at[OUT],
                      self->layouts[OUT], at[OUT], self->layouts[OUT], &self->choice.algo,
                      workspace, self->choice.workspaceSize, stream));
  }
  return LK_OK;
}

static void release(lk_cuda_step *step) {
  product *self = (product *)step;
  if (self->operation) lt.cublasLtMatmulDescDestroy(self->operation);
  if (self->preference) lt.cublasLtMatmulPreferenceDestroy(self->preference);
  for (int k = 0; k < OPERANDS; k++)
    if (self->layouts[k]) lt.cublasLtMatrixLayoutDestroy(self->layouts[k]);
}

/* A dim of 1 may have any stride. */
static stored_matrices as_stored(const lk_matrices *m, lk_dtype dtype) {
  bool is_row_major =
      (m->columns == 1 || m->column_stride == 1) && (m->rows == 1 || m->row_stride >= m->columns);
  if (is_row_major)
    return (stored_matrices){dtype, m->columns, m->rows, m->rows == 1 ? m->columns : m->row_stride,
                             0,     CUBLAS_OP_N};
  return (stored_matrices){
      dtype, m->rows, m->columns, m->columns == 1 ? m->rows : m->column_stride, 0, CUBLAS_OP_T};
}

/* Gives the innermost batch axis to the library, if it can take it, and sets the batch strides. */
static batching batches_of(const lk_matrices *matrices, stored_matrices *stored) {
  static const int walked[] = {OUT, A, B};
  lk_view views[LK_COUNT(walked)];
  for (size_t i = 0; i < LK_COUNT(walked); i++)
    views[i] = matrices[walked[i]].batch_view;
  lk_walk walk = lk_walk_of(&matrices[OUT].batch, LK_COUNT(walked), views);
  bool is_one_call = walk.tensors[1].column_stride >= 0 && walk.tensors[2].column_stride >= 0;
  size_t batch = is_one_call ? LK_MIN(walk.columns, MAX_BATCH) : 1;
  while (walk.columns % batch != 0)
    batch--;

  batching out = {.batch = (int32_t)batch, .calls = walk.outer};
  int rank = walk.outer.rank;
  out.calls.dims[rank] = (int64_t)walk.rows;
  out.calls.dims[rank + 1] = (int64_t)(walk.columns / batch);
  out.calls.rank += 2;
  for (size_t i = 0; i < LK_COUNT(walked); i++) {
    const struct lk_walk_tensor *tensor = &walk.tensors[i];
    lk_view *view = &out.views[walked[i]];
    *view = tensor->outer;
    view->strides[rank] = tensor->row_stride;
    view->strides[rank + 1] = tensor->column_stride * (int64_t)batch;
    stored[walked[i]].batch_stride = batch > 1 ? tensor->column_stride : 0;
  }
  out.views[ADDEND] = out.views[OUT];
  return out;
}

static lk_status create_layout(const stored_matrices *m, int32_t batch,
                               cublasLtMatrixLayout_t *out) {
  cudaDataType type = m->dtype == LK_F32 ? CUDA_R_32F : CUDA_R_16F;
  if (m->dtype == LK_BF16) type = CUDA_R_16BF;
  LT(cublasLtMatrixLayoutCreate(out, type, (uint64_t)m->length, (uint64_t)m->lines, m->pitch));
  if (batch == 1) return LK_OK;
  LT(cublasLtMatrixLayoutSetAttribute(*out, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, &batch,
                                      sizeof batch));
  LT(cublasLtMatrixLayoutSetAttribute(*out, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
                                      &m->batch_stride, sizeof m->batch_stride));
  return LK_OK;
}

static lk_status create_operation(product *self, const stored_matrices *stored,
                                  const lk_cuda_tensor *bias, bool allows_tf32) {
  bool rounds = allows_tf32 && stored[A].dtype == LK_F32;
  LT(cublasLtMatmulDescCreate(
      &self->operation, rounds ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F, CUDA_R_32F));
  int32_t first = stored[B].operation;
  int32_t second = stored[A].operation;
  LT(cublasLtMatmulDescSetAttribute(self->operation, CUBLASLT_MATMUL_DESC_TRANSA, &first,
                                    sizeof first));
  LT(cublasLtMatmulDescSetAttribute(self->operation, CUBLASLT_MATMUL_DESC_TRANSB, &second,
                                    sizeof second));
  if (!lk_is_present(bias)) return LK_OK;
  uint32_t epilogue = CUBLASLT_EPILOGUE_BIAS;
  /* The heuristic reads the bias's alignment from its address, so it gets one just as aligned. */
  uintptr_t address = bias->alignment;
  LT(cublasLtMatmulDescSetAttribute(self->operation, CUBLASLT_MATMUL_DESC_EPILOGUE, &epilogue,
                                    sizeof epilogue));
  LT(cublasLtMatmulDescSetAttribute(self->operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, &address,
                                    sizeof address));
  return LK_OK;
}

/* What divides the address of every matrix of the operand. */
static uint32_t alignment_of(const product *self, const lk_cuda_tensor *tensor, int operand,
                             int64_t batch_stride) {
  int64_t size = (int64_t)self->sizes[operand];
  size_t alignment = lk_common_alignment(tensor->alignment, batch_stride * size);
  for (int axis = 0; axis < self->batches.calls.rank; axis++)
    if (self->batches.calls.dims[axis] > 1)
      alignment = lk_common_alignment(alignment, self->batches.views[operand].strides[axis] * size);
  return (uint32_t)alignment;
}

/* The heuristic's first choice, never a timed one, so that a resumed run computes alike. Partial
 * sums stay in fp32 and are added in order. */
static lk_status choose_algorithm(product *self, const lk_cuda_tensor *tensors,
                                  const stored_matrices *stored) {
  int addend = lk_is_present(&tensors[ADDEND]) ? ADDEND : OUT;
  const struct {
    cublasLtMatmulPreferenceAttributes_t name;
    uint32_t value;
  } wishes[] = {
      {CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE},
      {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES,
       alignment_of(self, &tensors[B], B, stored[B].batch_stride)},
      {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
       alignment_of(self, &tensors[A], A, stored[A].batch_stride)},
      {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
       alignment_of(self, &tensors[addend], OUT, stored[OUT].batch_stride)},
      {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES,
       alignment_of(self, &tensors[OUT], OUT, stored[OUT].batch_stride)},
  };
  uint64_t workspace_bytes = MAX_WORKSPACE_BYTES;
  LT(cublasLtMatmulPreferenceCreate(&self->preference));
  LT(cublasLtMatmulPreferenceSetAttribute(self->preference,
                                          CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                                          &workspace_bytes, sizeof workspace_bytes));
  for (size_t i = 0; i < LK_COUNT(wishes); i++)
    LT(cublasLtMatmulPreferenceSetAttribute(self->preference, wishes[i].name, &wishes[i].value,
                                            sizeof wishes[i].value));
  int found = 0;
  LT(cublasLtMatmulAlgoGetHeuristic(self->handle, self->operation, self->layouts[B],
                                    self->layouts[A], self->layouts[OUT], self->layouts[OUT],
                                    self->preference, 1, &self->choice, &found));
  return found > 0 && self->choice.state == CUBLAS_STATUS_SUCCESS
             ? LK_OK
             : lk_fail(LK_UNSUPPORTED, "cuBLASLt has no algorithm for it");
}

static lk_status plan_product(const lk_cuda_request *request, const lk_cuda_tensor *tensors,
                              product *self) {
  static const int described[] = {A, B, OUT};
  lk_matrices matrices[OPERANDS];
  stored_matrices stored[OPERANDS];
  for (int k = 0; k < OPERANDS; k++)
    self->sizes[k] = lk_dtype_size(tensors[k].type.dtype);
  for (size_t i = 0; i < LK_COUNT(described); i++) {
    int k = described[i];
    matrices[k] =
        lk_matrices_of(&tensors[k].type.shape, &tensors[k].view, false, &tensors[OUT].type.shape);
    stored[k] = as_stored(&matrices[k], tensors[k].type.dtype);
  }
  self->batches = batches_of(matrices, stored);
  for (size_t i = 0; i < LK_COUNT(described); i++)
    LK_TRY(create_layout(&stored[described[i]], self->batches.batch, &self->layouts[described[i]]));
  LK_TRY(create_operation(self, stored, &tensors[BIAS], request->backend->options.tf32));
  return choose_algorithm(self, tensors, stored);
}

/* Adds nothing to the kernel unless it succeeds. An epilogue's bias must have the output's type,
 * and may be read in vectors wherever it lies. */
static lk_status add_product(const lk_cuda_request *request, const lk_cuda_tensor *operands) {
  lk_cuda_tensor tensors[OPERANDS + 1];
  memcpy(tensors, operands, OPERANDS * sizeof *tensors);
  lk_dtype dtype = tensors[OUT].type.dtype;
  bool copies = lk_is_present(&tensors[BIAS]) &&
                (tensors[BIAS].type.dtype != dtype || tensors[BIAS].alignment < BIAS_ALIGNMENT);
  if (copies) tensors[BIAS] = lk_cuda_scratch(request, dtype, operands[BIAS].type.shape, NULL);

  product draft = {.handle = request->backend->cublaslt};
  lk_status status = plan_product(request, tensors, &draft);
  if (status == LK_OK && copies) status = lk_cuda_copy(request, tensors[BIAS], operands[BIAS]);
  product *self = NULL;
  if (status == LK_OK) {
    lk_shape bytes = LK_SHAPE((int64_t)draft.choice.workspaceSize + WORKSPACE_ALIGNMENT);
    tensors[WORKSPACE] = lk_cuda_scratch(request, LK_U8, bytes, NULL);
    self = lk_cuda_add_step(request, sizeof *self, OPERANDS + 1, tensors);
  }
  if (!self) {
    release(&draft.step);
    return status != LK_OK ? status : lk_fail(LK_NO_MEMORY, "out of memory");
  }
  draft.step = self->step;
  draft.step.run = run;
  draft.step.release = release;
  *self = draft;
  return LK_OK;
}

lk_status lk_cuda_multiply(const lk_cuda_request *request, lk_cuda_tensor a, lk_cuda_tensor b,
                           lk_cuda_tensor bias, lk_cuda_tensor addend, lk_cuda_tensor out) {
  if (!request->backend->cublaslt) LT(cublasLtCreate(&request->backend->cublaslt));
  lk_cuda_tensor tensors[OPERANDS] = {a, b, bias, addend, out};
  lk_status status = add_product(request, tensors);
  if (status != LK_UNSUPPORTED || !lk_is_present(&bias)) return status;

  tensors[BIAS] = LK_NO_TENSOR;
  LK_TRY(add_product(request, tensors));
  return lk_cuda_add(request, out, out, bias, LK_NO_TENSOR);
}

lk_status lk_cuda_gemm(const lk_cuda_request *request) {
  const lk_attrs *attrs = &request->node->attrs;
  lk_cuda_tensor all[OPERANDS];
  lk_cuda_operands(request, OPERANDS, all);
  return lk_cuda_multiply(request, attrs->transpose_a ? lk_cuda_transposed(all[A]) : all[A],
                          attrs->transpose_b ? lk_cuda_transposed(all[B]) : all[B], all[BIAS],
                          all[ADDEND], all[OUT]);
}

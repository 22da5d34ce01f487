/* Fused attention. cuDNN recognizes these two graphs by their exact shape, so the order of their
 * operations, and which values are stored, are not ours to choose. What it refuses, such as fp32,
 * runs as products and a softmax. */
#include "ops/cuda/cudnn/calls.h"

#include <math.h>

enum { FEATURE_MULTIPLE = 8, MOST_FEATURES = 128, KEY_TILE = 128 };
/* The first for CUDA 13. Older ones have the same file name, and faults in these graphs. */
enum { OLDEST_CUDNN = 91200 };

/* ---- Tensors ---- */

static bool suits(const lk_cuda_tensor *tensor, lk_dtype dtype) {
  const int64_t *dims = tensor->type.shape.dims;
  for (int axis = 0; axis < 3; axis++) {
    int64_t stride = tensor->view.strides[axis];
    if (dims[axis] > 1 && (stride <= 0 || stride % FEATURE_MULTIPLE != 0)) return false;
  }
  return lk_is_half(dtype) && tensor->type.dtype == dtype && tensor->alignment >= 16 &&
         dims[2] > 1 && dims[3] % FEATURE_MULTIPLE == 0 && dims[3] <= MOST_FEATURES;
}

/* Reads the operands. Those of rank 4 get sensible strides on their dims of 1, and the others,
 * which are one number per query, a last dim of 1. */
static lk_status read_operands(const lk_cuda_request *request, int count, lk_cuda_tensor *tensors) {
  if (lk_cudnn.cudnnGetVersion() < OLDEST_CUDNN) return lk_no_cuda_kernel();
  lk_cuda_operands(request, count, tensors);
  for (lk_cuda_tensor *each = tensors; each < tensors + count; each++) {
    lk_shape *shape = &each->type.shape;
    if (shape->rank < LK_DNN_RANK) {
      shape->dims[shape->rank++] = 1;
      each->view = lk_dense_view(shape, NULL);
      continue;
    }
    if (!suits(each, tensors[0].type.dtype)) return lk_no_cuda_kernel();
    if (shape->dims[1] == 1) each->view.strides[1] = shape->dims[3];
    if (shape->dims[0] == 1)
      each->view.strides[0] =
          LK_MAX(shape->dims[1] * each->view.strides[1], shape->dims[2] * each->view.strides[2]);
  }
  return LK_OK;
}

/* ---- Operations whose results are not stored ---- */

static lk_dnn_value packed(lk_dnn_graph *g, lk_dtype dtype, lk_shape shape) {
  return lk_dnn_virtual(g, dtype, shape, lk_dense_view(&shape, NULL));
}

static lk_dnn_value unary(lk_dnn_graph *g, cudnnPointwiseMode_t mode, lk_dnn_value x) {
  lk_dnn_value y = packed(g, LK_F32, x.shape);
  lk_dnn_pointwise(g, mode, 0, 1, &x, y);
  return y;
}

static lk_dnn_value binary_into(lk_dnn_graph *g, cudnnPointwiseMode_t mode, lk_dnn_value x,
                                lk_dnn_value b, lk_dnn_value y) {
  lk_dnn_pointwise(g, mode, 0, 2, (lk_dnn_value[]){x, b}, y);
  return y;
}

static lk_dnn_value binary(lk_dnn_graph *g, cudnnPointwiseMode_t mode, lk_dnn_value x,
                           lk_dnn_value b) {
  return binary_into(g, mode, x, b, packed(g, LK_F32, x.shape));
}

static lk_dnn_value product(lk_dnn_graph *g, lk_dnn_value a, lk_dnn_value b) {
  lk_shape shape = a.shape;
  shape.dims[3] = b.shape.dims[3];
  lk_dnn_value c = packed(g, LK_F32, shape);
  lk_dnn_matmul(g, a, b, c);
  return c;
}

static lk_dnn_value along_rows(lk_dnn_graph *g, cudnnReduceTensorOp_t operation, lk_dnn_value x) {
  lk_shape shape = x.shape;
  shape.dims[3] = 1;
  lk_dnn_value y = packed(g, LK_F32, shape);
  lk_dnn_reduce(g, operation, x, y);
  return y;
}

static lk_dnn_value turned(lk_dnn_graph *g, lk_dnn_value x, lk_dtype dtype) {
  lk_cuda_tensor layout =
      lk_cuda_transposed((lk_cuda_tensor){{dtype, x.shape}, lk_dense_view(&x.shape, NULL)});
  lk_dnn_value y = lk_dnn_virtual(g, dtype, layout.type.shape, layout.view);
  lk_dnn_reshape(g, x, y);
  return y;
}

static lk_dnn_value masked(lk_dnn_graph *g, lk_dnn_value scores) {
  if (!g->request->node->attrs.causal) return scores;
  lk_dnn_value positions[2];
  for (int axis = 2; axis < 4; axis++) {
    positions[axis - 2] = packed(g, LK_I32, scores.shape);
    lk_dnn_pointwise(g, CUDNN_POINTWISE_GEN_INDEX, axis, 1, &scores, positions[axis - 2]);
  }
  lk_dnn_value is_visible = binary_into(g, CUDNN_POINTWISE_CMP_GE, positions[0], positions[1],
                                        packed(g, LK_BOOL, scores.shape));
  lk_dnn_value hidden = lk_dnn_scalar(g, -INFINITY);
  lk_dnn_value y = packed(g, LK_F32, scores.shape);
  lk_dnn_pointwise(g, CUDNN_POINTWISE_BINARY_SELECT, 0, 3,
                   (lk_dnn_value[]){scores, hidden, is_visible}, y);
  return y;
}

/* ---- The two graphs ---- */

lk_status lk_cuda_attention(const lk_cuda_request *request) {
  enum { Q, K, V, Y, TOTALS, OPERANDS };
  lk_cuda_tensor tensors[OPERANDS];
  LK_TRY(read_operands(request, OPERANDS, tensors));
  lk_dnn_graph graph = {.request = request};
  lk_dnn_graph *g = &graph;
  lk_dnn_value stored[OPERANDS];
  for (int k = 0; k < OPERANDS; k++)
    stored[k] = lk_dnn_tensor(g, k == K ? lk_cuda_transposed(tensors[k]) : tensors[k]);
  lk_dnn_value scale = lk_dnn_scalar(g, (float)request->node->attrs.scale);

  lk_dnn_value scores =
      masked(g, binary(g, CUDNN_POINTWISE_MUL, product(g, stored[Q], stored[K]), scale));
  lk_dnn_value largest = along_rows(g, CUDNN_REDUCE_TENSOR_MAX, scores);
  lk_dnn_value terms =
      unary(g, CUDNN_POINTWISE_EXP, binary(g, CUDNN_POINTWISE_SUB, scores, largest));
  lk_dnn_value sums = along_rows(g, CUDNN_REDUCE_TENSOR_ADD, terms);
  binary_into(g, CUDNN_POINTWISE_ADD, largest, unary(g, CUDNN_POINTWISE_LOG, sums), stored[TOTALS]);
  lk_dnn_value weights = binary_into(g, CUDNN_POINTWISE_DIV, terms, sums,
                                     packed(g, tensors[Q].type.dtype, terms.shape));
  lk_dnn_matmul(g, weights, stored[V], stored[Y]);
  return lk_dnn_finish(g);
}

/* Written straight to dq, the sum over keys has a fixed order, and takes workspace for all the
 * scores. Through an fp32 copy it is made of atomic additions. */
static void add_query_gradient(lk_dnn_graph *g, lk_dnn_value dscores, lk_dnn_value keys,
                               lk_dnn_value dq) {
  if (!g->request->backend->options.nondeterministic) {
    lk_dnn_matmul(g, dscores, keys, dq);
    return;
  }
  lk_dnn_value sums = lk_dnn_tensor(g, lk_cuda_scratch(g->request, LK_F32, dq.shape, NULL));
  lk_dnn_matmul(g, dscores, keys, sums);
  lk_dnn_pointwise(g, CUDNN_POINTWISE_IDENTITY, 0, 1, &sums, dq);
}

/* Whether cuDNN's gradient may give a score of 0 to the keys that pad its last tile. A query whose
 * true scores are all below about -88 then gets NaN. */
static bool scores_padding(const lk_cuda_request *request, int64_t queries, int64_t keys) {
  enum { LAST_WITHOUT_MASK = 91500 };
  if (lk_cudnn.cudnnGetVersion() <= LAST_WITHOUT_MASK) return keys % KEY_TILE != 0;
  bool is_hidden = request->node->attrs.causal && queries <= keys;
  return request->backend->gpu.properties.major == LK_HOPPER && keys % KEY_TILE == KEY_TILE / 2 &&
         !is_hidden;
}

lk_status lk_cuda_attention_grad(const lk_cuda_request *request) {
  enum { Q, K, V, DY, Y, TOTALS, DQ, DK, DV, OPERANDS };
  const lk_cuda_backend *backend = request->backend;
  /* There the heuristics do not lead to the engine that repeats bit for bit. */
  if (backend->gpu.properties.major >= LK_BLACKWELL && !backend->options.nondeterministic)
    return lk_no_cuda_kernel();
  lk_cuda_tensor tensors[OPERANDS];
  LK_TRY(read_operands(request, OPERANDS, tensors));
  if (scores_padding(request, tensors[Q].type.shape.dims[2], tensors[K].type.shape.dims[2]))
    return lk_no_cuda_kernel();
  lk_dtype low = tensors[Q].type.dtype;
  lk_dnn_graph graph = {.request = request};
  lk_dnn_graph *g = &graph;
  lk_dnn_value stored[OPERANDS];
  for (int k = 0; k < OPERANDS; k++)
    stored[k] = lk_dnn_tensor(g, k == K || k == V ? lk_cuda_transposed(tensors[k]) : tensors[k]);
  lk_dnn_value scale = lk_dnn_scalar(g, (float)request->node->attrs.scale);
  lk_dnn_value one = lk_dnn_scalar(g, 1);

  lk_dnn_value dots =
      lk_dnn_tensor(g, lk_cuda_scratch(request, LK_F32, stored[TOTALS].shape, NULL));
  lk_dnn_value sums =
      along_rows(g, CUDNN_REDUCE_TENSOR_ADD, binary(g, CUDNN_POINTWISE_MUL, stored[DY], stored[Y]));
  binary_into(g, CUDNN_POINTWISE_MUL, sums, one, dots);

  lk_dnn_value scores = binary(g, CUDNN_POINTWISE_MUL, product(g, stored[Q], stored[K]), scale);
  lk_dnn_value weights = unary(g, CUDNN_POINTWISE_EXP,
                               masked(g, binary(g, CUDNN_POINTWISE_SUB, scores, stored[TOTALS])));
  lk_dnn_matmul(g, turned(g, weights, low), stored[DY], stored[DV]);

  lk_dnn_value dscores = binary(g, CUDNN_POINTWISE_SUB, product(g, stored[DY], stored[V]), dots);
  dscores = binary(g, CUDNN_POINTWISE_MUL, binary(g, CUDNN_POINTWISE_MUL, dscores, weights), scale);
  lk_dnn_matmul(g, turned(g, dscores, low), stored[Q], stored[DK]);

  lk_dnn_value keys = lk_dnn_virtual(g, LK_F32, tensors[K].type.shape, tensors[K].view);
  lk_dnn_reshape(g, stored[K], keys);
  add_query_gradient(g, dscores, keys, stored[DQ]);
  return lk_dnn_finish(g);
}

/* Convolution and its gradients on channels-last images. cuDNN wants the filter channels-last too,
 * all three tensors in one type, and the same padding on both sides. Whatever is not so passes
 * through the workspace. */
#include "ops/cuda/cudnn/graph.h"

static const int channels_last[] = {0, 2, 3, 1};

enum { X, FILTER, Y, TENSORS };
enum { VECTOR_BYTES = 16 };

/* A dim of 1 may come with any stride, but cuDNN tells the layout from the strides. */
static lk_cuda_tensor plainly(lk_cuda_tensor image) {
  return lk_cuda_viewed(image, image.type.shape, lk_dense_view(&image.type.shape, channels_last));
}

static lk_cuda_tensor room_for(const lk_cuda_request *request, lk_shape shape) {
  return lk_cuda_scratch(request, lk_cuda_operand(request, 0).type.dtype, shape, channels_last);
}

static lk_status packed_filter(const lk_cuda_request *request, lk_cuda_tensor *out) {
  lk_cuda_tensor filter = lk_cuda_operand(request, FILTER);
  *out = plainly(filter);
  if (filter.alignment >= VECTOR_BYTES &&
      lk_same_strides(&filter.type.shape, &filter.view, &out->view))
    return LK_OK;
  *out = room_for(request, filter.type.shape);
  return lk_cuda_copy(request, *out, filter);
}

/* An image with the uneven part of its padding written out. */
typedef struct padding {
  bool is_needed;
  lk_window window; /* With the even part. */
  lk_cuda_tensor whole, inside;
} padding;

static padding padding_for(const lk_cuda_request *request, lk_cuda_tensor image) {
  padding out = {.window = request->node->attrs.window, .whole = plainly(image), .inside = image};
  lk_shape shape = image.type.shape;
  int64_t before[2];
  for (int axis = 0; axis < 2; axis++) {
    int64_t even = LK_MIN(out.window.pad_before[axis], out.window.pad_after[axis]);
    before[axis] = out.window.pad_before[axis] - even;
    shape.dims[2 + axis] += before[axis] + out.window.pad_after[axis] - even;
    out.window.pad_before[axis] = even;
    out.window.pad_after[axis] = even;
  }
  out.is_needed = !lk_shape_equal(&shape, &image.type.shape);
  if (!out.is_needed) return out;
  out.whole = room_for(request, shape);
  lk_view view = out.whole.view;
  view.offset = before[0] * view.strides[2] + before[1] * view.strides[3];
  out.inside = lk_cuda_viewed(out.whole, image.type.shape, view);
  return out;
}

static lk_status pad_input(const lk_cuda_request *request, int operand, padding *out) {
  lk_cuda_tensor image = lk_cuda_operand(request, operand);
  *out = padding_for(request, image);
  if (!out->is_needed) return LK_OK;
  LK_TRY(lk_cuda_start_from(request, LK_NO_TENSOR, out->whole));
  return lk_cuda_copy(request, out->inside, image);
}

static lk_status convolve(const lk_cuda_request *request, lk_dnn_wanted wanted, const padding *x,
                          lk_cuda_tensor filter, lk_cuda_tensor y) {
  lk_dnn_graph g = {.request = request, .has_fp32_products = y.type.dtype == LK_F32};
  lk_dnn_value values[TENSORS];
  values[X] = lk_dnn_tensor(&g, x->whole);
  values[FILTER] = lk_dnn_tensor(&g, filter);
  values[Y] = lk_dnn_tensor(&g, plainly(y));
  lk_dnn_convolution(&g, wanted, &x->window, values[X], values[FILTER], values[Y]);
  return lk_dnn_finish(&g);
}

/* Where cuDNN should write what ends up in `out`. An addend may lie in the output itself. */
static lk_cuda_tensor result_for(const lk_cuda_request *request, lk_cuda_tensor out,
                                 lk_cuda_tensor addend) {
  bool is_direct =
      !lk_is_present(&addend) && out.type.dtype == lk_cuda_operand(request, 0).type.dtype;
  return is_direct ? out : room_for(request, out.type.shape);
}

static lk_status deliver(const lk_cuda_request *request, lk_cuda_tensor out, lk_cuda_tensor result,
                         lk_cuda_tensor bias, lk_cuda_tensor addend) {
  if (lk_is_present(&bias)) {
    lk_shape shape = LK_SHAPE(bias.type.shape.dims[0], 1, 1);
    return lk_cuda_add(request, out, result,
                       lk_cuda_viewed(bias, shape, lk_dense_view(&shape, NULL)), addend);
  }
  if (lk_is_present(&addend)) return lk_cuda_add(request, out, result, addend, LK_NO_TENSOR);
  return result.operand == out.operand ? LK_OK : lk_cuda_copy(request, out, result);
}

/* Whether each pixel is multiplied by the filter on its own. cuBLASLt then adds the bias and the
 * addend as it goes, and writes a filter's gradient in fp32. */
static bool is_product(const lk_cuda_request *request, lk_cuda_tensor filter) {
  const lk_attrs *attrs = &request->node->attrs;
  for (int axis = 0; axis < 2; axis++)
    if (filter.type.shape.dims[2 + axis] != 1 || attrs->window.stride[axis] != 1 ||
        attrs->window.pad_before[axis] != 0 || attrs->window.pad_after[axis] != 0)
      return false;
  return attrs->groups == 1;
}

/* An image as pixels by channels, or a 1x1 filter as outputs by inputs. */
static lk_cuda_tensor as_matrix(lk_cuda_tensor tensor) {
  if (!lk_is_present(&tensor)) return tensor;
  const int64_t *dims = tensor.type.shape.dims;
  lk_shape shape = LK_SHAPE(dims[0] * dims[2] * dims[3], dims[1]);
  return lk_cuda_viewed(tensor, shape, lk_dense_view(&shape, NULL));
}

static lk_cuda_tensor matrix_operand(const lk_cuda_request *request, int operand) {
  return as_matrix(lk_cuda_operand(request, operand));
}

lk_status lk_cuda_conv(const lk_cuda_request *request) {
  enum { BIAS = 2, ADDEND, OUT };
  lk_cuda_tensor addend = lk_cuda_operand(request, ADDEND);
  lk_cuda_tensor out = lk_cuda_operand(request, OUT);
  if (is_product(request, lk_cuda_operand(request, FILTER))) {
    lk_status status = lk_cuda_multiply(
        request, matrix_operand(request, X), lk_cuda_transposed(matrix_operand(request, FILTER)),
        lk_cuda_operand(request, BIAS), as_matrix(addend), as_matrix(out));
    if (status != LK_UNSUPPORTED) return status;
  }
  lk_cuda_tensor result = result_for(request, out, addend);
  lk_cuda_tensor filter;
  padding x;
  LK_TRY(packed_filter(request, &filter));
  LK_TRY(pad_input(request, 0, &x));
  LK_TRY(convolve(request, LK_DNN_Y, &x, filter, result));
  return deliver(request, out, result, lk_cuda_operand(request, BIAS), addend);
}

lk_status lk_cuda_conv_input_grad(const lk_cuda_request *request) {
  enum { DY = 0, ADDEND = 2, OUT = 3 };
  lk_cuda_tensor addend = lk_cuda_operand(request, ADDEND);
  lk_cuda_tensor out = lk_cuda_operand(request, OUT);
  if (is_product(request, lk_cuda_operand(request, FILTER))) {
    lk_status status =
        lk_cuda_multiply(request, matrix_operand(request, DY), matrix_operand(request, FILTER),
                         LK_NO_TENSOR, as_matrix(addend), as_matrix(out));
    if (status != LK_UNSUPPORTED) return status;
  }
  padding dx = padding_for(request, result_for(request, out, addend));
  lk_cuda_tensor filter;
  LK_TRY(packed_filter(request, &filter));
  LK_TRY(convolve(request, LK_DNN_DX, &dx, filter, lk_cuda_operand(request, DY)));
  return deliver(request, out, dx.inside, LK_NO_TENSOR, addend);
}

lk_status lk_cuda_conv_filter_grad(const lk_cuda_request *request) {
  enum { DY, IMAGE, OUT };
  lk_cuda_tensor out = lk_cuda_operand(request, OUT);
  if (is_product(request, out)) {
    lk_status status = lk_cuda_multiply(request, lk_cuda_transposed(matrix_operand(request, DY)),
                                        matrix_operand(request, IMAGE), LK_NO_TENSOR, LK_NO_TENSOR,
                                        as_matrix(out));
    if (status != LK_UNSUPPORTED) return status;
  }
  lk_cuda_tensor result = room_for(request, out.type.shape);
  padding x;
  LK_TRY(pad_input(request, IMAGE, &x));
  LK_TRY(convolve(request, LK_DNN_DFILTER, &x, result, lk_cuda_operand(request, DY)));
  return lk_cuda_copy(request, out, result);
}

#include <lockstep/dlpack.h>

#include "data/data.h"

#include <stdlib.h>
#include <string.h>

/* DLPack asks for this of a tensor's data. */
enum { DATA_ALIGNMENT = 256 };

static const uint8_t codes[LK_DTYPE_COUNT] = {
    [LK_F32] = kDLFloat, [LK_F64] = kDLFloat, [LK_F16] = kDLFloat, [LK_BF16] = kDLBfloat,
    [LK_I8] = kDLInt,    [LK_I16] = kDLInt,   [LK_I32] = kDLInt,   [LK_I64] = kDLInt,
    [LK_U8] = kDLUInt,   [LK_U16] = kDLUInt,  [LK_U32] = kDLUInt,  [LK_U64] = kDLUInt,
    [LK_BOOL] = kDLBool};

static DLDataType dlpack_type_of(lk_dtype dtype) {
  return (DLDataType){codes[dtype], (uint8_t)(8 * lk_dtype_size(dtype)), 1};
}

/* ---- In ---- */

static lk_status read_dtype(DLDataType given, lk_dtype *out) {
  for (lk_dtype dtype = LK_F32; dtype <= LK_BOOL; dtype++) {
    DLDataType known = dlpack_type_of(dtype);
    *out = dtype;
    if (known.code == given.code && known.bits == given.bits && known.lanes == given.lanes)
      return LK_OK;
  }
  return lk_fail(LK_UNSUPPORTED, "its type (code %d, %d bits, %d lanes) is not supported",
                 given.code, given.bits, given.lanes);
}

static lk_status require_host_memory(DLDevice device) {
  DLDeviceType type = device.device_type;
  if (type == kDLCPU || type == kDLCUDAHost || type == kDLROCMHost) return LK_OK;
  if (type == kDLCUDA || type == kDLCUDAManaged)
    return lk_fail(LK_UNSUPPORTED, "it is on CUDA device %d: copy it to the CPU", device.device_id);
  return lk_fail(LK_UNSUPPORTED, "it is on a device of DLPack type %d: copy it to the CPU",
                 (int)type);
}

static lk_status read_type(const DLTensor *tensor, lk_type *out) {
  LK_TRY(require_host_memory(tensor->device));
  LK_TRY(read_dtype(tensor->dtype, &out->dtype));
  LK_REQUIRE(tensor->ndim >= 0 && tensor->ndim <= LK_MAX_RANK, "it has %d axes, and the most is %d",
             tensor->ndim, LK_MAX_RANK);
  LK_REQUIRE(tensor->shape || tensor->ndim == 0, "it has no shape");
  out->shape = (lk_shape){.rank = tensor->ndim};
  for (int axis = 0; axis < tensor->ndim; axis++) {
    LK_REQUIRE(tensor->shape[axis] >= 0, "it has a negative dim");
    out->shape.dims[axis] = tensor->shape[axis];
  }
  LK_TRY(lk_shape_check(&out->shape));
  LK_REQUIRE(tensor->data || lk_elements(&out->shape) == 0, "it has no data");
  return LK_OK;
}

/* The tensor's own elements if they are row-major, or else a copy in `arena`. */
static const void *row_major_elements(const DLTensor *tensor, const lk_type *type,
                                      lk_arena *arena) {
  if (lk_elements(&type->shape) == 0) return "";
  const char *first = (const char *)tensor->data + tensor->byte_offset;
  lk_view dense = lk_dense_view(&type->shape, NULL);
  lk_view given = dense;
  for (int axis = 0; tensor->strides && axis < tensor->ndim; axis++)
    given.strides[axis] = tensor->strides[axis];
  if (lk_same_strides(&type->shape, &given, &dense)) return first;
  void *copy = lk_arena_alloc(arena, lk_type_bytes(type), 1);
  if (copy) lk_copy_strided(type, copy, &dense, first, &given);
  return copy;
}

lk_status lk_data_add_dlpack(lk_data *data, const char *name, const DLTensor *tensor) {
  LK_REQUIRE(name && tensor, "an array needs a name and a tensor");
  lk_type type = {0};
  LK_TRY(lk_context(read_type(tensor, &type), "the tensor '%s'", name));
  const void *elements = row_major_elements(tensor, &type, &data->arena);
  LK_ALLOCATED(elements);
  return lk_data_add_array(data, name, type.dtype, type.shape, elements);
}

/* ---- Out ---- */

typedef struct handed {
  DLManagedTensorVersioned tensor;
  lk_shape shape;
  lk_view view;
  void *copy;
} handed;

static void delete_handed(DLManagedTensorVersioned *tensor) {
  if (!tensor) return;
  handed *self = tensor->manager_ctx;
  free(self->copy);
  free(self);
}

static lk_status check_view(const lk_array_view *view) {
  LK_REQUIRE(view->dtype > LK_NO_DTYPE && view->dtype <= LK_BOOL, "the view has no valid dtype");
  LK_TRY(lk_shape_check(&view->shape));
  LK_REQUIRE(lk_shape_is_known(&view->shape) && (view->elements || lk_elements(&view->shape) == 0),
             "the view only describes a shape, and has no elements");
  return LK_OK;
}

lk_status lk_view_to_dlpack(const lk_array_view *view, lk_handover handover,
                            DLManagedTensorVersioned **out) {
  *out = NULL;
  LK_TRY(check_view(view));
  handed *self = lk_calloc(1, sizeof *self);
  LK_ALLOCATED(self);
  size_t bytes = lk_type_bytes(&(lk_type){view->dtype, view->shape});
  void *elements = bytes ? (void *)view->elements : NULL;
  if (elements && handover != LK_BORROW) {
    self->copy = aligned_alloc(DATA_ALIGNMENT, lk_round_up(bytes, DATA_ALIGNMENT));
    if (!self->copy) {
      free(self);
      return lk_fail(LK_NO_MEMORY, "out of memory");
    }
    elements = memcpy(self->copy, elements, bytes);
  }
  self->shape = view->shape;
  self->view = lk_dense_view(&view->shape, NULL);
  self->tensor =
      (DLManagedTensorVersioned){.version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION},
                                 .manager_ctx = self,
                                 .deleter = delete_handed,
                                 .flags = handover == LK_BORROW ? DLPACK_FLAG_BITMASK_READ_ONLY
                                                                : DLPACK_FLAG_BITMASK_IS_COPIED,
                                 .dl_tensor = {.data = elements,
                                               .device = {kDLCPU, 0},
                                               .ndim = view->shape.rank,
                                               .dtype = dlpack_type_of(view->dtype),
                                               .shape = self->shape.dims,
                                               .strides = self->view.strides}};
  *out = &self->tensor;
  return LK_OK;
}

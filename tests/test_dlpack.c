/* DLPack tensors, in and out. */
#include <lockstep/dlpack.h>

#include "data/data.h"
#include "tests/support/training.h"

static const float numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11};

static DLTensor matrix_of(int64_t *shape, int64_t *strides, size_t first) {
  return (DLTensor){.data = (void *)numbers,
                    .device = {kDLCPU, 0},
                    .ndim = 2,
                    .dtype = {kDLFloat, 32, 1},
                    .shape = shape,
                    .strides = strides,
                    .byte_offset = first * sizeof(float)};
}

static lk_data *some_data(void) {
  return data_of(samples_of("f32[1]=0", NULL));
}

static const lk_tensor *taken(DLTensor tensor) {
  lk_data *data = some_data();
  expect_ok(lk_data_add_dlpack(data, "t", &tensor));
  return &lk_find_array(data, "t")->tensor;
}

static void any_strides_give_the_logical_array(void **state) {
  struct {
    int64_t shape[2], strides[2];
    size_t first;
    const char *want;
    bool is_in_place;
  } rows[] = {{{2, 3}, {3, 1}, 2, "f32[2,3]=2,3,4,5,6,7", true},
              {{1, 3}, {77, 1}, 1, "f32[1,3]=1,2,3", true},
              {{2, 3}, {1, 2}, 0, "f32[2,3]=0,2,4,1,3,5"},
              {{2, 2}, {6, 2}, 1, "f32[2,2]=1,3,7,9"},
              {{2, 3}, {-3, -1}, 11, "f32[2,3]=11,10,9,8,7,6"},
              {{2, 2}, {0, 1}, 4, "f32[2,2]=4,5,4,5"}};
  for (size_t i = 0; i < LK_COUNT(rows); i++) {
    const lk_tensor *got = taken(matrix_of(rows[i].shape, rows[i].strides, rows[i].first));
    lk_tensor want = parse_tensor(rows[i].want);
    expect_same_tensor(rows[i].want, got, &want, 0);
    expect((got->data == numbers + rows[i].first) == rows[i].is_in_place, "row %zu", i);
  }
  expect(taken(matrix_of((int64_t[]){2, 3}, NULL, 3))->data == numbers + 3, "it was copied");
}

static void an_empty_tensor_needs_no_data(void **state) {
  DLTensor empty = matrix_of((int64_t[]){0, 3}, NULL, 0);
  empty.data = NULL;
  expect(lk_shape_equal(&taken(empty)->type.shape, &LK_SHAPE(0, 3)), "its shape changed");
}

static void what_cannot_be_read_is_refused(void **state) {
  lk_data *data = some_data();
  const DLTensor sound = matrix_of((int64_t[]){2, 3}, NULL, 0);
  DLTensor tensor = sound;
  tensor.device = (DLDevice){kDLCUDA, 1};
  expect_refused(lk_data_add_dlpack(data, "t", &tensor), LK_UNSUPPORTED,
                 "the tensor 't': it is on CUDA device 1");
  tensor.device.device_type = kDLMetal;
  expect_refused(lk_data_add_dlpack(data, "t", &tensor), LK_UNSUPPORTED, "copy it to the CPU");
  const DLDataType types[] = {{kDLComplex, 64, 1}, {kDLFloat, 32, 4}, {kDLInt, 4, 1}};
  for (size_t i = 0; i < LK_COUNT(types); i++) {
    tensor = sound;
    tensor.dtype = types[i];
    expect_refused(lk_data_add_dlpack(data, "t", &tensor), LK_UNSUPPORTED, "its type");
  }
  tensor = sound;
  tensor.ndim = LK_MAX_RANK + 1;
  expect_refused(lk_data_add_dlpack(data, "t", &tensor), LK_INVALID, "9 axes");
  tensor = matrix_of((int64_t[]){-1, 3}, NULL, 0);
  expect_refused(lk_data_add_dlpack(data, "t", &tensor), LK_INVALID, "negative dim");
  tensor = sound;
  tensor.data = NULL;
  expect_refused(lk_data_add_dlpack(data, "t", &tensor), LK_INVALID, "no data");
  DLManagedTensorVersioned *out = NULL;
  expect_refused(lk_view_to_dlpack(&(lk_array_view){LK_F32, LK_SHAPE(2)}, LK_COPY, &out),
                 LK_INVALID, "no elements");
}

static void release_tensor(void *tensor) {
  ((DLManagedTensorVersioned *)tensor)->deleter(tensor);
}

static DLManagedTensorVersioned *handed(lk_dtype dtype, lk_handover handover) {
  DLManagedTensorVersioned *out = NULL;
  expect_ok(lk_view_to_dlpack(&(lk_array_view){dtype, LK_SHAPE(2, 3), numbers}, handover, &out));
  release_later(release_tensor, out);
  return out;
}

static void every_dtype_goes_out_and_comes_back(void **state) {
  const DLDataType want[LK_DTYPE_COUNT] = {
      [LK_F32] = {kDLFloat, 32},   [LK_F64] = {kDLFloat, 64}, [LK_F16] = {kDLFloat, 16},
      [LK_BF16] = {kDLBfloat, 16}, [LK_I8] = {kDLInt, 8},     [LK_U8] = {kDLUInt, 8},
      [LK_I16] = {kDLInt, 16},     [LK_U16] = {kDLUInt, 16},  [LK_I32] = {kDLInt, 32},
      [LK_U32] = {kDLUInt, 32},    [LK_I64] = {kDLInt, 64},   [LK_U64] = {kDLUInt, 64},
      [LK_BOOL] = {kDLBool, 8}};
  for (lk_dtype dtype = LK_F32; dtype <= LK_BOOL; dtype++) {
    DLTensor out = handed(dtype, LK_COPY)->dl_tensor;
    expect(out.dtype.code == want[dtype].code && out.dtype.bits == want[dtype].bits, "%s",
           lk_dtype_name(dtype));
    const lk_tensor *back = taken(out);
    expect(back->type.dtype == dtype && lk_shape_equal(&back->type.shape, &LK_SHAPE(2, 3)) &&
               memcmp(back->data, (const void *)numbers, lk_type_bytes(&back->type)) == 0,
           "%s changed", lk_dtype_name(dtype));
  }
}

static void a_tensor_says_whether_it_borrows(void **state) {
  const DLManagedTensorVersioned *copy = handed(LK_F32, LK_COPY);
  expect(copy->dl_tensor.data != numbers && (uintptr_t)copy->dl_tensor.data % 256 == 0 &&
             copy->flags == DLPACK_FLAG_BITMASK_IS_COPIED,
         "it is no aligned copy");
  const DLManagedTensorVersioned *loan = handed(LK_F32, LK_BORROW);
  expect(loan->dl_tensor.data == numbers && loan->flags == DLPACK_FLAG_BITMASK_READ_ONLY,
         "it is no read-only loan");
  expect(loan->version.major == 1 && loan->dl_tensor.strides[0] == 3, "it is described wrongly");
}

int main(void) {
  const struct CMUnitTest tests[] = {
      TEST(any_strides_give_the_logical_array), TEST(an_empty_tensor_needs_no_data),
      TEST(what_cannot_be_read_is_refused),     TEST(every_dtype_goes_out_and_comes_back),
      TEST(a_tensor_says_whether_it_borrows),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}

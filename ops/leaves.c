/* The builders of a model's inputs, constants, weights and outputs. */
#include "ops/ops.h"

#include "runtime/random.h"

#include <math.h>
#include <string.h>
#include <xxhash.h>

static lk_status check_name(const char *name) {
  LK_REQUIRE(name && name[0] && !strchr(name, '\n'), "a name must be one line, and not empty");
  return LK_OK;
}

static lk_status check_new_leaf(lk_graph *g, const char *name) {
  LK_TRY(check_name(name));
  LK_REQUIRE(!lk_has_leaf(g, name), "the name '%s' is taken", name);
  return LK_OK;
}

static lk_status check_stored_shape(const lk_shape *shape) {
  LK_TRY(lk_shape_check(shape));
  LK_REQUIRE(lk_shape_is_known(shape), "stored data needs known dims, not %s", LK_SHOW(*shape));
  return LK_OK;
}

lk_value lk_input(lk_graph *g, const char *name, lk_dtype dtype, lk_shape shape) {
  lk_graph_fail(g, check_new_leaf(g, name));
  const char *scope = g->scope;
  lk_graph_scope(g, name);
  lk_value input = lk_emit(g, &lk_op_input, &(lk_attrs){.dtype = dtype, .shape = shape}, 0, NULL);
  g->scope = scope;
  return input;
}

static lk_status check_output(const lk_graph *g, const char *name, lk_value value) {
  LK_TRY(check_name(name));
  LK_REQUIRE(lk_info(g, value)->producer, "output '%s' is not a value of this graph", name);
  for (int i = 0; i < g->result_count; i++)
    LK_REQUIRE(!g->results[i].name || strcmp(g->results[i].name, name) != 0,
               "there are two outputs named '%s'", name);
  return LK_OK;
}

void lk_output(lk_graph *g, const char *name, lk_value value) {
  lk_graph_fail(g, check_output(g, name, value));
  lk_graph_add_result(g, (lk_result){.value = value, .name = lk_graph_copy_text(g, name)});
}

/* Room for a constant's elements, or NULL after an error. */
static void *constant_storage(lk_graph *g, const lk_type *type) {
  if (type->dtype <= LK_NO_DTYPE || type->dtype > LK_BOOL)
    lk_graph_fail(g, lk_fail(LK_INVALID, "%d is not a dtype", (int)type->dtype));
  lk_graph_fail(g, check_stored_shape(&type->shape));
  return g->status == LK_OK ? lk_graph_alloc(g, lk_type_bytes(type), 1) : NULL;
}

lk_value lk_constant(lk_graph *g, lk_dtype dtype, lk_shape shape, const void *data) {
  lk_type type = {dtype, shape};
  void *copy = constant_storage(g, &type);
  if (!copy) return LK_NO_VALUE;
  if (!data && lk_elements(&shape))
    return lk_graph_fail(g, lk_fail(LK_INVALID, "a constant needs data"));
  lk_convert(copy, dtype, data, dtype, lk_elements(&shape));
  return lk_graph_add_constant(g, &type, copy);
}

lk_value lk_scalar(lk_graph *g, lk_dtype dtype, double value) {
  lk_type type = {.dtype = dtype};
  void *element = constant_storage(g, &type);
  if (!element) return LK_NO_VALUE;
  lk_store_real(element, dtype, 0, value);
  return lk_graph_add_constant(g, &type, element);
}

lk_value lk_number(lk_graph *g, lk_value like, double value) {
  return lk_scalar(g, lk_dtype_of(g, like), value);
}

lk_value lk_zeros_like(lk_graph *g, lk_value x) {
  return lk_expand(g, lk_number(g, x, 0), lk_shape_of(g, x));
}

lk_value lk_lower_triangle(lk_graph *g, int64_t rows, int64_t columns, int64_t diagonal) {
  lk_type type = {LK_BOOL, LK_SHAPE(rows, columns)};
  uint8_t *mask = constant_storage(g, &type);
  if (!mask) return LK_NO_VALUE;
  for (int64_t row = 0; row < rows; row++)
    for (int64_t column = 0; column < columns; column++)
      mask[row * columns + column] = column - row <= diagonal;
  return lk_graph_add_constant(g, &type, mask);
}

/* Box and Muller's transform. */
static double standard_normal(uint64_t key, size_t index) {
  double radius = sqrt(-2 * log(1 - lk_random_unit(key, 2 * index)));
  return radius * cos(2 * M_PI * lk_random_unit(key, 2 * index + 1));
}

static lk_value add_weight(lk_graph *g, const char *name, lk_shape shape, lk_init init,
                           bool trainable) {
  lk_graph_fail(g, check_new_leaf(g, name));
  float *data = constant_storage(g, &(lk_type){LK_F32, shape});
  if (!data) return LK_NO_VALUE;
  uint64_t key = XXH3_64bits_withSeed(name, strlen(name), init.seed);
  size_t count = lk_elements(&shape);
  for (size_t i = 0; i < count; i++) {
    double noise = init.data || init.deviation == 0 ? 0 : init.deviation * standard_normal(key, i);
    data[i] = init.data ? init.data[i] : (float)(init.mean + noise);
  }
  return lk_graph_add_weight(g, (lk_weight){lk_graph_copy_text(g, name), shape, trainable, data});
}

lk_value lk_parameter(lk_graph *g, const char *name, lk_shape shape, lk_init init) {
  return add_weight(g, name, shape, init, true);
}

lk_value lk_buffer(lk_graph *g, const char *name, lk_shape shape, lk_init init) {
  return add_weight(g, name, shape, init, false);
}

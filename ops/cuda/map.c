/* The kernels that are chains of formulas: pointwise ops, and those that copy or add a tensor into
 * a part of another. Dropout walks its operands the same way. */
#include "ops/cuda/cuda.h"
#include "ops/walk.h"
#include "runtime/file.h"

/* Merges the axes that all views step evenly. */
static lk_axes axes_of(const lk_shape *shape, int count, const lk_view *views) {
  lk_walk walk = lk_walk_of(shape, count, views);
  lk_axes axes = {.rank = walk.rows > 1 ? 2 + walk.outer.rank : 1,
                  .count = (int64_t)lk_elements(shape),
                  .dims = {(int64_t)walk.columns, (int64_t)walk.rows}};
  for (int k = 0; k < count; k++) {
    axes.strides[k][0] = walk.tensors[k].column_stride;
    axes.strides[k][1] = walk.tensors[k].row_stride;
    for (int axis = 2; axis < axes.rank; axis++) {
      axes.dims[axis] = walk.outer.dims[axes.rank - 1 - axis];
      axes.strides[k][axis] = walk.tensors[k].outer.strides[axes.rank - 1 - axis];
    }
  }
  return axes;
}

static bool takes_vectors(const lk_axes *axes, int index, const lk_cuda_tensor *tensor) {
  for (int axis = 1; axis < axes->rank; axis++)
    if (axes->strides[index][axis] % LK_VECTOR_WIDTH != 0) return false;
  return axes->strides[index][0] == 1 && lk_cuda_width((size_t)axes->dims[0], 1, tensor) > 1;
}

static void set_width(lk_launch *launch, bool uses_vectors) {
  lk_axes *axes = &launch->arguments.map.axes;
  launch->width = uses_vectors ? LK_VECTOR_WIDTH : 1;
  axes->dims[0] /= launch->width;
  axes->count /= launch->width;
  launch->blocks = lk_blocks_for((size_t)axes->count);
}

/* ---- Chains ---- */

typedef enum arithmetic { IN_FLOAT, IN_DOUBLE, IN_INTEGERS } arithmetic;
static const char *const number_types[] = {"float", "double", "int64_t"};

/* The same choice as the reference kernel's, in the narrowest type that is exact. */
static arithmetic arithmetic_for(const lk_chain *chain, int count, const lk_cuda_tensor *tensors) {
  bool has_floats = chain->step_count > 1 || chain->steps[0].formula == LK_FORMULA_NONZERO;
  bool has_doubles = tensors[0].type.dtype == LK_F64;
  for (int k = 1; k < count; k++) {
    has_floats |= lk_is_float(tensors[k].type.dtype);
    has_floats |= tensors[k].type.dtype == LK_U64 && lk_is_float(tensors[0].type.dtype);
    has_doubles |= tensors[k].type.dtype == LK_F64;
  }
  if (!has_floats) return IN_INTEGERS;
  return has_doubles ? IN_DOUBLE : IN_FLOAT;
}

static lk_text code_of(const lk_chain *chain, arithmetic kind) {
#define NAME(name, expression) #name,
  static const char *const formulas[] = {LK_FORMULAS(NAME)};
#undef NAME
  const char *number = number_types[kind];
  lk_text code = {0};
  lk_text_add(&code, "", "__forceinline__ %s formula(const lk_arguments &a, const %s *x) {", number,
              number);
  lk_text_add(&code, "\n", "%s y[%d];", number, chain->step_count);
  for (int s = 0; s < chain->step_count; s++) {
    const struct lk_chain_step *step = &chain->steps[s];
    if (kind == IN_INTEGERS) {
      lk_text_add(&code, "\n", "y[%d] = on_integers<%d>(a, ", s, (int)step->formula);
    } else {
      lk_text_add(&code, "\n", "y[%d] = formula_%s(", s, formulas[step->formula]);
    }
    for (int k = 0; k < LK_FORMULA_OPERANDS; k++) {
      bool is_input = step->operands[k] < LK_CHAIN_INPUTS;
      lk_text_add(&code, k ? ", " : "", "%s[%d]", is_input ? "x" : "y",
                  step->operands[k] - (is_input ? 0 : LK_CHAIN_INPUTS));
    }
    lk_text_add(&code, "", ");");
  }
  lk_text_add(&code, "\n", "return y[%d];\n}", chain->step_count - 1);
  return code;
}

/* Tensor 0 is the output, and the inputs follow. */
static lk_status add_chain(const lk_cuda_request *request, const lk_chain *chain, int count,
                           const lk_cuda_tensor *tensors) {
  const lk_shape *shape = &tensors[0].type.shape;
  lk_view views[LK_KERNEL_TENSORS] = {0};
  for (int k = 0; k < count; k++)
    views[k] = lk_broadcast_view(&tensors[k].type.shape, &tensors[k].view, shape);
  lk_launch launch = {
      .file = "map", .function = "chain", .arguments.map.axes = axes_of(shape, count, views)};

  const lk_axes *axes = &launch.arguments.map.axes;
  bool uses_vectors = takes_vectors(axes, 0, &tensors[0]);
  unsigned repeats = 0;
  for (int k = 1; k < count; k++) {
    if (axes->strides[k][0] == 0) repeats |= LK_BIT(k - 1);
    uses_vectors &= axes->strides[k][0] == 0 || takes_vectors(axes, k, &tensors[k]);
  }
  set_width(&launch, uses_vectors);

  arithmetic kind = arithmetic_for(chain, count, tensors);
  lk_text code = code_of(chain, kind);
  lk_path parameters =
      lk_path_of("%s, %u, formula", number_types[kind], uses_vectors ? repeats : 0);
  launch.real_type = number_types[kind == IN_DOUBLE ? IN_DOUBLE : IN_FLOAT];
  launch.is_rough = kind == IN_FLOAT && lk_is_half(tensors[0].type.dtype);
  launch.code = code.text;
  launch.parameters = parameters.text;
  return lk_cuda_launch(request, &launch, count, tensors);
}

lk_status lk_cuda_copy(const lk_cuda_request *request, lk_cuda_tensor to, lk_cuda_tensor from) {
  static const lk_chain copy = {1, {{LK_FORMULA_COPY, {0}}}};
  return add_chain(request, &copy, LK_TENSORS(to, from));
}

lk_status lk_cuda_add(const lk_cuda_request *request, lk_cuda_tensor to, lk_cuda_tensor a,
                      lk_cuda_tensor b, lk_cuda_tensor c) {
  int steps = lk_is_present(&c) ? 2 : 1;
  lk_chain sum = {steps, {{LK_FORMULA_ADD, {0, 1}}, {LK_FORMULA_ADD, {LK_CHAIN_INPUTS, 2}}}};
  return add_chain(request, &sum, 2 + steps, (lk_cuda_tensor[]){to, a, b, c});
}

lk_status lk_cuda_pointwise(const lk_cuda_request *request) {
  int inputs = request->node->input_count;
  lk_cuda_tensor tensors[LK_KERNEL_TENSORS] = {lk_cuda_operand(request, inputs)};
  lk_cuda_operands(request, inputs, tensors + 1);
  lk_chain chain = lk_chain_of(request->node);
  return add_chain(request, &chain, inputs + 1, tensors);
}

static lk_status transfer(const lk_cuda_request *request, lk_cuda_tensor to, lk_cuda_tensor from,
                          bool adds) {
  return adds ? lk_cuda_add(request, to, to, from, LK_NO_TENSOR) : lk_cuda_copy(request, to, from);
}

lk_status lk_cuda_store(const lk_cuda_request *request) {
  return transfer(request, lk_cuda_operand(request, 0), lk_cuda_operand(request, 1),
                  request->node->attrs.accumulate);
}

lk_status lk_cuda_unslice(const lk_cuda_request *request) {
  enum { PART, ADDEND, OUT, OPERANDS };
  lk_cuda_tensor tensors[OPERANDS];
  lk_cuda_operands(request, OPERANDS, tensors);
  lk_view view = tensors[OUT].view;
  lk_op_slice.view(request->node, &tensors[OUT].type.shape, &tensors[PART].type.shape, &view);
  LK_TRY(lk_cuda_start_from(request, tensors[ADDEND], tensors[OUT]));
  return transfer(request, lk_cuda_viewed(tensors[OUT], tensors[PART].type.shape, view),
                  tensors[PART], lk_is_present(&tensors[ADDEND]));
}

lk_status lk_cuda_concat(const lk_cuda_request *request) {
  const lk_node *node = request->node;
  lk_cuda_tensor out = lk_cuda_operand(request, node->input_count);
  lk_view view = out.view;
  for (int k = 0; k < node->input_count; k++) {
    lk_cuda_tensor part = lk_cuda_operand(request, k);
    LK_TRY(lk_cuda_copy(request, lk_cuda_viewed(out, part.type.shape, view), part));
    view.offset += part.type.shape.dims[node->attrs.axis] * view.strides[node->attrs.axis];
  }
  return LK_OK;
}

lk_status lk_cuda_random_drop(const lk_cuda_request *request) {
  enum { IN, KEY, OUT, OPERANDS };
  const lk_attrs *attrs = &request->node->attrs;
  lk_cuda_tensor tensors[OPERANDS];
  lk_cuda_operands(request, OPERANDS, tensors);
  const lk_shape *shape = &tensors[OUT].type.shape;
  lk_view views[] = {tensors[OUT].view, lk_dense_view(shape, NULL)};
  lk_launch launch = {.file = "map",
                      .function = "random_drop",
                      .real_type = "float",
                      .arguments.map = {axes_of(shape, 2, views), attrs->index, attrs->step,
                                        lk_drop_threshold(attrs->rate),
                                        (float)lk_drop_scale(attrs->rate), attrs->draws}};
  const lk_axes *axes = &launch.arguments.map.axes;
  set_width(&launch, takes_vectors(axes, 0, &tensors[IN]) && takes_vectors(axes, 0, &tensors[OUT]));
  return lk_cuda_launch(request, &launch, OPERANDS, tensors);
}

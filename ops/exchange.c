/* Ops that touch stored state or other replicas. Their reference kernels are those of a replica
 * that is alone. The contracts of the collectives are in collectives/comm.h. */
#include "ops/ops.h"

static lk_status state_infer(lk_node *node, const lk_type *in, lk_type *out) {
  return lk_op_input.infer(node, in, out);
}

/* A tensor that lies attrs.start bytes into the region attrs.index, and outlives the step. */
const lk_op_def lk_op_state = {
    .name = "state", .output_count = 1, .traits = LK_LEAF, .infer = state_infer};

/* ---- store(state, x) ----
 * attrs.accumulate adds x to the state. attrs.direct promises that nothing reads the state earlier
 * in the step, so that x may be computed in its place. */

static lk_status store_infer(lk_node *node, const lk_type *in, lk_type *out) {
  LK_TRY(lk_require_float(in, "the state"));
  return lk_require_type(&in[1], in->dtype, in->shape, "the value");
}

static lk_status store_reference(const lk_node *node, const lk_tensor *in, const lk_tensor *out) {
  for (size_t i = 0; i < lk_size(in); i++)
    lk_set(in, i, lk_get(&in[1], i) + (node->attrs.accumulate ? lk_get(in, i) : 0));
  return LK_OK;
}

const lk_op_def lk_op_store = {
    .name = "store",
    .input_count = 2,
    .traits = LK_EFFECT,
    .infer = store_infer,
    .reference = store_reference,
    .input_layouts = {LK_ROW_MAJOR, LK_ANY_STRIDES},
    .written_inputs = LK_BIT(0),
};

/* ---- all_reduce(float64 vector) ---- */

static lk_status all_reduce_infer(lk_node *node, const lk_type *in, lk_type *out) {
  *out = in[0];
  return lk_require_type(in, LK_F64, LK_SHAPE(LK_UNKNOWN), "the input");
}

static lk_status copy_own(const lk_node *node, const lk_tensor *in, const lk_tensor *out) {
  lk_convert(out->data, out->type.dtype, in->data, in->type.dtype, lk_size(in));
  return LK_OK;
}

const lk_op_def lk_op_all_reduce = {
    .name = "all_reduce",
    .input_count = 1,
    .output_count = 1,
    .traits = LK_COLLECTIVE | LK_NO_GRADIENT,
    .infer = all_reduce_infer,
    .reference = copy_own,
};

/* ---- replica_reduce(x): by the lk_reduction in attrs.index. The parallelize pass builds it from
 * all_reduce. ---- */

static lk_status replica_reduce_infer(lk_node *node, const lk_type *in, lk_type *out) {
  LK_REQUIRE(node->attrs.index >= LK_SUM && node->attrs.index <= LK_MINIMUM,
             "%d is not a reduction", node->attrs.index);
  *out = in[0];
  return lk_require_float(in, "the input");
}

static void replica_reduce_grad(lk_graph *g, const lk_node *node, lk_value dy, lk_value *dx) {
  if (node->attrs.index == LK_SUM) dx[0] = lk_all_reduce(g, dy, LK_SUM);
}

static void alone(lk_graph *g, const lk_node *node, lk_value *out) {
  out[0] = node->inputs[0];
}

const lk_op_def lk_op_replica_reduce = {
    .name = "replica_reduce",
    .input_count = 1,
    .output_count = 1,
    .infer = replica_reduce_infer,
    .grad = replica_reduce_grad,
    .expand = alone,

    .traits = LK_COLLECTIVE,
    .full_inputs = ~0U,
    .full_outputs = ~0U,
};

lk_value lk_all_reduce(lk_graph *g, lk_value x, lk_reduction reduction) {
  return lk_emit(g, &lk_op_replica_reduce, &(lk_attrs){.index = (int)reduction}, LK_INPUTS(x));
}

lk_value lk_sum_over_replicas(lk_graph *g, lk_value x) {
  lk_dtype dtype = lk_dtype_of(g, x);
  if (!lk_is_float(dtype)) x = lk_cast(g, x, LK_F64);
  return lk_cast(g, lk_all_reduce(g, x, LK_SUM), dtype);
}

/* ---- join_replicas(x): the x of all attrs.index replicas, along axis 0 ---- */

static lk_status join_infer(lk_node *node, const lk_type *in, lk_type *out) {
  LK_REQUIRE(in->shape.rank > 0, "the input must not be a scalar");
  *out = in[0];
  out->shape.dims[0] *= node->attrs.index;
  return LK_OK;
}

const lk_op_def lk_op_join_replicas = {
    .name = "join_replicas",
    .input_count = 1,
    .output_count = 1,
    .traits = LK_COLLECTIVE | LK_NO_GRADIENT | LK_ONE_DTYPE,
    .infer = join_infer,
    .reference = copy_own,
};

/* ---- The collectives on buckets ---- */

static lk_status bucket_infer(lk_node *node, const lk_type *in, lk_type *out) {
  for (int i = 0; i < node->input_count; i++)
    LK_TRY(lk_require_type(&in[i], LK_F32, LK_SHAPE(in->shape.dims[0]), "the bucket"));
  return LK_OK;
}

static lk_status nothing_to_exchange(const lk_node *node, const lk_tensor *in,
                                     const lk_tensor *out) {
  return LK_OK;
}

#define BUCKET_COLLECTIVE(op, arity)                                                               \
  const lk_op_def lk_op_##op = {.name = #op,                                                       \
                                .input_count = (arity),                                            \
                                .traits = LK_COLLECTIVE | LK_EFFECT,                               \
                                .infer = bucket_infer,                                             \
                                .reference = nothing_to_exchange,                                  \
                                .written_inputs = ~0U};

/* (member 0's bucket, this replica's); the members' lie attrs.step elements apart. */
BUCKET_COLLECTIVE(reduce_scatter, 2)
BUCKET_COLLECTIVE(all_gather, 1)
/* Nothing on any lane moves past a barrier. */
BUCKET_COLLECTIVE(barrier, 0)

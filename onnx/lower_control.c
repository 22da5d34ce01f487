/* ONNX's If, Loop and Scan. A step is a static graph, so a branch is chosen and a loop is unrolled
 * as soon as the shapes are known. */
#include "onnx/body.h"
#include "onnx/builders.h"

#include <inttypes.h>

static lk_status take_branch(lk_body *body) {
  LK_REQUIRE(body->proto->n_inputs == 0 && (int)body->proto->n_outputs == body->call->output_count,
             "its branches must take no input, and give %d output(s)", body->call->output_count);
  return lk_body_run(body, NULL, body->call->outputs);
}

static lk_status lower_if(const lk_onnx_call *call) {
  double condition = 0;
  LK_TRY(lk_onnx_scalar(call, 0, "condition", &condition));
  return lk_with_body(call, condition != 0 ? "then_branch" : "else_branch", take_branch);
}

/* ---- What both loops share ---- */

/* A body's inputs and outputs start with `carried` values that go from trip to trip, after
 * `first_input` and `first_output` others. Its last outputs are collected from every trip. */
typedef struct loop {
  lk_body *body;
  int first_input, first_output, carried, collected;
  lk_value *inputs, *outputs;
  lk_value **rows; /* Per collected output. */
  int trips;
} loop;

static lk_status begin_loop(loop *self) {
  const lk_onnx_call *call = self->body->call;
  const Pb__Graph *graph = self->body->proto;
  self->collected = call->output_count - self->carried;
  LK_REQUIRE(self->carried >= 0 && self->collected >= 0 &&
                 (int)graph->n_inputs == LK_MAX(self->body->own_inputs, self->first_input) &&
                 (int)graph->n_outputs == self->first_output + call->output_count,
             "its body's inputs and outputs do not match its own");
  self->inputs = lk_graph_alloc(call->g, graph->n_inputs, sizeof(lk_value));
  self->outputs = lk_graph_alloc(call->g, graph->n_outputs, sizeof(lk_value));
  self->rows = (lk_value **)lk_graph_alloc(call->g, (size_t)self->collected, sizeof(lk_value *));
  LK_ALLOCATED(self->inputs && self->outputs && self->rows);
  for (int i = self->first_input; i < self->body->own_inputs; i++) {
    LK_REQUIRE(call->inputs[i], "its input %d is missing", i);
    self->inputs[i] = call->inputs[i];
  }
  return LK_OK;
}

static lk_status run_trip(loop *self) {
  LK_TRY(lk_body_run(self->body, self->inputs, self->outputs));
  const lk_value *results = self->outputs + self->first_output;
  memcpy(self->inputs + self->first_input, results, (size_t)self->carried * sizeof *results);
  for (int i = 0; i < self->collected; i++) {
    self->rows[i] = lk_arena_grow(self->body->call->g->arena, self->rows[i], (size_t)self->trips,
                                  sizeof(lk_value));
    LK_ALLOCATED(self->rows[i]);
    self->rows[i][self->trips] = results[self->carried + i];
    LK_REQUIRE(!lk_made_by(self->body->call->g, results[self->carried + i], &lk_op_onnx_sequence),
               "it cannot collect sequences");
  }
  self->trips++;
  return LK_OK;
}

/* Entry `index` of an attribute that is a list of axes or directions, and by default zeros. */
static lk_status listed(const lk_onnx_call *call, const char *name, int index, int *out) {
  lk_integers list;
  LK_TRY(lk_onnx_integers(call, -1, name, &list));
  LK_REQUIRE(!list.is_given || (index < list.count && list.values[index] >= -LK_MAX_RANK &&
                                list.values[index] < LK_MAX_RANK),
             "its %s is too short, or out of range", name);
  *out = list.is_given ? (int)list.values[index] : 0;
  return LK_OK;
}

static lk_status end_loop(const loop *self) {
  const lk_onnx_call *call = self->body->call;
  lk_graph *g = call->g;
  memcpy(call->outputs, self->inputs + self->first_input, (size_t)self->carried * sizeof(lk_value));
  if (self->collected && self->trips == 0)
    return lk_fail(LK_UNSUPPORTED, "it makes no trip, so the shape of what it collects is unknown");
  for (int i = 0; i < self->collected; i++) {
    int axis = 0;
    int is_reversed = 0;
    LK_TRY(listed(call, "scan_output_axes", i, &axis));
    LK_TRY(listed(call, "scan_output_directions", i, &is_reversed));
    LK_TRY(lk_resolve_axis(axis, lk_rank_of(g, self->rows[i][0]) + 1, &axis));
    lk_value all = lk_stack(g, self->trips, self->rows[i], axis);
    call->outputs[self->carried + i] =
        is_reversed ? lk_slice(g, all, axis, -1, INT64_MIN, -1) : all;
  }
  return LK_OK;
}

/* ---- Loop ---- */

static lk_status read_condition(const lk_onnx_call *call, lk_value value, double *out) {
  lk_onnx_call holder = *call;
  holder.inputs = &value;
  holder.input_count = 1;
  return lk_onnx_scalar(&holder, 0, "condition", out);
}

/* Without a first condition, the body's own is ignored. */
static lk_status unroll_loop(lk_body *body) {
  const lk_onnx_call *call = body->call;
  lk_graph *g = call->g;
  loop self = {body, .first_input = 2, .first_output = 1};
  self.carried = LK_MAX(body->own_inputs - 2, 0);
  LK_TRY(begin_loop(&self));
  lk_value count = body->own_inputs > 0 ? call->inputs[0] : LK_NO_VALUE;
  lk_value condition = body->own_inputs > 1 ? call->inputs[1] : LK_NO_VALUE;
  LK_REQUIRE(count || condition, "it has neither a trip count nor a condition, and so never ends");
  double limit = INT32_MAX;
  double goes_on = 1;
  LK_TRY(lk_onnx_scalar(call, 0, "trip count", &limit));
  LK_TRY(read_condition(call, condition, &goes_on));
  if (goes_on != 0 && limit >= 1 && limit < INT32_MAX && self.carried == 0 && self.collected == 1)
    LK_TRY(lk_lower_embedding_bag(body, (int64_t)limit));
  if (call->outputs[0] || g->status != LK_OK) return LK_OK;

  self.inputs[1] = condition ? condition : lk_scalar(g, LK_BOOL, 1);
  while (goes_on != 0 && self.trips < limit) {
    self.inputs[0] = lk_scalar(g, LK_I64, self.trips);
    LK_TRY(run_trip(&self));
    self.inputs[1] = self.outputs[0];
    if (condition && self.trips < limit) LK_TRY(read_condition(call, self.outputs[0], &goes_on));
  }
  return end_loop(&self);
}

static lk_status lower_loop(const lk_onnx_call *call) {
  return lk_with_body(call, "body", unroll_loop);
}

/* ---- Scan ---- */

/* Gives the body the entry of scanned input `index` for this trip, and that input's length. */
static lk_status feed_entry(loop *self, int index, int64_t *length) {
  const lk_onnx_call *call = self->body->call;
  lk_value x = call->inputs[self->carried + index];
  int axis = 0;
  int is_reversed = 0;
  LK_TRY(listed(call, "scan_input_axes", index, &axis));
  LK_TRY(listed(call, "scan_input_directions", index, &is_reversed));
  LK_TRY(lk_resolve_axis(axis, lk_rank_of(call->g, x), &axis));
  LK_REQUIRE(index == 0 || lk_dim(call->g, x, axis) == *length, "its inputs differ in length");
  *length = lk_dim(call->g, x, axis);
  if (self->trips < *length)
    self->inputs[self->carried + index] =
        lk_entry_of(call->g, x, axis, is_reversed ? *length - 1 - self->trips : self->trips);
  return LK_OK;
}

static lk_status unroll_scan(lk_body *body) {
  int64_t scanned = lk_integer_attribute(body->call->proto, "num_scan_inputs", 0);
  LK_REQUIRE(scanned >= 1 && scanned <= body->own_inputs, "it cannot scan %" PRId64 " inputs",
             scanned);
  loop self = {body, .carried = body->own_inputs - (int)scanned};
  LK_TRY(begin_loop(&self));
  for (;;) {
    int64_t length = 0;
    for (int i = 0; i < scanned; i++)
      LK_TRY(feed_entry(&self, i, &length));
    if (self.trips >= length) return end_loop(&self);
    LK_TRY(run_trip(&self));
  }
}

static lk_status lower_scan(const lk_onnx_call *call) {
  return lk_with_body(call, "body", unroll_scan);
}

const lk_onnx_op lk_onnx_control_ops[] = {
    {"If", lower_if, .has_many_outputs = true, .takes_sequences = true},
    {"Loop", lower_loop, .has_many_outputs = true, .takes_sequences = true, .may_lack_input = true},
    {"Scan", lower_scan, .has_many_outputs = true, .takes_sequences = true},
    {0},
};

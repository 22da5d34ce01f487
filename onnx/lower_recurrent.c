/* ONNX's RNN, GRU and LSTM, unrolled in time. The inputs of all steps are projected at once. */
#include "onnx/builders.h"
#include "onnx/lower.h"

#include <inttypes.h>
#include <math.h>

enum { X, INPUT_WEIGHTS, STATE_WEIGHTS, BIASES, LENGTHS, FIRST_HIDDEN, FIRST_CELL, PEEPHOLES };
enum { HIDDEN, CELL, STATES };
enum { MAX_ACTIVATIONS = 3 };

typedef struct activation {
  const char *type;
  Pb__Attribute factors[2]; /* Alpha and beta, as far as they are given. */
  size_t factor_count;
} activation;

/* One direction of a layer. */
typedef struct pass {
  const lk_onnx_call *call;
  lk_graph *g;
  int64_t width;
  lk_value weights, peepholes;
  lk_value candidate_weights, candidate_bias; /* A GRU's, which the reset gate acts on. */
  const activation *activations;
} pass;

typedef struct cell {
  const char *type;
  int gates, states, activation_count;
  const char *activations[MAX_ACTIVATIONS];
  /* Moves the states on by one step, whose input is projected already. */
  void (*step)(const pass *, lk_value input, lk_value *states);
} cell;

static lk_value activate(const pass *self, int which, lk_value x) {
  lk_graph *g = self->g;
  double limit = lk_real_attribute(self->call->proto, "clip", INFINITY);
  if (limit < INFINITY) {
    x = lk_minimum(g, x, lk_number(g, x, limit));
    x = lk_maximum(g, x, lk_number(g, x, -limit));
  }
  const activation *function = &self->activations[which];
  Pb__Node node = PB__NODE__INIT;
  node.op_type = (char *)function->type;
  node.n_attributes = function->factor_count;
  node.attributes = (Pb__Attribute *[]){(Pb__Attribute *)&function->factors[0],
                                        (Pb__Attribute *)&function->factors[1]};
  lk_value y = LK_NO_VALUE;
  lk_graph_fail(g, lk_lower_node(&(lk_onnx_call){.g = g,
                                                 .proto = &node,
                                                 .opset = LK_NEWEST_OPSET,
                                                 .input_count = 1,
                                                 .output_count = 1,
                                                 .inputs = &x,
                                                 .outputs = &y}));
  return y;
}

/* `count` gates from `first` on, out of those that lie side by side along `axis`. */
static lk_value gates_of(const pass *self, lk_value all, int axis, int first, int count) {
  return lk_slice(self->g, all, axis, first * self->width, (first + count) * self->width, 1);
}

static lk_value with_state(const pass *self, lk_value input, lk_value hidden) {
  return lk_add(self->g, lk_gemm(self->g, hidden, false, self->weights, true), input);
}

static void rnn_step(const pass *self, lk_value input, lk_value *states) {
  states[HIDDEN] = activate(self, 0, with_state(self, input, states[HIDDEN]));
}

/* The gates are update, reset and candidate. */
static void gru_step(const pass *self, lk_value input, lk_value *states) {
  lk_graph *g = self->g;
  lk_value hidden = states[HIDDEN];
  lk_value gates = activate(self, 0, with_state(self, gates_of(self, input, 1, 0, 2), hidden));
  lk_value update = gates_of(self, gates, 1, 0, 1);
  lk_value reset = gates_of(self, gates, 1, 1, 1);
  bool resets_late = lk_integer_attribute(self->call->proto, "linear_before_reset", 0);
  lk_value recalled = lk_linear(g, resets_late ? hidden : lk_mul(g, reset, hidden),
                                self->candidate_weights, self->candidate_bias);
  if (resets_late) recalled = lk_mul(g, reset, recalled);
  lk_value candidate = activate(self, 1, lk_add(g, recalled, gates_of(self, input, 1, 2, 1)));
  states[HIDDEN] = lk_add(g, candidate, lk_mul(g, update, lk_sub(g, hidden, candidate)));
}

static lk_value lstm_gate(const pass *self, lk_value sums, int gate, lk_value memory) {
  lk_graph *g = self->g;
  lk_value sum = gates_of(self, sums, 1, gate, 1);
  if (self->peepholes)
    sum = lk_add(g, sum, lk_mul(g, memory, gates_of(self, self->peepholes, 0, gate, 1)));
  return activate(self, 0, sum);
}

static void lstm_step(const pass *self, lk_value input, lk_value *states) {
  enum { IN, OUT, FORGET, CANDIDATE };
  lk_graph *g = self->g;
  lk_value sums = with_state(self, input, states[HIDDEN]);
  lk_value admit = lstm_gate(self, sums, IN, states[CELL]);
  lk_value keep = lk_integer_attribute(self->call->proto, "input_forget", 0)
                      ? lk_sub(g, lk_number(g, admit, 1), admit)
                      : lstm_gate(self, sums, FORGET, states[CELL]);
  lk_value news = lk_mul(g, admit, activate(self, 1, gates_of(self, sums, 1, CANDIDATE, 1)));
  states[CELL] = lk_add(g, lk_mul(g, keep, states[CELL]), news);
  lk_value show = lstm_gate(self, sums, OUT, states[CELL]);
  states[HIDDEN] = lk_mul(g, show, activate(self, 2, states[CELL]));
}

static const cell cells[] = {
    {"RNN", 1, 1, 1, {"Tanh"}, rnn_step},
    {"GRU", 3, 1, 2, {"Sigmoid", "Tanh"}, gru_step},
    {"LSTM", 4, 2, 3, {"Sigmoid", "Tanh", "Tanh"}, lstm_step},
};

typedef struct layer {
  const lk_onnx_call *call;
  const cell *kind;
  enum { FORWARD, REVERSE, BIDIRECTIONAL } direction;
  int directions;
  bool is_batch_first;
  int64_t steps, batch, width;
  activation activations[2 * MAX_ACTIVATIONS];
} layer;

/* Each function takes its alpha and beta, if it has them, from the next unused in their lists. */
static lk_status read_activations(layer *self) {
  static const struct {
    const char *type;
    size_t factors;
  } known[] = {{"Relu"},          {"Tanh"},         {"Sigmoid"}, {"Softsign"},
               {"Softplus"},      {"LeakyRelu", 1}, {"Elu", 1},  {"ThresholdedRelu", 1},
               {"HardSigmoid", 2}};
  const Pb__Node *proto = self->call->proto;
  const Pb__Attribute *types = lk_find_attribute(proto, "activations");
  const Pb__Attribute *lists[] = {lk_find_attribute(proto, "activation_alpha"),
                                  lk_find_attribute(proto, "activation_beta")};
  size_t used[2] = {0};
  int count = self->directions * self->kind->activation_count;
  LK_REQUIRE(!types || types->n_texts >= (size_t)count, "it needs %d activations", count);
  for (int i = 0; i < count; i++) {
    activation *out = &self->activations[i];
    const char *type =
        types ? types->texts[i] : self->kind->activations[i % self->kind->activation_count];
    size_t row = 0;
    while (row < LK_COUNT(known) && strcasecmp(known[row].type, type) != 0)
      row++;
    if (row == LK_COUNT(known))
      return lk_fail(LK_UNSUPPORTED, "its activation '%s' is not supported", type);
    out->type = known[row].type;
    for (size_t k = 0; k < known[row].factors; k++)
      if (lists[k] && used[k] < lists[k]->n_reals)
        out->factors[out->factor_count++] =
            (Pb__Attribute){.name = k ? "beta" : "alpha", .real = lists[k]->reals[used[k]++]};
  }
  return LK_OK;
}

static lk_status check_operands(const layer *self) {
  const lk_onnx_call *call = self->call;
  lk_value x = call->inputs[X];
  int64_t count = self->directions;
  int64_t sums = self->kind->gates * self->width;
  lk_shape state = self->is_batch_first ? LK_SHAPE(self->batch, count, self->width)
                                        : LK_SHAPE(count, self->batch, self->width);
  const struct {
    const char *name;
    lk_shape shape;
  } operands[] = {{"X", lk_shape_of(call->g, x)},
                  {"W", LK_SHAPE(count, sums, lk_dim(call->g, x, 2))},
                  {"R", LK_SHAPE(count, sums, self->width)},
                  {"B", LK_SHAPE(count, 2 * sums)},
                  {"sequence_lens", LK_SHAPE(self->batch)},
                  {"initial_h", state},
                  {"initial_c", state},
                  {"P", LK_SHAPE(count, 3 * self->width)}};
  for (int i = 0; i < (int)LK_COUNT(operands); i++)
    LK_TRY(lk_require_type(&lk_info(call->g, lk_onnx_input(call, i))->type,
                           i == LENGTHS ? LK_I32 : lk_dtype_of(call->g, x), operands[i].shape,
                           operands[i].name));
  return LK_OK;
}

static lk_status read_layer(const lk_onnx_call *call, layer *out) {
  static const char *const directions[] = {"forward", "reverse", "bidirectional", NULL};
  lk_graph *g = call->g;
  int direction = FORWARD;
  LK_TRY(lk_onnx_choice(call, "direction", directions, &direction));
  LK_TRY(lk_require_rank(&lk_info(g, call->inputs[X])->type, 3, "X"));
  LK_REQUIRE(lk_onnx_input(call, INPUT_WEIGHTS) && lk_onnx_input(call, STATE_WEIGHTS),
             "it needs the weights W and R");
  bool is_batch_first = lk_integer_attribute(call->proto, "layout", 0);
  *out = (layer){call,
                 cells,
                 direction,
                 .directions = 1 + (direction == BIDIRECTIONAL),
                 .is_batch_first = is_batch_first,
                 .steps = lk_dim(g, call->inputs[X], is_batch_first),
                 .batch = lk_dim(g, call->inputs[X], !is_batch_first),
                 .width = lk_dim(g, call->inputs[STATE_WEIGHTS], -1)};
  while (strcmp(out->kind->type, call->op->type) != 0)
    out->kind++;
  LK_REQUIRE(call->output_count <= 1 + out->kind->states, "it has too many outputs");
  LK_REQUIRE(out->steps > 0, "its sequences are empty");
  LK_TRY(lk_onnx_count_unrolled(call, out->steps * out->directions * out->kind->gates));
  LK_TRY(check_operands(out));
  return read_activations(out);
}

/* Returns the projected inputs of all steps, with every bias that can be added this early. */
static lk_value begin_pass(const layer *self, int direction, pass *out) {
  const lk_onnx_call *call = self->call;
  lk_graph *g = call->g;
  int gates = self->kind->gates;
  *out = (pass){call, g, self->width, lk_entry_of(g, call->inputs[STATE_WEIGHTS], 0, direction),
                .activations = &self->activations[direction ? self->kind->activation_count : 0]};
  out->peepholes = lk_entry_of(g, lk_onnx_input(call, PEEPHOLES), 0, direction);
  bool is_gru = self->kind->step == gru_step;
  if (is_gru) {
    out->candidate_weights = gates_of(out, out->weights, 0, 2, 1);
    out->weights = gates_of(out, out->weights, 0, 0, 2);
  }
  lk_value bias = lk_entry_of(g, lk_onnx_input(call, BIASES), 0, direction);
  if (bias) {
    lk_value recurrent = gates_of(out, bias, 0, gates, gates - is_gru);
    if (is_gru) {
      out->candidate_bias = gates_of(out, bias, 0, 2 * gates - 1, 1);
      lk_value zeros = lk_zeros_like(g, out->candidate_bias);
      recurrent = lk_concat(g, 2, (lk_value[]){recurrent, zeros}, 0);
    }
    bias = lk_add(g, gates_of(out, bias, 0, 0, gates), recurrent);
  }
  return lk_linear(g, call->inputs[X], lk_entry_of(g, call->inputs[INPUT_WEIGHTS], 0, direction),
                   bias);
}

/* Gives the hidden state of every step, and then the last states. Past a sequence's length the
 * states stand still and the output is zero, so the reverse pass starts at its last real step. */
static lk_status run_pass(const layer *self, int direction, lk_value *results) {
  const lk_onnx_call *call = self->call;
  lk_graph *g = call->g;
  lk_value *outputs = lk_graph_alloc(g, (size_t)self->steps, sizeof *outputs);
  LK_ALLOCATED(outputs);
  pass own;
  lk_value inputs = begin_pass(self, direction, &own);
  lk_value zero = lk_number(g, inputs, 0);
  lk_value lengths = lk_onnx_input(call, LENGTHS);
  lk_value *states = results + 1;
  int state_count = LK_MIN(self->kind->states, STATES);
  for (int i = 0; i < state_count; i++) {
    states[i] =
        lk_entry_of(g, lk_onnx_input(call, FIRST_HIDDEN + i), self->is_batch_first, direction);
    if (!states[i]) states[i] = lk_expand(g, zero, LK_SHAPE(self->batch, self->width));
  }
  for (int64_t turn = 0; turn < self->steps; turn++) {
    int64_t step = direction || self->direction == REVERSE ? self->steps - 1 - turn : turn;
    lk_value before[STATES] = {states[HIDDEN], states[CELL]};
    self->kind->step(&own, lk_entry_of(g, inputs, self->is_batch_first, step), states);
    outputs[step] = states[HIDDEN];
    if (!lengths) continue;
    lk_value is_real = lk_align(g, lk_less(g, lk_number(g, lengths, (double)step), lengths), 0, 2);
    outputs[step] = lk_where(g, is_real, states[HIDDEN], zero);
    for (int i = 0; i < state_count; i++)
      states[i] = lk_where(g, is_real, states[i], before[i]);
  }
  results[0] = lk_stack(g, (int)self->steps, outputs, self->is_batch_first);
  return LK_OK;
}

static lk_status lower_recurrent(const lk_onnx_call *call) {
  layer self;
  LK_TRY(read_layer(call, &self));
  lk_value results[2][1 + STATES] = {{LK_NO_VALUE}};
  for (int direction = 0; direction < self.directions; direction++)
    LK_TRY(run_pass(&self, direction, results[direction]));
  for (int i = 0; i < call->output_count; i++)
    call->outputs[i] =
        lk_stack(call->g, self.directions, (lk_value[]){results[0][i], results[1][i]},
                 self.is_batch_first + (i == 0));
  return LK_OK;
}

const lk_onnx_op lk_onnx_recurrent_ops[] = {
    {"RNN", lower_recurrent, .has_many_outputs = true},
    {"GRU", lower_recurrent, .has_many_outputs = true},
    {"LSTM", lower_recurrent, .has_many_outputs = true},
    {0},
};

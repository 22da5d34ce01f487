#include "tests/support/evaluate.h"

#include "executor/team.h"

#include <math.h>

void add_value(value_list *list, const char *name, lk_tensor tensor) {
  expect(list->count < MOST_VALUES, "too many values");
  list->items[list->count] = (lk_binding){name ? name : test_text("x%d", list->count), tensor};
  list->count++;
}

lk_tensor as_dtype(const lk_tensor *tensor, lk_dtype dtype) {
  lk_tensor out = {{dtype, tensor->type.shape}, test_memory(lk_size(tensor), lk_dtype_size(dtype))};
  lk_convert(out.data, dtype, tensor->data, tensor->type.dtype, lk_size(tensor));
  return out;
}

value_list converted(const value_list *list, lk_dtype dtype) {
  value_list out = *list;
  for (int i = 0; i < list->count; i++) {
    const lk_tensor *tensor = &list->items[i].tensor;
    if (tensor->data)
      out.items[i].tensor =
          as_dtype(tensor, tensor->type.dtype == LK_F32 ? dtype : tensor->type.dtype);
  }
  return out;
}

lk_graph *new_graph(void) {
  lk_graph *graph = lk_graph_derive(&(lk_graph){0}, test_arena());
  expect(graph, "out of memory");
  return graph;
}

void add_inputs(lk_graph *g, const value_list *inputs, lk_value *ids) {
  for (int i = 0; i < inputs->count; i++) {
    const lk_type *type = &inputs->items[i].tensor.type;
    ids[i] = type->dtype == LK_NO_DTYPE
                 ? LK_NO_VALUE
                 : lk_input(g, inputs->items[i].name, type->dtype, type->shape);
  }
}

const lk_tensor *find_value(const value_list *list, const char *name) {
  for (int i = 0; i < list->count; i++)
    if (strcmp(list->items[i].name, name) == 0) return &list->items[i].tensor;
  return NULL;
}

lk_graph *specialized(const lk_graph *model, value_list *inputs) {
  static int64_t key[] = {12345, 6};
  value_list types = *inputs;
  for (int i = 0; i < types.count; i++)
    types.items[i].tensor.data = NULL;
  lk_graph *step = NULL;
  expect_ok(lk_specialize(model, types.count, types.items, true, test_arena(), &step));
  if (!find_value(inputs, LK_RANDOM_INPUT))
    add_value(inputs, LK_RANDOM_INPUT, (lk_tensor){{LK_I64, LK_SHAPE(2)}, key});
  return step;
}

/* Values that bf16 holds exactly, so that every precision sees the same. */
static lk_tensor random_seed_tensor(const lk_type *type) {
  lk_tensor rounded = random_tensor((lk_type){LK_BF16, type->shape}, -1, 1, 99);
  return as_dtype(&rounded, type->dtype);
}

void add_gradients(lk_graph *step, value_list *inputs) {
  lk_value wanted[MOST_VALUES] = {LK_NO_VALUE};
  lk_value gradients[MOST_VALUES];
  int count = 0;
  for (int i = 0; i < step->node_count; i++) {
    const lk_node *node = step->nodes[i];
    if (node->op == &lk_op_input && lk_is_float(node->attrs.dtype))
      wanted[count++] = node->outputs[0];
  }
  lk_value output = step->results[0].value;
  lk_type type = lk_info(step, output)->type;
  add_value(inputs, "seed", random_seed_tensor(&type));
  lk_value seed = lk_input(step, "seed", type.dtype, type.shape);
  expect_ok(lk_differentiate(step, output, seed, count, wanted, gradients));
  step->result_count = 1;
  for (int i = 0; i < count; i++)
    lk_output(step, lk_info(step, wanted[i])->producer->name,
              gradients[i] ? gradients[i] : lk_zeros_like(step, wanted[i]));
}

value_list run_reference(const lk_graph *step, const value_list *inputs) {
  lk_graph *folded = NULL;
  lk_graph alone = *step;
  alone.is_alone = true;
  expect_ok(lk_specialize(&alone, inputs->count, inputs->items, true, test_arena(), &folded));
  value_list out = {0};
  for (int i = 0; i < folded->result_count; i++) {
    lk_tensor value = lk_constant_of(folded, folded->results[i].value);
    expect(value.data, "'%s' did not fold", folded->results[i].name);
    add_value(&out, folded->results[i].name, value);
  }
  return out;
}

/* Precision flows from the inputs, and a result that is read twice is not widened at its source. */
static void store_inputs_low(lk_graph *g, lk_dtype low) {
  g->mixed = true;
  for (int i = 0; i < g->node_count; i++) {
    lk_node *node = g->nodes[i];
    if (node->op != &lk_op_input || node->attrs.dtype != LK_F32) continue;
    node->attrs.dtype = low;
    g->values[node->outputs[0]]->type.dtype = low;
  }
  for (int i = g->result_count - 1; i >= 0; i--)
    lk_graph_add_result(g, (lk_result){.value = g->results[i].value, .role = LK_KEPT});
}

lk_panel_form tested_panel_form(lk_dtype precision) {
  return tests_on_gpu() ? (lk_panel_form){0} : lk_cpu_target(1, NULL).panel_form(precision);
}

static lk_status lower(lk_graph **g, const void *context) {
  const backend_choice *choice = context;
  LK_TRY(lk_expand_op(g, &lk_op_replica_reduce)); /* Also a copy, for what follows to change. */
  if (choice->fuses && tests_on_gpu()) LK_TRY(lk_rectify_norms(g));
  if (choice->fuses) LK_TRY(lk_fuse_epilogues(g));
  if (choice->fuses) LK_TRY(lk_join_long_sums(g));
  if (choice->fuses) LK_TRY(lk_pack_shared_factors(g, tested_panel_form(choice->precision)));
  if (choice->precision != LK_F32) store_inputs_low(*g, choice->precision);
  LK_TRY(lk_set_precision(g, &(lk_state_layout){.low = choice->precision}));
  if (choice->fuses) LK_TRY(lk_fuse_chains(g));
  if (choice->fuses) LK_TRY(lk_fuse_reductions(g, tests_on_gpu()));
  return lk_lay_out(g);
}

static void copy_now(lk_device *device, void *to, const void *from, size_t bytes) {
  expect_ok(device->copy(device, LK_LANE_COPY, to, from, bytes));
  expect_ok(device->synchronize(device));
}

/* One block holds the weights, the workspace and a guard. */
static void run_plan(lk_plan *plan, const value_list *inputs) {
  enum { WEIGHTS = 64, GUARD = 256 };
  for (int i = 0; i < inputs->count; i++) {
    const lk_tensor *from = &inputs->items[i].tensor;
    const lk_tensor *to = lk_plan_feed(plan, inputs->items[i].name);
    if (to) lk_convert(to->data, to->type.dtype, from->data, from->type.dtype, lk_size(to));
    expect_ok(lk_plan_send(plan, inputs->items[i].name));
  }
  size_t bytes = WEIGHTS * sizeof(float) + plan->workspace_bytes + GUARD;
  unsigned char *image = memset(test_memory(bytes, 1), 0xFF, bytes);
  for (size_t i = 0; i < WEIGHTS; i++)
    lk_store_real(image, LK_F32, i, (double)i);
  lk_device *device = &plan->target->device;
  void *block = NULL;
  expect_ok(device->alloc(device, bytes, &block));
  copy_now(device, block, image, bytes);
  char *regions[LK_REGION_COUNT] = {
      [LK_WEIGHTS] = block, [LK_WORKSPACE] = (char *)block + WEIGHTS * sizeof(float)};
  expect_ok(lk_plan_start(plan, regions));
  expect_ok(lk_plan_finish(plan));
  copy_now(device, image, block, bytes);
  for (size_t i = bytes - GUARD; i < bytes; i++)
    expect(image[i] == 0xFF, "a kernel wrote past the workspace");
  device->release(device, block, bytes);
}

bool tests_on_gpu(void) {
  const char *device = getenv("LOCKSTEP_TEST_DEVICE");
  return device && strcmp(device, "cuda") == 0;
}

bool runs_in(lk_dtype precision) {
  return precision == LK_F32 || tests_on_gpu() || (precision == LK_BF16 && lk_cpu_runs_bf16());
}

value_list run_compiled(lk_graph *step, const value_list *inputs, backend_choice *choice) {
  lk_world *world = NULL;
  lk_team *team = NULL;
  lk_plan *plan = NULL;
  expect_ok(lk_world_create_alone(&world));
  expect_ok(lk_team_create(world, &(lk_team_shape){1, choice->threads, tests_on_gpu()}, &team));
  lk_team_target(team, 0)->workspace_limit = choice->workspace_limit;
  lk_team_target(team, 0)->large_workspace = choice->large_workspace;
  expect_ok(lk_compile_by(step, lower, choice, lk_team_target(team, 0), &plan));
  run_plan(plan, inputs);

  value_list out = {0};
  choice->slow_kernels = 0;
  choice->ops = (lk_text){0};
  for (int i = 0; i < plan->handle_count; i++) {
    const lk_handle *handle = &plan->handles[i];
    if (handle->kind == LK_FETCH)
      add_value(&out, test_text("%s", handle->name),
                as_dtype(&handle->host, handle->host.type.dtype));
    if (handle->kind != LK_LAUNCH) continue;
    choice->slow_kernels += handle->kernel->is_slow;
    lk_text_add(&choice->ops, " ", "%s", handle->op->name);
  }
  lk_plan_destroy(plan);
  lk_team_destroy(team);
  lk_world_destroy(world);
  return out;
}

void expect_same_tensor(const char *name, const lk_tensor *got, const lk_tensor *want,
                        double tolerance) {
  expect(lk_shape_equal(&got->type.shape, &want->type.shape), "'%s' is %s, not %s", name,
         LK_SHOW(got->type.shape), LK_SHOW(want->type.shape));
  double largest = 0;
  for (size_t i = 0; i < lk_size(want); i++)
    if (isfinite(lk_get(want, i))) largest = fmax(largest, fabs(lk_get(want, i)));
  for (size_t i = 0; i < lk_size(want); i++) {
    double a = lk_get(got, i);
    double b = lk_get(want, i);
    bool same = lk_is_float(want->type.dtype)
                    ? a == b || (isnan(a) && isnan(b)) || fabs(a - b) <= tolerance * largest
                    : lk_get_integer(got, i) == lk_get_integer(want, i);
    expect(same, "element %zu of '%s' is %.9g, not %.9g (the largest is %g)", i, name, a, b,
           largest);
  }
}

void expect_same_values(const value_list *got, const value_list *want, double tolerance) {
  expect(got->count == want->count, "there are %d results, not %d", got->count, want->count);
  for (int i = 0; i < want->count; i++)
    expect_same_tensor(want->items[i].name, &got->items[i].tensor, &want->items[i].tensor,
                       tolerance);
}

double gap_between(const value_list *got, const value_list *want, int *worst) {
  double largest_gap = 0;
  expect(got->count == want->count, "there are %d results, not %d", got->count, want->count);
  for (int i = 0; i < want->count; i++) {
    const lk_tensor *a = &got->items[i].tensor;
    const lk_tensor *b = &want->items[i].tensor;
    expect(lk_shape_equal(&a->type.shape, &b->type.shape), "result %d has another shape", i);
    double size = 1;
    double gap = 0;
    for (size_t k = 0; k < lk_size(b); k++) {
      double error = fabs(lk_get(a, k) - lk_get(b, k));
      size = fmax(size, fabs(lk_get(b, k)));
      gap = isnan(error) ? INFINITY : fmax(gap, error);
    }
    if (gap / size > largest_gap) *worst = i;
    largest_gap = fmax(largest_gap, gap / size);
  }
  return largest_gap;
}

double tolerance_of(lk_dtype precision) {
  if (precision == LK_F16) return 2.5e-3; /* It has three bits more than bf16. */
  return precision == LK_BF16 ? 2e-2 : 1e-5;
}

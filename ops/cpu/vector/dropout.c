/* Walks memory in order, and works out each element's logical index for its draw. */
#include "ops/cpu/vector/draws.h"

#include "ops/walk.h"

enum { IN, KEY, OUT };
enum { MEMORY, LOGICAL };
enum { CHUNK = 4096 };

typedef struct dropout {
  lk_cpu_kernel cpu;
  lk_walk walk;
} dropout;

typedef struct mask {
  uint64_t key, index, stride;
  uint32_t threshold;
  float scale;
  bool draws;
} mask;

static void drop_run(lk_floats out, lk_floats in, size_t length, mask by) {
  lk_bits offsets = lk_lane_numbers() * (uint32_t)by.stride;
  LK_EACH_VECTOR(length, {
    lk_bits draw = lk_draws_at(by.key, by.index + i * by.stride, offsets);
    lk_real kept = lk_pick(draw < by.threshold, lk_splat(0), lk_load(in, i, n) * by.scale);
    if (by.draws)
      kept = __builtin_convertvector(draw >> LK_SPARE_DRAW_BITS, lk_real) * LK_DRAW_UNIT;
    lk_store(out, i, n, kept);
  });
}

static lk_status run(const lk_cpu_call *call) {
  const lk_attrs *attrs = &call->kernel->attrs;
  const lk_walk *walk = &((const dropout *)call->kernel)->walk;
  const struct lk_walk_tensor *logical = &walk->tensors[LOGICAL];
  lk_mask_origin origin = lk_mask_origin_of(call->operands[KEY], attrs->index, attrs->step);
  mask by = {origin.key,
             0,
             (uint64_t)logical->column_stride,
             lk_drop_threshold(attrs->rate),
             (float)lk_drop_scale(attrs->rate),
             attrs->draws};
  size_t across = lk_ceil_div(walk->columns, CHUNK);
  lk_range chunks = lk_part_of(call, lk_elements(&walk->outer) * walk->rows * across);
  for (size_t chunk = chunks.begin; chunk < chunks.end; chunk++) {
    size_t line = chunk / across;
    size_t column = chunk % across * CHUNK;
    int64_t start = lk_view_locate(&walk->outer, &logical->outer, line / walk->rows) +
                    (int64_t)(line % walk->rows) * logical->row_stride;
    by.index = origin.first_index + (uint64_t)start + column * by.stride;
    int64_t place = (int64_t)(line * walk->columns + column);
    drop_run(lk_skip(lk_operand(call, OUT), place), lk_skip(lk_operand(call, IN), place),
             LK_MIN(CHUNK, walk->columns - column), by);
  }
  return LK_OK;
}

static lk_status prepare(const lk_cpu_request *request, lk_cpu_kernel *cpu) {
  dropout *kernel = (dropout *)cpu;
  const lk_value_info *out = lk_operand_info(request, OUT);
  lk_view views[] = {[MEMORY] = out->view, [LOGICAL] = lk_dense_view(&out->type.shape, NULL)};
  kernel->walk = lk_walk_of(&out->type.shape, 2, views);
  if (kernel->walk.tensors[LOGICAL].column_stride > UINT32_MAX / LK_LANES) return lk_no_kernel();
  cpu->run = run;
  lk_cpu_split(request, cpu, lk_elements(&out->type.shape), 0);
  return LK_OK;
}

lk_cpu_entries LK_OF_BUILD(lk_dropout_entries) = {{&lk_op_random_drop, prepare, sizeof(dropout), 0},
                                                  {0}};

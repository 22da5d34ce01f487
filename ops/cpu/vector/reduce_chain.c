/* Reductions of a chain's result, which is never stored: each tile is joined into the totals while
 * it is in the cache. A job is the tiles that meet in the same outputs. */
#include "ops/cpu/vector/joins.h"
#include "ops/cpu/vector/rows.h"
#include "ops/cpu/vector/tiles.h"

#include <stdalign.h>

/* A job's tiles are joined in runs of this many, so that a sum's error stays small. */
enum { RUN = 128 };
/* With fewer jobs than this for each, threads share the tiles of every job. */
enum { LEAST_JOBS_PER_PART = 4 };

typedef struct reduction {
  lk_cpu_kernel cpu;
  lk_tiling tiling;
  lk_formula join;
  float scale;
  lk_shape jobs, steps; /* A tile's number is its job's place plus its step's. */
  lk_view job_view, step_view;
  bool joins_rows, joins_columns;
} reduction;

LK_INLINE void join_tile(lk_formula join, const reduction *kernel, lk_tile tile, lk_extent size,
                         float *totals) {
  const int64_t rows = (int64_t)size.rows;
  if (kernel->joins_columns) {
    alignas(LK_ALIGNMENT) float lines[LK_TILE];
    for (int64_t row = 0; row < rows; row++)
      lines[row] = lk_join_line(join, LK_AS_IT_IS, lk_skip(tile.floats, row * tile.row_stride),
                                size.columns);
    if (kernel->joins_rows && rows > 1)
      lines[0] = lk_join_line(join, LK_AS_IT_IS, lk_fp32(lines), size.rows);
    for (int64_t row = 0; row < (kernel->joins_rows ? 1 : rows); row++)
      totals[row] = lk_join_two(join, totals[row], lines[row]);
  } else if (kernel->joins_rows) {
    LK_EACH_VECTOR(size.columns, {
      lk_real total = lk_load(tile.floats, i, n);
      for (int64_t row = 1; row < rows; row++)
        total = lk_join(join, total, lk_load(lk_skip(tile.floats, row * tile.row_stride), i, n));
      lk_store(lk_fp32(totals), i, n, lk_join(join, lk_load(lk_fp32(totals), i, n), total));
    });
  } else {
    for (int64_t row = 0; row < rows; row++)
      lk_join_into(join, LK_AS_IT_IS, totals + (size_t)row * size.columns,
                   lk_skip(tile.floats, row * tile.row_stride), size.columns);
  }
}

static lk_tile_place place_of(const lk_cpu_call *call, size_t job, size_t step) {
  const reduction *kernel = (const reduction *)call->kernel;
  int64_t number = lk_view_locate(&kernel->jobs, &kernel->job_view, job) +
                   lk_view_locate(&kernel->steps, &kernel->step_view, step);
  void *tensors[LK_WALK_TENSORS];
  lk_output_first(&kernel->tiling, call, tensors);
  return lk_locate_tile(&kernel->tiling, tensors, (size_t)number);
}

/* The outputs that a tile goes to. */
static lk_extent outputs_of(const reduction *kernel, lk_extent size) {
  return (lk_extent){kernel->joins_rows ? 1 : size.rows, kernel->joins_columns ? 1 : size.columns};
}

static void store_totals(const reduction *kernel, lk_tile_place place, float *totals) {
  place.size = outputs_of(kernel, place.size);
  lk_row_scale(lk_fp32(totals), lk_fp32(totals), place.size.rows * place.size.columns,
               kernel->scale);
  lk_store_tile(&kernel->tiling, &place, totals);
}

/* Returns the place of the last tile. There is at least one step. */
LK_INLINE lk_tile_place join_steps_by(lk_formula join, const lk_cpu_call *call, size_t job,
                                      lk_range steps, float *totals) {
  const reduction *kernel = (const reduction *)call->kernel;
  alignas(LK_ALIGNMENT) float buffer[LK_TILE];
  alignas(LK_ALIGNMENT) float recent[LK_TILE];
  lk_tile_place place = place_of(call, job, steps.begin);
  lk_extent outputs = outputs_of(kernel, place.size);
  size_t count = outputs.rows * outputs.columns;
  for (size_t begin = steps.begin; begin < steps.end; begin += RUN) {
    float *run = begin == steps.begin ? totals : recent;
    lk_start_totals(join, run, count);
    for (size_t step = begin; step < LK_MIN(steps.end, begin + RUN); step++) {
      if (step > steps.begin) place = place_of(call, job, step);
      join_tile(join, kernel, lk_compute_tile(&kernel->tiling, &place, buffer), place.size, run);
    }
    if (run != totals) lk_join_into(join, LK_AS_IT_IS, totals, lk_fp32(run), count);
  }
  return place;
}

static lk_tile_place join_steps(const lk_cpu_call *call, size_t job, lk_range steps,
                                float *totals) {
  lk_formula join = ((const reduction *)call->kernel)->join;
  if (join == LK_FORMULA_ADD) return join_steps_by(LK_FORMULA_ADD, call, job, steps, totals);
  if (join == LK_FORMULA_MUL) return join_steps_by(LK_FORMULA_MUL, call, job, steps, totals);
  return join_steps_by(LK_FORMULA_MAXIMUM, call, job, steps, totals);
}

static lk_status run_own_jobs(const lk_cpu_call *call) {
  const reduction *kernel = (const reduction *)call->kernel;
  alignas(LK_ALIGNMENT) float totals[LK_TILE];
  lk_range jobs = lk_part_of(call, lk_elements(&kernel->jobs));
  lk_range steps = {0, lk_elements(&kernel->steps)};
  for (size_t job = jobs.begin; job < jobs.end; job++)
    store_totals(kernel, join_steps(call, job, steps, totals), totals);
  return LK_OK;
}

static float *totals_of(const lk_cpu_call *call, int part, size_t job) {
  return (float *)lk_part_room(call, part) + job * LK_TILE;
}

static lk_status run_own_steps(const lk_cpu_call *call) {
  const reduction *kernel = (const reduction *)call->kernel;
  lk_range steps = lk_part_of(call, lk_elements(&kernel->steps));
  for (size_t job = 0; job < lk_elements(&kernel->jobs); job++)
    join_steps(call, job, steps, totals_of(call, call->part, job));
  return LK_OK;
}

static void join_parts(const lk_cpu_call *call) {
  const reduction *kernel = (const reduction *)call->kernel;
  for (size_t job = 0; job < lk_elements(&kernel->jobs); job++) {
    lk_tile_place place = place_of(call, job, 0);
    lk_extent outputs = outputs_of(kernel, place.size);
    for (int part = 1; part < call->kernel->parts; part++)
      lk_join_into(kernel->join, LK_AS_IT_IS, totals_of(call, 0, job),
                   lk_fp32(totals_of(call, part, job)), outputs.rows * outputs.columns);
    store_totals(kernel, place, totals_of(call, 0, job));
  }
}

/* An axis of tiles is one of steps if the output stands still along it. */
static void sort_tile_axes(reduction *kernel) {
  const lk_walk *walk = &kernel->tiling.walk;
  const struct lk_walk_tensor *out = &walk->tensors[0];
  lk_shape grid = walk->outer;
  lk_view moves = out->outer;
  moves.strides[grid.rank] = out->row_stride;
  grid.dims[grid.rank++] = (int64_t)kernel->tiling.down;
  moves.strides[grid.rank] = out->column_stride;
  grid.dims[grid.rank++] = (int64_t)kernel->tiling.across;
  lk_view numbers = lk_dense_view(&grid, NULL);
  for (int axis = 0; axis < grid.rank; axis++) {
    if (grid.dims[axis] == 1) continue;
    lk_shape *shape = moves.strides[axis] ? &kernel->jobs : &kernel->steps;
    lk_view *view = moves.strides[axis] ? &kernel->job_view : &kernel->step_view;
    view->strides[shape->rank] = numbers.strides[axis];
    shape->dims[shape->rank++] = grid.dims[axis];
  }
  kernel->joins_rows = out->row_stride == 0;
  kernel->joins_columns = out->column_stride == 0;
}

static lk_status prepare(const lk_cpu_request *request, lk_cpu_kernel *cpu) {
  reduction *kernel = (reduction *)cpu;
  const lk_node *node = request->node;
  if (!lk_is_float(lk_operand_info(request, node->input_count)->type.dtype)) return lk_no_kernel();
  const lk_shape shape = node->attrs.shape;
  kernel->join = lk_join_of(node);
  kernel->scale = kernel->join == LK_FORMULA_ADD ? (float)node->attrs.scale : 1;
  kernel->tiling = lk_tiling_of_node(request, node->attrs.data, &shape);
  sort_tile_axes(kernel);
  cpu->run = run_own_jobs;
  lk_cpu_split(request, cpu, lk_elements(&shape), 0);
  size_t parts = (size_t)cpu->parts;
  size_t jobs = lk_elements(&kernel->jobs);
  if (parts > 1 && jobs < LEAST_JOBS_PER_PART * parts && lk_elements(&kernel->steps) >= parts) {
    cpu->run = run_own_steps;
    cpu->finish = join_parts;
    lk_cpu_split(request, cpu, lk_elements(&shape), jobs * LK_TILE * sizeof(float));
  }
  return LK_OK;
}

lk_cpu_entries LK_OF_BUILD(lk_reduce_chain_entries) = {
    {&lk_op_reduce_chain, prepare, sizeof(reduction), 0},
    {0},
};

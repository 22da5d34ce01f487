/* Which weights' gradients go by rows, and how many rows each replica then gives. */
#include "trainer/engine.h"

/* A row costs a few times as much as one in a dense pass, since it is copied to every replica and
 * added at a random place. Below the least size, a dense pass costs less than two collectives. */
enum { ROWS_PER_LOOKUP = 4, LEAST_ELEMENTS = 1 << 18 };

/* `counts` gets an entry per weight, for a replica that has the most of `samples`. */
static lk_status count_for_fullest(const lk_task *task, int64_t samples, int replicas,
                                   const lk_extent *extents, int64_t *counts) {
  int64_t rows = (int64_t)lk_ceil_div((size_t)samples, (size_t)replicas);
  lk_step_size size = {{0, task->fixed_rows ? task->fixed_rows : rows, samples}, extents};
  lk_arena scratch = {0};
  lk_graph *step = NULL;
  lk_status status = lk_build_step(task, &size, &scratch, &step);
  if (status == LK_OK) lk_count_lookups(step, counts);
  lk_arena_free(&scratch);
  return status;
}

/* `counts` holds -1 for a weight that is not trained. Returns whether there is any. */
static bool mark_sparse(const lk_graph *step, const int64_t *counts, int64_t lists, bool *by_rows) {
  bool any = false;
  for (int i = 0; i < step->weight_count; i++) {
    const lk_shape *shape = &step->weights[i].shape;
    by_rows[i] = counts[i] >= 0 && lk_elements(shape) >= LEAST_ELEMENTS &&
                 counts[i] * lists * ROWS_PER_LOOKUP <= shape->dims[0];
    any |= by_rows[i];
  }
  return any;
}

lk_status lk_choose_tables(lk_engine *engine, const lk_task *task, const lk_graph *probe,
                           bool *by_rows) {
  /* A resumed run may be fed other shapes at first, and must still sum in the same order. */
  if (task->is_fed) return LK_OK;
  int64_t *counts = lk_arena_alloc(probe->arena, (size_t)probe->weight_count, sizeof *counts);
  LK_ALLOCATED(counts);
  for (int i = 0; i < probe->weight_count; i++)
    counts[i] = -1;
  /* Most models have no candidate even at the probe's size, and need no second graph. */
  lk_count_lookups(probe, counts);
  if (!mark_sparse(probe, counts, 1, by_rows)) return LK_OK;

  lk_batch batch = lk_batch_at(&task->sampler, 0);
  lk_portion first = lk_portion_of(engine, 0, task, batch, 0);
  int replicas = first.duty.comm->size;
  lk_extent extents[LK_MAX_RAGGED_INPUTS];
  lk_imagine_large(&first, extents);
  LK_TRY(count_for_fullest(task, (int64_t)lk_range_size(first.part.places), replicas, extents,
                           counts));
  mark_sparse(probe, counts, (int64_t)replicas * lk_parts_of(task, batch), by_rows);
  return LK_OK;
}

lk_status lk_agree_on_lookups(const lk_task *task, const lk_step_size *size, lk_arena *arena,
                              lk_duty *duty) {
  int replicas = duty->comm->size;
  bool is_fullest = duty->rows * replicas >= size->share.total;
  if (task->mode != LK_TRAINING || !duty->layout->bytes[LK_TABLE_GRADIENTS] || is_fullest)
    return LK_OK;
  int64_t *counts = lk_arena_alloc(arena, (size_t)task->model->weight_count, sizeof *counts);
  LK_ALLOCATED(counts);
  duty->lookups = counts;
  return count_for_fullest(task, size->share.total, replicas, size->extents, counts);
}

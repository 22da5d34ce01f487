#include "executor/handle.h"

#include "ops/ops.h"

bool *lk_find_side_work(const lk_graph *g) {
  bool *is_aside = lk_arena_alloc(g->arena, (size_t)g->node_count, sizeof *is_aside);
  bool *is_urgent = lk_arena_alloc(g->arena, (size_t)g->value_count, sizeof *is_urgent);
  if (!is_aside || !is_urgent) return NULL;
  for (int i = 0; i < g->result_count; i++)
    is_urgent[lk_info(g, g->results[i].value)->storage] = true;
  for (int i = g->node_count - 1; i >= 0; i--) {
    const lk_node *node = g->nodes[i];
    if (node->op->view || node->op->traits & LK_LEAF) continue;
    is_aside[i] = node->op == &lk_op_store || !(node->op->traits & (LK_EFFECT | LK_COLLECTIVE));
    for (int k = 0; k < node->output_count; k++)
      is_aside[i] &= !is_urgent[node->outputs[k]];
    for (int k = 0; !is_aside[i] && k < node->input_count; k++)
      is_urgent[lk_info(g, node->inputs[k])->storage] = true;
  }
  return is_aside;
}

static bool conflict(const lk_handle *earlier, const lk_handle *later) {
  if (earlier->op == &lk_op_barrier || later->op == &lk_op_barrier) return true;
  for (int i = 0; i < earlier->access_count; i++) {
    for (int k = 0; k < later->access_count; k++) {
      const lk_access *a = &earlier->accesses[i];
      const lk_access *b = &later->accesses[k];
      if ((a->writes || b->writes) && a->region == b->region &&
          lk_range_size(lk_overlap(a->bytes, b->bytes)))
        return true;
    }
  }
  return false;
}

void lk_order_lanes(lk_handle *handles, int count) {
  /* A handle's `event` first links it to the one before it on its lane, so that a search visits one
   * lane alone. Events are numbered by their handles. */
  int latest[LK_LANE_COUNT];
  int awaited[LK_LANE_COUNT][LK_LANE_COUNT];
  for (int lane = 0; lane < LK_LANE_COUNT; lane++) {
    latest[lane] = LK_NO_EVENT;
    for (int other = 0; other < LK_LANE_COUNT; other++)
      awaited[lane][other] = LK_NO_EVENT;
  }
  for (int i = 0; i < count; i++) {
    lk_handle *handle = &handles[i];
    for (int lane = 0; lane < LK_LANE_COUNT; lane++) {
      int *known = &awaited[handle->lane][lane];
      int found = lane == (int)handle->lane ? LK_NO_EVENT : latest[lane];
      while (found > *known && !conflict(&handles[found], handle))
        found = handles[found].event;
      handle->waits[lane] = found > *known ? found : LK_NO_EVENT;
      *known = LK_MAX(*known, found);
    }
    handle->event = latest[handle->lane];
    latest[handle->lane] = i;
  }

  for (int i = 0; i < count; i++) {
    handles[i].event = LK_NO_EVENT;
    for (int lane = 0; lane < LK_LANE_COUNT; lane++)
      if (handles[i].waits[lane] != LK_NO_EVENT)
        handles[handles[i].waits[lane]].event = handles[i].waits[lane];
  }
}

#include "executor/handle.h"

#include "ops/ops.h"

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

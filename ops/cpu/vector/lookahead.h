/* Prefetching a few lines at a time between the steps of a product, so that memory is never idle
 * and the processor's queue of misses is never full. */
#ifndef LK_OPS_CPU_VECTOR_LOOKAHEAD_H
#define LK_OPS_CPU_VECTOR_LOOKAHEAD_H

#include "ops/cpu/vector/vector.h"

enum { LK_LINE = 64 };

/* Runs of bytes, a stride apart. */
typedef struct lk_lookahead {
  const char *run;
  size_t done, run_bytes, runs;
  int64_t stride;
} lk_lookahead;

LK_INLINE void lk_look_ahead(lk_lookahead *own) {
  if (own->runs == 0) return;
  __builtin_prefetch(own->run + own->done, 0, 2);
  own->done += LK_LINE;
  if (own->done < own->run_bytes + LK_LINE - 1) return; /* A run may start within a line. */
  own->done = 0;
  if (--own->runs) own->run += own->stride;
}

/* Takes the first of `turns` equal shares away from `whole`: of its runs, or of its only one. */
static inline lk_lookahead lk_take_share(lk_lookahead *whole, size_t turns) {
  lk_lookahead share = *whole;
  if (whole->runs == 1) {
    share.run_bytes = lk_ceil_div(whole->run_bytes, turns);
    whole->run += share.run_bytes;
    whole->run_bytes -= share.run_bytes;
    return share;
  }
  share.runs = lk_ceil_div(whole->runs, turns);
  whole->runs -= share.runs;
  if (whole->runs) whole->run += (int64_t)share.runs * whole->stride;
  return share;
}

/* Goes through a list of lookaheads, which it uses up. */
typedef struct lk_fetcher {
  const char *line, *end; /* What is left of the current run. */
  lk_lookahead *current, *last;
  size_t per_step;
} lk_fetcher;

/* It is done after `steps` calls of lk_fetch_some(). */
static inline lk_fetcher lk_fetcher_of(lk_lookahead *list, size_t count, size_t steps) {
  size_t lines = 0;
  for (size_t i = 0; i < count; i++)
    lines += list[i].runs * lk_ceil_div(list[i].run_bytes, LK_LINE);
  return (lk_fetcher){
      .current = list, .last = &list[count - 1], .per_step = lk_ceil_div(lines, LK_MAX(steps, 1))};
}

LK_INLINE bool lk_take_run(lk_fetcher *own) {
  while (own->current->runs == 0 || own->current->run_bytes == 0) {
    if (own->current == own->last) return false;
    own->current++;
  }
  own->line = own->current->run;
  own->end = own->line + own->current->run_bytes;
  if (--own->current->runs) own->current->run += own->current->stride;
  return true;
}

LK_INLINE void lk_fetch_some(lk_fetcher *own) {
  for (size_t i = 0; i < own->per_step; i++) {
    if (own->line >= own->end && !lk_take_run(own)) {
      own->per_step = 0;
      return;
    }
    __builtin_prefetch(own->line, 0, 2);
    own->line += LK_LINE;
  }
}

#endif

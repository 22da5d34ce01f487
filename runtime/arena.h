/* Memory that is handed out piece by piece and freed at once. A zeroed arena is an empty one. */
#ifndef LK_RUNTIME_ARENA_H
#define LK_RUNTIME_ARENA_H

#include "runtime/base.h"

typedef struct lk_arena {
  struct lk_arena_block *blocks;
  char *next;
  size_t room;
} lk_arena;

/* These return NULL when memory runs out. Memory comes zeroed and aligned for any scalar. */
void *lk_arena_alloc(lk_arena *arena, size_t count, size_t size);
void *lk_arena_copy(lk_arena *arena, const void *data, size_t bytes);
LK_PRINTF(2) char *lk_arena_format(lk_arena *arena, const char *format, ...);

/* Returns an array with the `count` items of `items` and room for one more. The array must have
 * grown by this call alone, from NULL: its capacity follows from its count. */
void *lk_arena_grow(lk_arena *arena, void *items, size_t count, size_t size);

void lk_arena_free(lk_arena *arena);

#endif

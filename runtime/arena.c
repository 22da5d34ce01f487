#include "runtime/arena.h"

#include <stdalign.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifdef __SANITIZE_ADDRESS__
enum { BLOCK_BYTES = 0 }; /* A block per piece, so that the sanitizer sees overruns. */
#else
enum { BLOCK_BYTES = 1 << 16 };
#endif

struct lk_arena_block {
  struct lk_arena_block *previous;
  max_align_t data[];
};

static char *add_block(lk_arena *arena, size_t bytes) {
  struct lk_arena_block *block = lk_calloc(1, sizeof *block + bytes);
  if (!block) return NULL;
  block->previous = arena->blocks;
  arena->blocks = block;
  return (char *)block->data;
}

void *lk_arena_alloc(lk_arena *arena, size_t count, size_t size) {
  size_t bytes = 0;
  if (__builtin_mul_overflow(count, size, &bytes) || bytes > SIZE_MAX / 2) return NULL;
  bytes = LK_MAX(bytes, 1);
  if (bytes > BLOCK_BYTES / 4) return add_block(arena, bytes);

  bytes = lk_round_up(bytes, alignof(max_align_t));
  if (bytes > arena->room) {
    char *block = add_block(arena, BLOCK_BYTES);
    if (!block) return NULL;
    arena->next = block;
    arena->room = BLOCK_BYTES;
  }
  void *piece = arena->next;
  arena->next += bytes;
  arena->room -= bytes;
  return piece;
}

void *lk_arena_copy(lk_arena *arena, const void *data, size_t bytes) {
  void *copy = lk_arena_alloc(arena, bytes, 1);
  if (copy && bytes) memcpy(copy, data, bytes);
  return copy;
}

char *lk_arena_format(lk_arena *arena, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  int length = vsnprintf(NULL, 0, format, arguments);
  va_end(arguments);
  char *text = length < 0 ? NULL : lk_arena_alloc(arena, (size_t)length + 1, 1);
  if (!text) return NULL;
  va_start(arguments, format);
  vsnprintf(text, (size_t)length + 1, format, arguments);
  va_end(arguments);
  return text;
}

void *lk_arena_grow(lk_arena *arena, void *items, size_t count, size_t size) {
  bool is_full = (count & (count - 1)) == 0;
  if (!is_full) return items;
  void *larger = lk_arena_alloc(arena, LK_MAX(2 * count, 1), size);
  if (larger && count) memcpy(larger, items, count * size);
  return larger;
}

void lk_arena_free(lk_arena *arena) {
  while (arena->blocks) {
    struct lk_arena_block *block = arena->blocks;
    arena->blocks = block->previous;
    free(block);
  }
  *arena = (lk_arena){0};
}

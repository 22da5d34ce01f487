/* What every folder uses: errors, notices, heap memory, ranges and the clock. */
#ifndef LK_RUNTIME_BASE_H
#define LK_RUNTIME_BASE_H

#include <lockstep/status.h>
#include <lockstep/types.h>

#define LK_COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define LK_MIN(a, b) ((a) < (b) ? (a) : (b))
#define LK_MAX(a, b) ((a) > (b) ? (a) : (b))
#define LK_BIT(index) (1U << (index))
#define LK_PRINTF(format_index) __attribute__((format(printf, format_index, (format_index) + 1)))

enum { LK_MESSAGE_BYTES = 4096 };

/* Sets the calling thread's message. The arguments may include the message itself. */
#define lk_set_message(...) ((void)lk_error(LK_FAILED, __VA_ARGS__))

/* A macro, so that static analysis sees which status comes back. */
#define lk_fail(status, ...) (lk_set_message(__VA_ARGS__), (lk_status)(status))

/* Puts "what: " before the message, unless `status` is LK_OK. Returns `status`. */
LK_PRINTF(2) lk_status lk_context(lk_status status, const char *format, ...);

#define LK_TRY(call)                                                                               \
  do {                                                                                             \
    lk_status lk_tried = (call);                                                                   \
    if (lk_tried != LK_OK) return lk_tried;                                                        \
  } while (0)

/* Refuses bad input with LK_INVALID. */
#define LK_REQUIRE(condition, ...)                                                                 \
  do {                                                                                             \
    if (!(condition)) return lk_fail(LK_INVALID, __VA_ARGS__);                                     \
  } while (0)

#define LK_ALLOCATED(pointer)                                                                      \
  do {                                                                                             \
    if (!(pointer)) return lk_fail(LK_NO_MEMORY, "out of memory");                                 \
  } while (0)

LK_PRINTF(1) void lk_notice(const char *format, ...);

/* A message under construction. What does not fit is cut off and marked by "...". */
typedef struct lk_text {
  size_t length;
  char text[LK_MESSAGE_BYTES / 2];
} lk_text;

/* Appends an item, after `separator` unless it is the first. */
LK_PRINTF(3) void lk_text_add(lk_text *text, const char *separator, const char *format, ...);

/* Zeroed memory for free(), or NULL. An empty request succeeds. */
void *lk_calloc(size_t count, size_t size);

typedef struct lk_range {
  size_t begin, end;
} lk_range;

/* Part `part` of `count` things, as even as can be: 5 over 4 gives 2, 1, 1, 1. */
static inline lk_range lk_share(size_t count, size_t part, size_t parts) {
  size_t each = count / parts;
  size_t extra = count % parts;
  size_t begin = part * each + LK_MIN(part, extra);
  return (lk_range){begin, begin + each + (part < extra)};
}

static inline size_t lk_range_size(lk_range range) {
  return range.end - range.begin;
}

static inline lk_range lk_overlap(lk_range a, lk_range b) {
  size_t begin = LK_MAX(a.begin, b.begin);
  size_t end = LK_MIN(a.end, b.end);
  return (lk_range){begin, LK_MAX(begin, end)};
}

static inline size_t lk_ceil_div(size_t count, size_t divisor) {
  return (count + divisor - 1) / divisor;
}

static inline size_t lk_round_up(size_t count, size_t multiple) {
  return lk_ceil_div(count, multiple) * multiple;
}

/* Monotonic. */
double lk_seconds(void);

#endif

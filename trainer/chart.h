/* The parts of an HTML page: text, and plots as SVG. */
#ifndef LK_TRAINER_CHART_H
#define LK_TRAINER_CHART_H

#include "runtime/file.h"

LK_PRINTF(2) void lk_page_add(lk_writer *page, const char *format, ...);
/* Whatever `text` holds, it stays text. */
void lk_page_add_text(lk_writer *page, const char *text);

enum { LK_CHART_COLUMNS = 400 };

/* The values of steps 1 to `last_step`, gathered into columns, so that its size is fixed. */
typedef struct lk_series {
  const char *name;
  int64_t last_step;
  struct lk_column {
    double least, most, sum, weight, step_sum;
    int64_t count;
  } columns[LK_CHART_COLUMNS];
} lk_series;

/* Passes over what is not finite. `weight` is its share in the column's mean. */
void lk_series_add(lk_series *series, int64_t step, double value, double weight);

/* Draws each column's mean, over a band of its extremes. `second` may be NULL. A chart with no
 * values is left out. */
void lk_page_add_chart(lk_writer *page, const char *title, const lk_series *first,
                       const lk_series *second);

#endif

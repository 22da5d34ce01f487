#include "trainer/chart.h"

#include <math.h>
#include <stdarg.h>
#include <string.h>

void lk_page_add(lk_writer *page, const char *format, ...) {
  char text[LK_MESSAGE_BYTES];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  lk_writer_write(page, text, strlen(text));
}

void lk_page_add_text(lk_writer *page, const char *text) {
  for (; *text; text++)
    lk_page_add(page, strchr("&<>\"'", *text) ? "&#%d;" : "%c", *text);
}

void lk_series_add(lk_series *series, int64_t step, double value, double weight) {
  if (!isfinite(value) || step < 1 || step > series->last_step) return;
  double place = (double)(step - 1) / (double)series->last_step * LK_CHART_COLUMNS;
  struct lk_column *column = &series->columns[LK_MIN((int)place, LK_CHART_COLUMNS - 1)];
  column->least = column->count ? fmin(column->least, value) : value;
  column->most = column->count ? fmax(column->most, value) : value;
  column->sum += weight * value;
  column->weight += weight;
  column->step_sum += (double)step;
  column->count++;
}

enum { WIDTH = 520, HEIGHT = 250, LEFT = 62, RIGHT = WIDTH - 24, TOP = 10, BOTTOM = HEIGHT - 38 };

typedef struct axis {
  double least, most, tick;
} axis;

/* About five ticks, at 1, 2 or 5 times a power of ten. */
static double tick_for(double span) {
  double power = pow(10, floor(log10(span / 5)));
  if (span <= 6 * power) return power;
  if (span <= 12 * power) return 2 * power;
  return span <= 30 * power ? 5 * power : 10 * power;
}

/* It spans the means. A band may leave it, so that one spike does not flatten the rest. */
static bool fit_axis(const lk_series *const *all, axis *out) {
  double least = INFINITY;
  double most = -INFINITY;
  for (; *all; all++) {
    for (int i = 0; i < LK_CHART_COLUMNS; i++) {
      const struct lk_column *column = &(*all)->columns[i];
      if (column->count == 0) continue;
      least = fmin(least, column->sum / column->weight);
      most = fmax(most, column->sum / column->weight);
    }
  }
  if (!isfinite(most - least)) return false;
  if (least > 0 && (least < most / 2 || most - least < 1e-9 * most)) least = 0;
  if (most - least <= 1e-9 * fabs(most) || most - least < 1e-300)
    most = least + fmax(fabs(least), 1);
  double tick = tick_for(most - least);
  *out = (axis){floor(least / tick) * tick, ceil(most / tick) * tick, tick};
  return true;
}

static double x_of(const lk_series *series, double step) {
  return LEFT + (RIGHT - LEFT) * step / (double)series->last_step;
}

static double y_of(const axis *values, double value) {
  double share = (value - values->least) / (values->most - values->least);
  return BOTTOM - (BOTTOM - TOP) * fmin(fmax(share, 0), 1);
}

static void add_grid(lk_writer *page, const lk_series *series, const axis *values) {
  for (long i = 0; i <= lround((values->most - values->least) / values->tick); i++) {
    double value = values->least + (double)i * values->tick;
    double y = y_of(values, value);
    lk_page_add(page, "<path class=grid d='M%d %.1fH%d'/>", LEFT, y, RIGHT);
    lk_page_add(page, "<text x=%d y=%.1f text-anchor=end>%g</text>", LEFT - 6, y + 4, value);
  }
  int64_t tick = (int64_t)fmax(tick_for((double)series->last_step), 1);
  for (int64_t i = 0; i <= series->last_step / tick; i++)
    lk_page_add(page, "<text x=%.1f y=%d text-anchor=middle>%.0f</text>",
                x_of(series, (double)(i * tick)), BOTTOM + 16, (double)(i * tick));
  lk_page_add(page, "<text x=%d y=%d text-anchor=middle>step</text>", (LEFT + RIGHT) / 2,
              HEIGHT - 4);
}

static void add_points(lk_writer *page, const lk_series *series, const axis *values,
                       const char *format) {
  for (int i = 0; i < LK_CHART_COLUMNS; i++) {
    const struct lk_column *column = &series->columns[i];
    if (column->count)
      lk_page_add(page, format, x_of(series, column->step_sum / (double)column->count),
                  y_of(values, column->sum / column->weight));
  }
}

static void add_series(lk_writer *page, const lk_series *series, const axis *values, int number) {
  const struct lk_column *end = series->columns + LK_CHART_COLUMNS;
  int points = 0;
  lk_page_add(page, "<g class=series%d><path class=band d='", number);
  for (const struct lk_column *column = series->columns; column < end; column++) {
    points += column->count > 0;
    if (column->count > 1)
      lk_page_add(page, "M%.1f %.1fV%.1f", x_of(series, column->step_sum / (double)column->count),
                  y_of(values, column->least), y_of(values, column->most));
  }
  lk_page_add(page, "'/><polyline points='");
  add_points(page, series, values, "%.1f,%.1f ");
  lk_page_add(page, "'/>");
  /* A few points get dots, or a single one would not show. */
  if (points <= 30) add_points(page, series, values, "<circle cx=%.1f cy=%.1f r=2.5 />");
  if (series->name && points)
    lk_page_add(page, "<text x=%d y=%d text-anchor=end>%s</text>", RIGHT - 4,
                TOP + 14 + 15 * number, series->name);
  lk_page_add(page, "</g>");
}

void lk_page_add_chart(lk_writer *page, const char *title, const lk_series *first,
                       const lk_series *second) {
  const lk_series *const all[] = {first, second, NULL};
  axis values;
  if (!fit_axis(all, &values)) return;
  lk_page_add(page, "<figure><figcaption>%s</figcaption><svg role=img viewBox='0 0 %d %d'>", title,
              WIDTH, HEIGHT);

  add_grid(page, first, &values);
  for (int i = 0; all[i]; i++)
    add_series(page, all[i], &values, i);
  lk_page_add(page, "</svg></figure>\n");
}

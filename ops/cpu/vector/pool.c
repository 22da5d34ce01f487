/* Pooling on channels-last images, a vector of channels at a time. */
#include "ops/cpu/vector/rows.h"

enum { X, DY, DX };

typedef struct pool {
  lk_cpu_kernel cpu;
  size_t images, channels;
  int64_t height, width, out_height, out_width;
  size_t ring; /* A power of two, and no fewer than a window's rows. */
  bool is_max;
} pool;

/* One window of one image. Cells are numbered row by row. */
typedef struct patch {
  size_t top, left, pitch, step; /* All but the first count elements. */
  int rows, columns;
  float share;
} patch;

static lk_pool_span rows_at(const pool *kernel, int64_t row) {
  return lk_pool_span_at(lk_pool_axis_of(&kernel->cpu.attrs.window, 0, kernel->height), row);
}

LK_INLINE patch patch_at(const pool *kernel, lk_pool_span rows, int64_t column) {
  const lk_window *window = &kernel->cpu.attrs.window;
  lk_pool_span columns = lk_pool_span_at(lk_pool_axis_of(window, 1, kernel->width), column);
  return (patch){.top = (size_t)rows.begin,
                 .left = (size_t)columns.begin * kernel->channels,
                 .pitch = (size_t)kernel->width * kernel->channels,
                 .step = kernel->channels,
                 .rows = (int)(rows.end - rows.begin),
                 .columns = (int)(columns.end - columns.begin),
                 .share = kernel->is_max ? 1
                                         : (float)(1 / (double)lk_pool_divisor(
                                                           window->count_padding, rows, columns))};
}

LK_INLINE size_t cell_at(const patch *cells, int row, int column) {
  return (cells->top + (size_t)row) * cells->pitch + cells->left + (size_t)column * cells->step;
}

/* Also gives, in each lane, the number of the cell that holds the maximum, or else the last NaN. */
LK_INLINE lk_real largest_of(lk_floats x, const patch *cells, size_t channel, size_t count,
                             lk_mask *winner) {
  lk_real largest = lk_splat(-INFINITY);
  lk_mask number = {0};
  *winner = number;
  for (int row = 0; row < cells->rows; row++) {
    for (int column = 0; column < cells->columns; column++) {
      lk_real value = lk_load(x, cell_at(cells, row, column) + channel, count);
#ifdef __AVX512F__
      __mmask16 wins = _mm512_cmp_ps_mask(value, largest, _CMP_GT_OQ) |
                       _mm512_cmp_ps_mask(value, value, _CMP_UNORD_Q);
      largest = _mm512_mask_mov_ps(largest, wins, value);
      *winner = (lk_mask)_mm512_mask_mov_epi32((__m512i)*winner, wins, (__m512i)number);
#else
      lk_mask wins = (value > largest) | lk_is_nan(value);
      largest = lk_pick(wins, value, largest);
      *winner = (wins & number) | (~wins & *winner);
#endif
      number += 1;
    }
  }
  return largest;
}

LK_INLINE lk_real mean_of(lk_floats x, const patch *cells, size_t channel, size_t count) {
  lk_real sum = {0};
  for (int row = 0; row < cells->rows; row++)
    for (int column = 0; column < cells->columns; column++)
      sum += lk_load(x, cell_at(cells, row, column) + channel, count);
  return sum * cells->share;
}

static size_t image_size(const pool *kernel) {
  return (size_t)(kernel->height * kernel->width) * kernel->channels;
}

static lk_status run_forward(const lk_cpu_call *call) {
  const pool *kernel = (const pool *)call->kernel;
  size_t out_height = (size_t)kernel->out_height;
  lk_range lines = lk_part_of(call, kernel->images * out_height);
  lk_floats y =
      lk_skip(lk_operand(call, 1), (int64_t)(lines.begin * kernel->channels) * kernel->out_width);
  for (size_t line = lines.begin; line < lines.end; line++) {
    lk_floats x = lk_skip(lk_operand(call, X), (int64_t)(line / out_height * image_size(kernel)));
    lk_pool_span rows = rows_at(kernel, (int64_t)(line % out_height));
    for (int64_t column = 0; column < kernel->out_width; column++) {
      patch cells = patch_at(kernel, rows, column);
      lk_mask winner;
      LK_EACH_VECTOR(kernel->channels,
                     lk_store(y, i, n,
                              kernel->is_max ? largest_of(x, &cells, i, n, &winner)
                                             : mean_of(x, &cells, i, n)));
      y = lk_skip(y, (int64_t)kernel->channels);
    }
  }
  return LK_OK;
}

LK_INLINE void spread_gradient(const pool *kernel, lk_floats x, lk_floats dy, float *sums,
                               patch cells) {
  const bool is_max = kernel->is_max;
  const size_t last_slot = kernel->ring - 1;
  LK_EACH_VECTOR(kernel->channels, {
    lk_real gradient = lk_load(dy, i, n) * cells.share;
    lk_mask winner = {0};
    lk_mask number = {0};
    if (is_max) largest_of(x, &cells, i, n, &winner);
    for (size_t row = cells.top; row < cells.top + (size_t)cells.rows; row++) {
      lk_floats line = lk_fp32(sums + (row & last_slot) * cells.pitch + cells.left + i);
      for (size_t column = 0; column < (size_t)cells.columns; column++, number += 1) {
        lk_real own = is_max ? (lk_real)((winner == number) & (lk_mask)gradient) : gradient;
        lk_accumulate(line, column * cells.step, n, own);
      }
    }
  });
}

/* Leaves their slots zero, and returns the first row that is not stored yet. */
static size_t store_rows(const pool *kernel, lk_floats dx, float *sums, lk_range rows) {
  size_t pitch = (size_t)kernel->width * kernel->channels;
  size_t row = rows.begin;
  for (; row < LK_MIN(rows.end, (size_t)kernel->height); row++) {
    float *slot = sums + (row & (kernel->ring - 1)) * pitch;
    lk_row_scale(lk_skip(dx, (int64_t)(row * pitch)), lk_fp32(slot), pitch, 1);
    memset(slot, 0, pitch * sizeof *slot);
  }
  return row;
}

/* Windows overlap, so the gradient is summed in fp32, in a ring of rows. A row is stored once the
 * windows have passed it. */
static void spread_image(const pool *kernel, lk_floats x, lk_floats dy, lk_floats dx, float *sums) {
  size_t stored = 0;
  for (int64_t row = 0; row < kernel->out_height; row++) {
    lk_pool_span rows = rows_at(kernel, row);
    stored = store_rows(kernel, dx, sums, (lk_range){stored, (size_t)rows.begin});
    for (int64_t column = 0; column < kernel->out_width; column++) {
      spread_gradient(kernel, x, dy, sums, patch_at(kernel, rows, column));
      dy = lk_skip(dy, (int64_t)kernel->channels);
    }
  }
  store_rows(kernel, dx, sums, (lk_range){stored, (size_t)kernel->height});
}

static lk_status run_gradient(const lk_cpu_call *call) {
  const pool *kernel = (const pool *)call->kernel;
  int64_t size = (int64_t)image_size(kernel);
  int64_t pooled = kernel->out_height * kernel->out_width * (int64_t)kernel->channels;
  float *sums = lk_part_room(call, call->part);
  memset(sums, 0, kernel->cpu.part_bytes);
  lk_range images = lk_part_of(call, kernel->images);
  for (int64_t image = (int64_t)images.begin; image < (int64_t)images.end; image++)
    spread_image(kernel, lk_skip(lk_operand(call, X), image * size),
                 lk_skip(lk_operand(call, DY), image * pooled),
                 lk_skip(lk_operand(call, DX), image * size), sums);
  return LK_OK;
}

static lk_status prepare(const lk_cpu_request *request, lk_cpu_kernel *cpu) {
  pool *kernel = (pool *)cpu;
  const lk_node *node = request->node;
  const lk_shape *in = &lk_operand_info(request, X)->type.shape;
  const lk_shape *pooled = &lk_operand_info(request, 1)->type.shape;
  bool is_gradient = node->input_count == 2;
  kernel->images = (size_t)in->dims[0];
  kernel->channels = (size_t)in->dims[1];
  kernel->height = in->dims[2];
  kernel->width = in->dims[3];
  kernel->out_height = pooled->dims[2];
  kernel->out_width = pooled->dims[3];
  kernel->is_max = node->op == &lk_op_max_pool || node->op == &lk_op_max_pool_grad;
  cpu->run = is_gradient ? run_gradient : run_forward;
  kernel->ring = 1;
  for (int64_t row = 0; row < kernel->out_height; row++)
    while ((int64_t)kernel->ring < rows_at(kernel, row).end - rows_at(kernel, row).begin)
      kernel->ring *= 2;
  size_t ring_bytes = kernel->ring * (size_t)kernel->width * kernel->channels * sizeof(float);
  lk_cpu_split(request, cpu, lk_elements(in), is_gradient ? ring_bytes : 0);
  return LK_OK;
}

lk_cpu_entries LK_OF_BUILD(lk_pool_entries) = {
    {&lk_op_max_pool, prepare, sizeof(pool), 0},
    {&lk_op_max_pool_grad, prepare, sizeof(pool), 0},
    {&lk_op_average_pool, prepare, sizeof(pool), 0},
    {&lk_op_average_pool_grad, prepare, sizeof(pool), 0},
    {0},
};

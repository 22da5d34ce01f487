/* Pooling on channels-last images, a vector of channels at a time. */
#include "ops/cpu/vector/rows.h"

enum { X, DY, DX };

typedef struct pool {
  lk_cpu_kernel cpu;
  size_t images, channels;
  int64_t height, width, out_height, out_width;
  bool is_max;
} pool;

/* One window of one image. Cells are numbered row by row. */
typedef struct patch {
  size_t first, pitch, step;
  int rows, columns;
  float share;
} patch;

static patch patch_at(const pool *kernel, int64_t row, int64_t column) {
  const lk_window *window = &kernel->cpu.attrs.window;
  lk_pool_span rows = lk_pool_span_at(lk_pool_axis_of(window, 0, kernel->height), row);
  lk_pool_span columns = lk_pool_span_at(lk_pool_axis_of(window, 1, kernel->width), column);
  return (patch){.first = (size_t)(rows.begin * kernel->width + columns.begin) * kernel->channels,
                 .pitch = (size_t)kernel->width * kernel->channels,
                 .step = kernel->channels,
                 .rows = (int)(rows.end - rows.begin),
                 .columns = (int)(columns.end - columns.begin),
                 .share = kernel->is_max ? 1
                                         : (float)(1 / (double)lk_pool_divisor(
                                                           window->count_padding, rows, columns))};
}

LK_INLINE size_t cell_at(const patch *cells, int row, int column) {
  return cells->first + (size_t)row * cells->pitch + (size_t)column * cells->step;
}

/* Also gives, in each lane, the number of the cell that holds the maximum. */
LK_INLINE lk_real largest_of(lk_floats x, const patch *cells, size_t channel, size_t count,
                             lk_mask *winner) {
  lk_real largest = lk_splat(-INFINITY);
  *winner = (lk_mask){0};
  for (int row = 0; row < cells->rows; row++) {
    for (int column = 0; column < cells->columns; column++) {
      lk_real value = lk_load(x, cell_at(cells, row, column) + channel, count);
      lk_mask wins = (value > largest) | lk_is_nan(value);
      largest = lk_pick(wins, value, largest);
      *winner = (wins & (row * cells->columns + column)) | (~wins & *winner);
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
    for (int64_t column = 0; column < kernel->out_width; column++) {
      patch cells = patch_at(kernel, (int64_t)(line % out_height), column);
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

static void spread_gradient(const pool *kernel, lk_floats x, lk_floats dy, float *sums,
                            patch cells) {
  const bool is_max = kernel->is_max;
  LK_EACH_VECTOR(kernel->channels, {
    lk_real gradient = lk_load(dy, i, n) * cells.share;
    lk_mask winner = {0};
    if (is_max) largest_of(x, &cells, i, n, &winner);
    for (int row = 0; row < cells.rows; row++) {
      for (int column = 0; column < cells.columns; column++) {
        lk_real own = is_max
                          ? lk_pick(winner == row * cells.columns + column, gradient, lk_splat(0))
                          : gradient;
        lk_accumulate(lk_fp32(sums), cell_at(&cells, row, column) + i, n, own);
      }
    }
  });
}

/* Windows overlap, so an image's gradient is summed in fp32 before it is stored. */
static lk_status run_gradient(const lk_cpu_call *call) {
  const pool *kernel = (const pool *)call->kernel;
  size_t size = image_size(kernel);
  float *sums = lk_part_room(call, call->part);
  lk_range images = lk_part_of(call, kernel->images);
  int64_t pixels = kernel->out_height * kernel->out_width;
  lk_floats dy = lk_skip(lk_operand(call, DY), (int64_t)(images.begin * kernel->channels) * pixels);
  for (size_t image = images.begin; image < images.end; image++) {
    lk_floats x = lk_skip(lk_operand(call, X), (int64_t)(image * size));
    memset(sums, 0, size * sizeof *sums);
    for (int64_t row = 0; row < kernel->out_height; row++) {
      for (int64_t column = 0; column < kernel->out_width; column++) {
        spread_gradient(kernel, x, dy, sums, patch_at(kernel, row, column));
        dy = lk_skip(dy, (int64_t)kernel->channels);
      }
    }
    lk_row_scale(lk_skip(lk_operand(call, DX), (int64_t)(image * size)), lk_fp32(sums), size, 1);
  }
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
  lk_cpu_split(request, cpu, lk_elements(in), is_gradient ? image_size(kernel) * sizeof(float) : 0);
  return LK_OK;
}

lk_cpu_entries LK_OF_BUILD(lk_pool_entries) = {
    {&lk_op_max_pool, prepare, sizeof(pool), 0},
    {&lk_op_max_pool_grad, prepare, sizeof(pool), 0},
    {&lk_op_average_pool, prepare, sizeof(pool), 0},
    {&lk_op_average_pool_grad, prepare, sizeof(pool), 0},
    {0},
};

/* Padding in one pass, a line of the output's memory at a time. */
#include "ops/cpu/vector/vector.h"

enum { X, FILL, OUT };

/* One axis of the output. x covers its cells from `inside.begin` up to `inside.end`. */
typedef struct padded_axis {
  size_t dim;
  lk_range inside;
  const int64_t *sources; /* For each cell outside, the one of x that it repeats; or NULL. */
} padded_axis;

/* The axes are in the order of memory. Those after the last one that grows make up its cells. */
typedef struct pad {
  lk_cpu_kernel cpu;
  int rank;
  padded_axis axes[LK_MAX_RANK];
  size_t lines, cell_size;
  lk_arena arena;
} pad;

/* Which cell of x a cell of the output holds, or -1 for the filler. */
LK_INLINE int64_t source_of(const padded_axis *axis, size_t cell) {
  if (cell >= axis->inside.begin && cell < axis->inside.end)
    return (int64_t)(cell - axis->inside.begin);
  if (!axis->sources) return -1;
  return axis->sources[cell < axis->inside.begin ? cell : cell - lk_range_size(axis->inside)];
}

/* The same for a line, which is at `cells` on the axes before the last. */
LK_INLINE int64_t source_line(const pad *kernel, const size_t *cells) {
  int64_t line = 0;
  for (int place = 0; place < kernel->rank - 1; place++) {
    int64_t cell = source_of(&kernel->axes[place], cells[place]);
    if (cell < 0) return -1;
    line = line * (int64_t)lk_range_size(kernel->axes[place].inside) + cell;
  }
  return line;
}

LK_INLINE void write_border(const padded_axis *axis, lk_range cells, size_t size, lk_floats to,
                            lk_floats from, lk_real fill) {
  if (!axis->sources) {
    LK_EACH_VECTOR(lk_range_size(cells) * size, lk_store(to, cells.begin * size + i, n, fill));
    return;
  }
  for (size_t cell = cells.begin; cell < cells.end; cell++) {
    int64_t source = source_of(axis, cell) * (int64_t)size;
    if (size == 1) {
      lk_store(to, cell, 1, lk_splat(lk_load_one(from, source)));
    } else {
      LK_EACH_VECTOR(size, lk_store(to, cell * size + i, n, lk_load(from, (size_t)source + i, n)));
    }
  }
}

static lk_status run(const lk_cpu_call *call) {
  enum { AHEAD = 1024 };
  const pad *kernel = (const pad *)call->kernel;
  const padded_axis last = kernel->axes[kernel->rank - 1];
  const size_t size = kernel->cell_size;
  const size_t width = lk_range_size(last.inside) * size;
  const lk_real fill = lk_splat(lk_load_one(lk_operand(call, FILL), 0));
  const lk_floats x = lk_operand(call, X);
  const lk_floats out = lk_operand(call, OUT);
  lk_range lines = lk_part_of(call, kernel->lines);
  size_t cells[LK_MAX_RANK] = {0};
  size_t rest = lines.begin;
  for (int place = kernel->rank - 2; place >= 0; rest /= kernel->axes[place--].dim)
    cells[place] = rest % kernel->axes[place].dim;
  for (size_t line = lines.begin; line < lines.end; line++) {
    lk_floats to = lk_skip(out, (int64_t)(line * last.dim * size));
    int64_t source = source_line(kernel, cells);
    for (int place = kernel->rank - 2; place >= 0 && ++cells[place] == kernel->axes[place].dim;)
      cells[place--] = 0;
    if (source < 0) {
      LK_EACH_VECTOR(last.dim * size, lk_store(to, i, n, fill));
      continue;
    }
    lk_floats from = lk_skip(x, source * (int64_t)width);
    write_border(&last, (lk_range){0, last.inside.begin}, size, to, from, fill);
    LK_EACH_VECTOR(width, {
      lk_fetch_early(from, i + AHEAD);
      lk_fetch_early(to, i + AHEAD);
      lk_store(to, last.inside.begin * size + i, n, lk_load(from, i, n));
    });
    write_border(&last, (lk_range){last.inside.end, last.dim}, size, to, from, fill);
  }
  return LK_OK;
}

static lk_status list_sources(pad *kernel, padded_axis *axis) {
  size_t kept = lk_range_size(axis->inside);
  int64_t *sources = lk_arena_alloc(&kernel->arena, axis->dim - kept, sizeof *sources);
  LK_ALLOCATED(sources);
  for (size_t i = 0; i < axis->dim - kept; i++) {
    size_t cell = i < axis->inside.begin ? i : i + kept;
    sources[i] = lk_folded_place((lk_pad_mode)kernel->cpu.attrs.index,
                                 (int64_t)cell - (int64_t)axis->inside.begin, (int64_t)kept);
  }
  axis->sources = sources;
  return LK_OK;
}

static void release(lk_cpu_kernel *cpu) {
  lk_arena_free(&((pad *)cpu)->arena);
}

static lk_status prepare(const lk_cpu_request *request, lk_cpu_kernel *cpu) {
  pad *kernel = (pad *)cpu;
  const lk_value_info *x = lk_operand_info(request, X);
  const lk_value_info *out = lk_operand_info(request, OUT);
  const lk_shape *shape = &out->type.shape;
  int order[LK_MAX_RANK];
  lk_view_order(shape, &out->view, order);
  lk_view same_order = lk_dense_view(&x->type.shape, order);
  if (shape->rank == 0 || !lk_same_strides(&x->type.shape, &x->view, &same_order))
    return lk_no_kernel();

  cpu->release = release;
  kernel->rank = 1;
  for (int place = 0; place < shape->rank; place++) {
    int axis = order[place];
    size_t before = (size_t)cpu->attrs.axes[axis];
    padded_axis *own = &kernel->axes[place];
    *own = (padded_axis){(size_t)shape->dims[axis],
                         {before, before + (size_t)x->type.shape.dims[axis]}};
    if (lk_range_size(own->inside) == own->dim) continue;
    kernel->rank = place + 1;
    if (cpu->attrs.index != LK_PAD_CONSTANT) LK_TRY(list_sources(kernel, own));
  }
  kernel->cell_size = 1;
  for (int place = kernel->rank; place < shape->rank; place++)
    kernel->cell_size *= kernel->axes[place].dim;
  kernel->lines = lk_elements(shape) / (kernel->axes[kernel->rank - 1].dim * kernel->cell_size);
  cpu->run = run;
  lk_cpu_split(request, cpu, lk_elements(shape), 0);
  return LK_OK;
}

lk_cpu_entries LK_OF_BUILD(lk_pad_entries) = {{&lk_op_pad, prepare, sizeof(pad), 0}, {0}};

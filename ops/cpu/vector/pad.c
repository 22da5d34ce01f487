/* Padding in one pass, a line of the output's memory at a time. */
#include "ops/cpu/vector/vector.h"

enum { X, FILL, OUT };

/* One axis of the output. x covers its cells from `inside.begin` up to `inside.end`. */
typedef struct padded_axis {
  size_t dim;
  lk_range inside;
} padded_axis;

/* The axes are in the order of memory. The last one takes in those after it that do not grow. */
typedef struct pad {
  lk_cpu_kernel cpu;
  int rank;
  padded_axis axes[LK_MAX_RANK];
  size_t lines;
} pad;

/* Which line of x an output line holds, if any. */
static bool find_source(const pad *kernel, size_t line, size_t *source) {
  size_t pitch = 1;
  *source = 0;
  for (int place = kernel->rank - 2; place >= 0; place--) {
    const padded_axis *axis = &kernel->axes[place];
    size_t cell = line % axis->dim;
    if (cell < axis->inside.begin || cell >= axis->inside.end) return false;
    *source += (cell - axis->inside.begin) * pitch;
    pitch *= lk_range_size(axis->inside);
    line /= axis->dim;
  }
  return true;
}

static lk_status run(const lk_cpu_call *call) {
  const pad *kernel = (const pad *)call->kernel;
  const padded_axis last = kernel->axes[kernel->rank - 1];
  const size_t width = lk_range_size(last.inside);
  const lk_real fill = lk_splat(lk_load_one(lk_operand(call, FILL), 0));
  const lk_floats x = lk_operand(call, X);
  const lk_floats out = lk_operand(call, OUT);
  lk_range lines = lk_part_of(call, kernel->lines);
  for (size_t line = lines.begin; line < lines.end; line++) {
    lk_floats to = lk_skip(out, (int64_t)(line * last.dim));
    size_t source = 0;
    if (!find_source(kernel, line, &source)) {
      LK_EACH_VECTOR(last.dim, lk_store(to, i, n, fill));
      continue;
    }
    LK_EACH_VECTOR(last.inside.begin, lk_store(to, i, n, fill));
    LK_EACH_VECTOR(width,
                   lk_store(to, last.inside.begin + i, n, lk_load(x, source * width + i, n)));
    LK_EACH_VECTOR(last.dim - last.inside.end, lk_store(to, last.inside.end + i, n, fill));
  }
  return LK_OK;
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

  for (int place = 0; place < shape->rank; place++) {
    int axis = order[place];
    size_t dim = (size_t)shape->dims[axis];
    size_t before = (size_t)cpu->attrs.axes[axis];
    lk_range inside = {before, before + (size_t)x->type.shape.dims[axis]};
    if (place == 0 || lk_range_size(inside) < dim) {
      kernel->axes[kernel->rank++] = (padded_axis){dim, inside};
    } else {
      padded_axis *last = &kernel->axes[kernel->rank - 1];
      *last = (padded_axis){last->dim * dim, {last->inside.begin * dim, last->inside.end * dim}};
    }
  }
  kernel->lines = lk_elements(shape) / kernel->axes[kernel->rank - 1].dim;
  cpu->run = run;
  lk_cpu_split(request, cpu, lk_elements(shape), 0);
  return LK_OK;
}

lk_cpu_entries LK_OF_BUILD(lk_pad_entries) = {{&lk_op_pad, prepare, sizeof(pad), 0}, {0}};

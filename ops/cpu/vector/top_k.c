/* A heap holds the best so far, and a vector with nothing above the worst of them is skipped. */
#include "ops/cpu/vector/rows.h"

#include "ops/shared/ranking.h"

enum { X, VALUES, INDICES };

/* The least key is on top. */
static void sift_down(uint64_t *heap, size_t count, size_t place) {
  uint64_t key = heap[place];
  for (size_t child = 0; (child = 2 * place + 1) < count; place = child) {
    child += heap[LK_MIN(child + 1, count - 1)] < heap[child]; /* A branch would be a guess. */
    if (key <= heap[child]) break;
    heap[place] = heap[child];
  }
  heap[place] = key;
}

static uint64_t key_at(lk_floats row, size_t index) {
  float value = lk_load_one(row, (int64_t)index);
  uint32_t bits = 0;
  memcpy(&bits, &value, sizeof bits);
  return lk_rank_key(bits, (uint32_t)index);
}

static void select_best(lk_floats row, size_t width, uint64_t *heap, size_t k) {
  for (size_t i = 0; i < k; i++)
    heap[i] = key_at(row, i);
  for (size_t place = k / 2; place-- > 0;)
    sift_down(heap, k, place);
  float worst = lk_load_one(row, lk_rank_index(heap[0]));
  LK_EACH_VECTOR(width - k, {
    lk_mask may_enter = ~(lk_load(row, k + i, n) <= worst);
    for (size_t lane = lk_any_lane(may_enter) ? 0 : n; lane < n; lane++) {
      if (!may_enter[lane]) continue;
      uint64_t key = key_at(row, k + i + lane);
      if (key < heap[0]) continue;
      heap[0] = key;
      sift_down(heap, k, 0);
      worst = lk_load_one(row, lk_rank_index(heap[0]));
    }
  });
}

static lk_status run(const lk_cpu_call *call) {
  size_t k = (size_t)call->kernel->attrs.index;
  lk_range rows = lk_own_rows(call);
  for (size_t row = rows.begin; row < rows.end; row++) {
    lk_floats x = lk_row_of(call, X, row);
    int64_t *indices = (int64_t *)call->operands[INDICES] + row * k;
    uint64_t *heap = (uint64_t *)indices;
    select_best(x, lk_row_width(call), heap, k);
    for (size_t left = k; left-- > 0;) {
      int64_t index = lk_rank_index(heap[0]);
      heap[0] = heap[left];
      sift_down(heap, left, 0);
      indices[left] = index;
      lk_store(lk_operand(call, VALUES), row * k + left, 1, lk_splat(lk_load_one(x, index)));
    }
  }
  return LK_OK;
}

static lk_status prepare(const lk_cpu_request *request, lk_cpu_kernel *cpu) {
  lk_split_rows(request, cpu, 0);
  bool is_float = lk_is_float(lk_operand_info(request, X)->type.dtype);
  if (!is_float || ((lk_row_kernel *)cpu)->width > UINT32_MAX) return lk_no_kernel();
  cpu->run = run;
  return LK_OK;
}

lk_cpu_entries LK_OF_BUILD(lk_top_k_entries) = {{&lk_op_top_k, prepare, sizeof(lk_row_kernel), 0},
                                                {0}};

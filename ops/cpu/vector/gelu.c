/* GELU and its gradient in bf16, whose few digits a piecewise cubic gives in half the
 * time. AVX-512 holds each coefficient of all the pieces in one register.
 *
 * Each op is a factor times a curve f of x, the gate or the slope, with f(x) = 1 - f(-x). So the
 * pieces cover the negative half, where f falls to 0 and keeps its relative accuracy. */
#include "ops/cpu/vector/vector.h"

#ifdef __AVX512F__

enum { TERMS = 4, AHEAD = 1024 };

/* So the pieces end where the curves are below 1e-6. */
static const float pieces_per_unit = 2.75F;

typedef struct gelu {
  lk_cpu_kernel cpu;
  size_t count;
  int out; /* The factor is the operand before it. */
  /* Piece k is centred k pieces below 0, and the last is 0. */
  float coefficients[TERMS][LK_LANES];
} gelu;

static lk_real curve_of(const lk_op_def *op, lk_real x) {
  if (op == &lk_op_gelu) return lk_real_normal_cdf(x);
  if (op == &lk_op_gelu_grad) return lk_real_gelu_slope(x);
  return op == &lk_op_gelu_tanh ? lk_real_gelu_gate(x) : lk_real_gelu_tanh_slope(x);
}

/* Through Chebyshev's four points, which are two pairs about each piece's centre. */
static void fit_pieces(gelu *kernel, const lk_op_def *op) {
  static const float offsets[2] = {0.19134172F, 0.46193977F};
  lk_real centres = __builtin_convertvector(lk_lane_numbers(), lk_real);
  lk_real parts[2][2]; /* The even part, and the odd part over the offset, at each pair. */
  for (int pair = 0; pair < 2; pair++) {
    lk_real far = curve_of(op, -(centres + offsets[pair]) / pieces_per_unit);
    lk_real near = curve_of(op, -(centres - offsets[pair]) / pieces_per_unit);
    parts[0][pair] = (far + near) / 2;
    parts[1][pair] = (far - near) / (2 * offsets[pair]);
  }
  float inner = offsets[0] * offsets[0];
  for (int odd = 0; odd < 2; odd++) {
    lk_real higher = (parts[odd][1] - parts[odd][0]) / (offsets[1] * offsets[1] - inner);
    lk_store(lk_fp32(kernel->coefficients[odd]), 0, LK_LANES - 1, parts[odd][0] - higher * inner);
    lk_store(lk_fp32(kernel->coefficients[odd + 2]), 0, LK_LANES - 1, higher);
  }
}

LK_INLINE lk_real curve_at(lk_real x, const lk_real *coefficients) {
  /* NaN passes the minimum as its second operand. */
  lk_real place = _mm512_min_ps(lk_splat(LK_LANES - 1), lk_real_abs(x) * pieces_per_unit);
  __m512i piece = (__m512i)(place + 0x1.8p23F); /* Its low bits are the nearest whole number. */
  lk_real offset = _mm512_reduce_ps(place, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
  lk_real below = _mm512_permutexvar_ps(piece, coefficients[TERMS - 1]);
  LK_UNROLLED
  for (int term = TERMS - 2; term >= 0; term--)
    below = below * offset + _mm512_permutexvar_ps(piece, coefficients[term]);
  __mmask16 is_positive = _mm512_cmp_ps_mask(x, lk_splat(0), _CMP_GT_OQ);
  return _mm512_mask_sub_ps(below, is_positive, lk_splat(1), below);
}

static lk_status run(const lk_cpu_call *call) {
  const gelu *kernel = (const gelu *)call->kernel;
  lk_range own = lk_part_of(call, kernel->count);
  lk_floats x = lk_skip((lk_floats){call->operands[0], true}, (int64_t)own.begin);
  lk_floats factors =
      lk_skip((lk_floats){call->operands[kernel->out - 1], true}, (int64_t)own.begin);
  lk_floats out = lk_skip((lk_floats){call->operands[kernel->out], true}, (int64_t)own.begin);
  lk_real coefficients[TERMS];
  memcpy(coefficients, kernel->coefficients, sizeof coefficients);
  LK_EACH_VECTOR(lk_range_size(own), {
    lk_fetch_early(x, i + AHEAD);
    lk_fetch_early(kernel->out == 1 ? out : factors, i + AHEAD);
    lk_real curve = curve_at(lk_load(x, i, n), coefficients);
    lk_store(out, i, n, lk_load(factors, i, n) * curve);
  });
  return LK_OK;
}

static lk_status prepare(const lk_cpu_request *request, lk_cpu_kernel *cpu) {
  gelu *kernel = (gelu *)cpu;
  const lk_op_def *op = request->node->op;
  kernel->out = request->node->input_count;
  const lk_value_info *out = lk_operand_info(request, kernel->out);
  const lk_shape *shape = &out->type.shape;
  for (int k = 0; k <= kernel->out; k++) {
    const lk_value_info *info = lk_operand_info(request, k);
    if (!cpu->is_bf16[k] || !lk_shape_equal(&info->type.shape, shape) ||
        !lk_same_strides(shape, &info->view, &out->view))
      return lk_no_kernel();
  }
  kernel->count = lk_elements(shape);
  fit_pieces(kernel, op);
  cpu->run = run;
  lk_cpu_split(request, cpu, kernel->count, 0);
  return LK_OK;
}

#endif

lk_cpu_entries LK_OF_BUILD(lk_gelu_entries) = {
#ifdef __AVX512F__
    {&lk_op_gelu, prepare, sizeof(gelu), 0},
    {&lk_op_gelu_grad, prepare, sizeof(gelu), 0},
    {&lk_op_gelu_tanh, prepare, sizeof(gelu), 0},
    {&lk_op_gelu_tanh_grad, prepare, sizeof(gelu), 0},
#endif
    {0},
};

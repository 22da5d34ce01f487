/* What the processor can do. oneDNN decides, so that ONEDNN_MAX_CPU_ISA limits our kernels too. */
#include "ops/cpu/cpu.h"

#include <dnnl.h>

#ifdef __x86_64__

/* The value of each of oneDNN's levels has the bits of the levels below it. */
static bool has(dnnl_cpu_isa_t level) {
  return ((unsigned)dnnl_get_effective_cpu_isa() & (unsigned)level) == (unsigned)level;
}

bool lk_cpu_runs_bf16(void) {
  return has(dnnl_cpu_isa_avx512_core);
}

bool lk_cpu_has_bf16(void) {
  return has(dnnl_cpu_isa_avx512_core_bf16);
}

bool lk_cpu_has_amx(void) {
  return has(dnnl_cpu_isa_avx512_core_amx);
}

const char *lk_cpu_instruction_set(void) {
  if (lk_cpu_has_amx()) return "AMX";
  if (lk_cpu_has_bf16()) return "AVX-512 BF16";
  if (lk_cpu_runs_bf16()) return "AVX-512";
  return has(dnnl_cpu_isa_avx2) ? "AVX2" : "SSE";
}

const lk_vector_build *lk_best_vector_build(void) {
  if (lk_cpu_has_bf16()) return &lk_vector_kernels_avx512bf16;
  if (lk_cpu_runs_bf16()) return &lk_vector_kernels_avx512;
  return has(dnnl_cpu_isa_avx2) ? &lk_vector_kernels_avx2 : &lk_vector_kernels_base;
}

#else

bool lk_cpu_runs_bf16(void) {
  return false;
}

bool lk_cpu_has_bf16(void) {
  return false;
}

bool lk_cpu_has_amx(void) {
  return false;
}

const char *lk_cpu_instruction_set(void) {
  return "128-bit vectors";
}

const lk_vector_build *lk_best_vector_build(void) {
  return &lk_vector_kernels_base;
}

#endif

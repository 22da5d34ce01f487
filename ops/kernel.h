/* The kernel table: how a backend turns a laid-out node into something that it can launch. */
#ifndef LK_OPS_KERNEL_H
#define LK_OPS_KERNEL_H

#include "collectives/comm.h"
#include "runtime/device.h"
#include "runtime/graph.h"

/* A backend's kernel starts with this, and adds what it has prepared. */
typedef struct lk_kernel lk_kernel;
struct lk_kernel {
  /* `operands` holds the address of element 0 of each input and then of each output; NULL for an
   * absent one. It never allocates or compiles, and may return before the work is done. */
  lk_status (*launch)(lk_kernel *, lk_lane, void *const *operands, void *workspace);
  /* Frees the kernel. */
  void (*discard)(lk_kernel *);
  size_t workspace_bytes;
  bool is_slow; /* A fallback, which `inspect` reports. */
};

/* Where one replica runs. */
typedef struct lk_target lk_target;
struct lk_target {
  lk_device device;
  lk_comm *comm;
  /* May be slow. Keeps nothing of the graph. LK_UNSUPPORTED asks for the op to be expanded. */
  lk_status (*prepare)(lk_target *, const lk_graph *, const lk_node *, lk_kernel **out);
};

lk_target lk_cpu_target(int threads, lk_comm *comm);

/* Whether the CPU can compute in bf16 at all, and whether it has instructions for it. */
bool lk_cpu_runs_bf16(void);
bool lk_cpu_has_bf16(void);

/* The instruction set that the CPU's kernels use. */
const char *lk_cpu_instruction_set(void);

#endif

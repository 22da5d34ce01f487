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

/* How a backend's products take a right factor that is packed ahead; see ops/panels.c. */
typedef struct lk_panel_form {
  int width; /* 0 if they take none. */
  int word, depth_multiple;
} lk_panel_form;

/* Rows of a matrix, from the start of a band on, and the panels of the whole matrix that they go
 * into: for products that take it as it is, and transposed. Either may be NULL. */
typedef struct lk_bands {
  lk_type matrix;
  lk_range rows;
  const void *elements; /* Of those rows. */
  void *panels[2];
} lk_bands;

/* Where one replica runs. */
typedef struct lk_target lk_target;
struct lk_target {
  lk_device device;
  lk_comm *comm;
  void *self; /* The backend's own. */
  /* May be slow. Keeps nothing of the graph. LK_UNSUPPORTED asks for the op to be expanded. */
  lk_status (*prepare)(lk_target *, const lk_graph *, const lk_node *, lk_kernel **out);
  /* Waits for all that was launched. It gives up when another replica fails or stays silent. */
  lk_status (*finish)(lk_target *);
  /* Optional. After a failure, ends the launched work that would wait for other replicas. */
  void (*abandon)(lk_target *);
  /* Optional. Frees what the target holds, after its kernels. */
  void (*close)(lk_target *);
  lk_panel_form (*panel_form)(lk_dtype precision); /* Optional. */
  /* Optional, and only on the host. With it the optimizer keeps some weights packed. */
  void (*pack_bands)(const lk_bands *);
  /* A chunk of logits goes over the projection's weights and their gradient again, and needs this
   * many rows to hide that: more, where products are faster for the same memory. */
  int64_t chunk_rows;
  int64_t class_multiple; /* Its fast products need rows of logits padded to this; or 0. */
  bool has_side_lane;
  size_t workspace_limit; /* A plan that would take more recomputes values. 0 sets none. */
  size_t large_workspace; /* The same, but only for batch norm's outputs. */
};

/* Operands are numbered through the inputs and then the outputs. */
static inline const lk_value_info *lk_operand_of(const lk_graph *graph, const lk_node *node,
                                                 int operand) {
  bool is_input = operand < node->input_count;
  return lk_info(graph,
                 is_input ? node->inputs[operand] : node->outputs[operand - node->input_count]);
}

/* Whether kernels may take it for granted that an operand is not in a low precision. */
static inline bool lk_needs_fp32(const lk_node *node, int operand) {
  if (operand < node->input_count) return lk_mask_has(node->op->full_inputs, operand);
  return lk_mask_has(node->op->full_outputs, operand - node->input_count);
}

/* The kernel of an LK_COLLECTIVE node. */
lk_status lk_prepare_exchange(lk_comm *comm, const lk_graph *graph, const lk_node *node,
                              lk_kernel **out);

lk_target lk_cpu_target(int threads, lk_comm *comm);

/* For fp32 operands, at least. */
bool lk_cpu_has_kernel(const lk_op_def *op);

/* Whether the CPU can compute in bf16 at all, and whether it has instructions for it. */
bool lk_cpu_runs_bf16(void);
bool lk_cpu_has_bf16(void);
bool lk_cpu_has_amx(void);

/* The instruction set that the CPU's kernels use. */
const char *lk_cpu_instruction_set(void);

#endif

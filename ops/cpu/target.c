/* The CPU's kernel table: finding a node's kernel, and launching it on the replica's threads. */
#include "ops/cpu/cpu.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Waking a thread costs about as much as this many elements. */
enum { MIN_ELEMENTS_PER_PART = 1 << 14 };

/* Repeating batch norms saves a ResNet a sixth of its activations, for under 1% of its step. */
enum { LARGE_WORKSPACE = 256 << 20 };

enum { CHUNK_ROWS = 512, CHUNK_ROWS_WITH_AMX = 2048 };

const lk_value_info *lk_operand_info(const lk_cpu_request *request, int operand) {
  return lk_operand_of(request->graph, request->node, operand);
}

void lk_cpu_split(const lk_cpu_request *request, lk_cpu_kernel *kernel, size_t elements,
                  size_t part_bytes) {
  size_t parts = LK_MIN(elements / MIN_ELEMENTS_PER_PART, (size_t)request->target->device.threads);
  kernel->parts = (int)LK_MAX(parts, 1);
  kernel->part_bytes = lk_round_up(part_bytes, LK_ALIGNMENT);
  kernel->base.workspace_bytes = kernel->part_bytes * (size_t)kernel->parts;
}

void lk_start_from_addend(const void *addend, void *out, size_t bytes) {
  if (addend && addend != out) memcpy(out, addend, bytes);
}

static lk_status run_parts(const lk_cpu_call *whole, lk_status (*run)(const lk_cpu_call *)) {
  const lk_cpu_kernel *kernel = whole->kernel;
  if (kernel->parts == 1) return run(whole);
  lk_status status = LK_OK;
  char message[LK_MESSAGE_BYTES];
#pragma omp parallel for num_threads(kernel->parts) schedule(static, 1)
  for (int part = 0; part < kernel->parts; part++) {
    lk_cpu_call call = *whole;
    call.part = part;
    lk_status own = run(&call);
    if (own == LK_OK) continue;
#pragma omp critical(lk_part_failure)
    {
      status = own;
      snprintf(message, sizeof message, "%s", lk_error_message());
    }
  }
  return status == LK_OK ? LK_OK : lk_fail(status, "%s", message);
}

static lk_status launch(lk_kernel *base, lk_lane lane, void *const *operands, void *workspace) {
  const lk_cpu_kernel *kernel = (const lk_cpu_kernel *)base;
  lk_cpu_call call = {kernel, operands, workspace, 0};
  if (kernel->begin) LK_TRY(kernel->begin(&call));
  if (kernel->run) LK_TRY(run_parts(&call, kernel->run));
  if (kernel->run_next) LK_TRY(run_parts(&call, kernel->run_next));
  if (kernel->finish) kernel->finish(&call);
  return LK_OK;
}

static void discard(lk_kernel *base) {
  lk_cpu_kernel *kernel = (lk_cpu_kernel *)base;
  if (kernel->release) kernel->release(kernel);
  free(kernel);
}

static const lk_cpu_entry *entry_for(const lk_cpu_entry *file, const lk_op_def *op) {
  for (const lk_cpu_entry *entry = file; entry->prepare; entry++)
    if (entry->op == op || (!entry->op && op->traits & LK_POINTWISE)) return entry;
  return NULL;
}

static bool any_has(const lk_cpu_entry *const *files, const lk_op_def *op) {
  for (; *files; files++)
    if (entry_for(*files, op)) return true;
  return false;
}

static const lk_cpu_entry *const portable[] = {lk_gemm_entries, lk_conv_entries, lk_lookup_entries,
                                               NULL};

bool lk_cpu_has_kernel(const lk_op_def *op) {
  return any_has(lk_best_vector_build()->files, op) || any_has(portable, op);
}

static bool operands_suit(const lk_cpu_request *request, const lk_cpu_entry *entry) {
  const lk_node *node = request->node;
  for (int i = 0; i < node->input_count + node->output_count; i++) {
    const lk_type *type = &lk_operand_info(request, i)->type;
    bool is_input = i < node->input_count;
    if (type->dtype == LK_F16 || (type->dtype == LK_BF16 && lk_needs_fp32(node, i))) return false;
    if (type->dtype == LK_F64 && !lk_mask_has(entry->f64_operands, i)) return false;
    if (is_input && lk_elements(&type->shape) == 0) return false;
  }
  return true;
}

static lk_status prepare_entry(const lk_cpu_request *request, const lk_cpu_entry *entry,
                               lk_kernel **out) {
  const lk_node *node = request->node;
  lk_cpu_kernel *kernel = lk_calloc(1, entry->size);
  LK_ALLOCATED(kernel);
  *kernel = (lk_cpu_kernel){
      .base = {.launch = launch, .discard = discard}, .parts = 1, .attrs = node->attrs};
  kernel->attrs.data = NULL;
  for (int i = 0; i < LK_MIN(node->input_count + node->output_count, LK_MAX_OPERANDS); i++)
    kernel->is_bf16[i] = lk_operand_info(request, i)->type.dtype == LK_BF16;
  lk_status status = entry->prepare(request, kernel);
  if (status != LK_OK) {
    discard(&kernel->base);
    return status;
  }
  *out = &kernel->base;
  return LK_OK;
}

/* Takes the first of the files' entries that accepts the node. */
static lk_status prepare_first(const lk_cpu_request *request, const lk_cpu_entry *const *files,
                               lk_kernel **out) {
  lk_status status = lk_no_kernel();
  for (; status == LK_UNSUPPORTED && *files; files++) {
    const lk_cpu_entry *entry = entry_for(*files, request->node->op);
    if (entry && operands_suit(request, entry)) status = prepare_entry(request, entry, out);
  }
  return status;
}

static lk_status prepare(lk_target *target, const lk_graph *graph, const lk_node *node,
                         lk_kernel **out) {
  *out = NULL;
  if (node->op->traits & LK_COLLECTIVE) return lk_prepare_exchange(target->comm, graph, node, out);
  lk_cpu_request request = {target, graph, node};
  lk_status status = prepare_first(&request, lk_best_vector_build()->files, out);
  if (status == LK_UNSUPPORTED) status = prepare_first(&request, portable, out);
  const lk_cpu_entry *entry = entry_for(lk_integer_entries, node->op);
  if (status == LK_UNSUPPORTED && entry) status = prepare_entry(&request, entry, out);
  if (status != LK_UNSUPPORTED || !node->op->reference) return status;
  return prepare_entry(&request, &lk_fallback_entry, out);
}

static lk_status already_finished(lk_target *target) {
  return LK_OK;
}

lk_target lk_cpu_target(int threads, lk_comm *comm) {
  return (lk_target){.device = lk_cpu_device(threads),
                     .comm = comm,
                     .prepare = prepare,
                     .finish = already_finished,
                     .panel_form = lk_best_vector_build()->panel_form,
                     .pack_bands = lk_best_vector_build()->pack_bands,
                     .chunk_rows = lk_cpu_has_amx() ? CHUNK_ROWS_WITH_AMX : CHUNK_ROWS,
                     .large_workspace = LARGE_WORKSPACE};
}

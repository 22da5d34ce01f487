/* Runs a reference kernel on laid-out operands, through row-major copies of them. */
#include "ops/cpu/cpu.h"

#include <string.h>

typedef struct operand {
  lk_view view, dense;
  size_t place; /* Of its copy, in the workspace. */
} operand;

typedef struct fallback {
  lk_cpu_kernel cpu;
  lk_arena arena;
  lk_node node;
  lk_tensor *tensors;
  operand *operands;
} fallback;

static lk_status run(const lk_cpu_call *call) {
  const fallback *kernel = (const fallback *)call->kernel;
  const lk_node *node = &kernel->node;
  int count = node->input_count + node->output_count;
  for (int i = 0; i < count; i++) {
    lk_tensor *copy = &kernel->tensors[i];
    const operand *own = &kernel->operands[i];
    if (copy->type.dtype == LK_NO_DTYPE) continue;
    copy->data = call->workspace + own->place;
    if (i < node->input_count) {
      lk_copy_strided(&copy->type, copy->data, &own->dense, call->operands[i], &own->view);
    } else {
      memset(copy->data, 0, lk_type_bytes(&copy->type));
    }
  }
  LK_TRY(node->op->reference(node, kernel->tensors, kernel->tensors + node->input_count));
  for (int i = 0; i < count; i++) {
    const lk_tensor *copy = &kernel->tensors[i];
    const operand *own = &kernel->operands[i];
    if (copy->data && (i >= node->input_count || lk_mask_has(node->op->written_inputs, i)))
      lk_copy_strided(&copy->type, call->operands[i], &own->view, copy->data, &own->dense);
  }
  return LK_OK;
}

static void release(lk_cpu_kernel *cpu) {
  lk_arena_free(&((fallback *)cpu)->arena);
}

static lk_status prepare(const lk_cpu_request *request, lk_cpu_kernel *cpu) {
  fallback *kernel = (fallback *)cpu;
  const lk_node *node = request->node;
  size_t count = (size_t)node->input_count + (size_t)node->output_count;
  cpu->begin = run;
  cpu->release = release;
  cpu->base.is_slow = !(node->op->traits & LK_BRIEF);
  kernel->node = *node;
  kernel->node.name = NULL;
  kernel->node.outputs = NULL;
  kernel->node.inputs =
      lk_arena_copy(&kernel->arena, node->inputs, (size_t)node->input_count * sizeof(lk_value));
  kernel->node.attrs.data = lk_arena_copy(&kernel->arena, node->attrs.data, node->attrs.bytes);
  kernel->tensors = lk_arena_alloc(&kernel->arena, count, sizeof(lk_tensor));
  kernel->operands = lk_arena_alloc(&kernel->arena, count, sizeof(operand));
  LK_ALLOCATED(kernel->node.inputs && kernel->node.attrs.data && kernel->tensors &&
               kernel->operands);

  for (size_t i = 0; i < count; i++) {
    const lk_value_info *info = lk_operand_info(request, (int)i);
    kernel->tensors[i].type = info->type;
    kernel->operands[i] =
        (operand){info->view, lk_dense_view(&info->type.shape, NULL), cpu->base.workspace_bytes};
    kernel->operands[i].view.offset = 0;
    cpu->base.workspace_bytes += lk_round_up(LK_MAX(lk_type_bytes(&info->type), 1), LK_ALIGNMENT);
  }
  return LK_OK;
}

const lk_cpu_entry lk_fallback_entry = {.prepare = prepare, .size = sizeof(fallback)};

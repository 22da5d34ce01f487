#include "ops/cpu/onednn/primitive.h"

#include <dnnl_debug.h>
#include <omp.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

struct lk_primitive_caller {
  dnnl_stream_t stream;
  dnnl_exec_arg_t arguments[LK_PRIMITIVE_ARGUMENTS + 1]; /* The scratchpad comes last. */
};

/* One engine serves the process, so that replicas share oneDNN's cache of compiled kernels. */
static dnnl_engine_t engine;

static void create_engine(void) {
  if (dnnl_engine_create(&engine, dnnl_cpu, 0) != dnnl_success) engine = NULL;
}

lk_status lk_dnnl_check(dnnl_status_t code, const char *call) {
  if (code == dnnl_success) return LK_OK;
  lk_status status = code == dnnl_out_of_memory ? LK_NO_MEMORY : LK_FAILED;
  if (code == dnnl_unimplemented) status = LK_UNSUPPORTED;
  return lk_fail(status, "%.*s: %s", (int)strcspn(call, "("), call, dnnl_status2str(code));
}

static lk_status append_post_ops(lk_draft *draft, dnnl_post_ops_t post_ops, bool adds) {
  if (adds) LK_DNNL(dnnl_post_ops_append_sum(post_ops, 1.0F, 0, dnnl_data_type_undef));
  LK_DNNL(dnnl_primitive_attr_set_post_ops(draft->attr, post_ops));
  return LK_OK;
}

static lk_status create_attr(lk_draft *draft, bool adds) {
  if (!draft->engine) return lk_fail(LK_FAILED, "oneDNN has no CPU engine");
  LK_DNNL(dnnl_primitive_attr_create(&draft->attr));
  LK_DNNL(dnnl_primitive_attr_set_scratchpad_mode(draft->attr, dnnl_scratchpad_mode_user));
  dnnl_post_ops_t post_ops = NULL;
  LK_DNNL(dnnl_post_ops_create(&post_ops));
  lk_status status = append_post_ops(draft, post_ops, adds);
  dnnl_post_ops_destroy(post_ops);
  return status;
}

void lk_draft_begin(lk_draft *draft, int threads, bool adds) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, create_engine);
  *draft = (lk_draft){.engine = engine, .threads = threads, .outer_threads = omp_get_max_threads()};
  omp_set_num_threads(threads);
  draft->status = create_attr(draft, adds);
}

void lk_draft_end(lk_draft *draft) {
  for (int i = 0; i < draft->layout_count; i++)
    dnnl_memory_desc_destroy(draft->layouts[i]);
  dnnl_primitive_desc_destroy(draft->descriptor);
  dnnl_primitive_desc_destroy(draft->hint);
  dnnl_primitive_attr_destroy(draft->attr);
  omp_set_num_threads(draft->outer_threads);
}

dnnl_memory_desc_t lk_draft_layout(lk_draft *draft, lk_dtype dtype, const lk_shape *shape,
                                   const int64_t *strides) {
  if (draft->status != LK_OK) return NULL;
  dnnl_dims_t dims = {0};
  dnnl_dims_t steps = {0};
  for (int axis = 0; axis < shape->rank; axis++) {
    dims[axis] = shape->dims[axis];
    steps[axis] = strides ? strides[axis] : 0;
  }
  dnnl_data_type_t type = dtype == LK_BF16 ? dnnl_bf16 : dnnl_f32;
  dnnl_memory_desc_t layout = NULL;
  dnnl_status_t code =
      strides
          ? dnnl_memory_desc_create_with_strides(&layout, shape->rank, dims, type, steps)
          : dnnl_memory_desc_create_with_tag(&layout, shape->rank, dims, type, dnnl_format_tag_any);
  draft->status = lk_dnnl_check(code, "dnnl_memory_desc_create");
  if (draft->status == LK_OK) draft->layouts[draft->layout_count++] = layout;
  return layout;
}

static lk_status create_caller(struct lk_primitive_caller *caller, const lk_draft *draft, int count,
                               const int *ids) {
  LK_DNNL(dnnl_stream_create(&caller->stream, draft->engine, dnnl_stream_in_order));
  for (int i = 0; i <= count; i++) {
    dnnl_exec_arg_t *argument = &caller->arguments[i];
    argument->arg = i < count ? ids[i] : DNNL_ARG_SCRATCHPAD;
    const_dnnl_memory_desc_t layout =
        dnnl_primitive_desc_query_md(draft->descriptor, dnnl_query_exec_arg_md, argument->arg);
    LK_DNNL(dnnl_memory_create(&argument->memory, layout, draft->engine, DNNL_MEMORY_NONE));
  }
  return LK_OK;
}

lk_status lk_primitive_create(lk_primitive *primitive, const lk_draft *draft, int argument_count,
                              const int *argument_ids, int callers) {
  *primitive = (lk_primitive){.threads = draft->threads, .argument_count = argument_count};
  primitive->callers = lk_calloc((size_t)callers, sizeof *primitive->callers);
  LK_ALLOCATED(primitive->callers);
  primitive->caller_count = callers;
  LK_DNNL(dnnl_primitive_create(&primitive->handle, draft->descriptor));
  for (int i = 0; i < callers; i++)
    LK_TRY(create_caller(&primitive->callers[i], draft, argument_count, argument_ids));

  const_dnnl_memory_desc_t scratch =
      dnnl_primitive_desc_query_md(draft->descriptor, dnnl_query_scratchpad_md, 0);
  primitive->scratch_bytes = lk_round_up(dnnl_memory_desc_get_size(scratch), LK_ALIGNMENT);
  const char *name = NULL;
  LK_DNNL(dnnl_primitive_desc_query(draft->descriptor, dnnl_query_impl_info_str, 0, (void *)&name));
  primitive->is_reference = strncmp(name, "ref", strlen("ref")) == 0;
  return LK_OK;
}

void lk_primitive_destroy(lk_primitive *primitive) {
  for (int i = 0; i < primitive->caller_count; i++) {
    for (int k = 0; k <= primitive->argument_count; k++)
      dnnl_memory_destroy(primitive->callers[i].arguments[k].memory);
    dnnl_stream_destroy(primitive->callers[i].stream);
  }
  free(primitive->callers);
  dnnl_primitive_destroy(primitive->handle);
  *primitive = (lk_primitive){0};
}

lk_status lk_primitive_run(const lk_primitive *primitive, int caller, void *const *data,
                           void *scratch) {
  const struct lk_primitive_caller *own = &primitive->callers[caller];
  int count = primitive->argument_count;
  for (int i = 0; i <= count; i++)
    LK_DNNL(dnnl_memory_set_data_handle(own->arguments[i].memory, i < count ? data[i] : scratch));
  int outer_threads = omp_get_max_threads();
  omp_set_num_threads(primitive->threads);
  dnnl_status_t code =
      dnnl_primitive_execute(primitive->handle, own->stream, count + 1, own->arguments);
  omp_set_num_threads(outer_threads);
  return lk_dnnl_check(code, "dnnl_primitive_execute");
}

/* gather, scatter_add, add_rows, clear_rows and link_indices. */
#include "ops/cuda/cuda.h"

/* A launch with a thread per vector of the rows. */
static lk_launch over_rows(const lk_cuda_request *request, const char *function,
                           lk_cuda_tensor table, lk_cuda_tensor rows) {
  lk_cuda_tensor indices = lk_cuda_operand(request, 1);
  lk_lookup lookup = lk_lookup_of(request->node, &table.type.shape, &indices.type);
  lk_launch launch = {.file = "lookup",
                      .function = function,
                      .width = lk_cuda_width(lookup.width, LK_TENSORS(table, rows))};
  launch.blocks = lk_blocks_for(lookup.rows * lookup.width / (size_t)launch.width);
  launch.arguments.lookup = (lk_lookup_arguments){
      .tables = (int64_t)lk_span(&table.type.shape, 0, request->node->attrs.axis),
      .dim = (int64_t)lookup.dim,
      .width = (int64_t)lookup.width,
      .index_count = (int64_t)lookup.index_count,
      .is_batched = lookup.is_batched};
  return launch;
}

lk_status lk_cuda_gather(const lk_cuda_request *request) {
  enum { TABLE, INDICES, ROWS, OPERANDS };
  lk_cuda_tensor all[OPERANDS];
  lk_cuda_operands(request, OPERANDS, all);
  lk_launch launch = over_rows(request, "gather", all[TABLE], all[ROWS]);
  return lk_cuda_launch(request, &launch, OPERANDS, all);
}

/* The keys of all the indices, in order, and then padding. */
static lk_status sort_keys(const lk_cuda_request *request, lk_lookup_arguments lookup,
                           lk_cuda_tensor indices, lk_cuda_tensor *out) {
  int64_t tables = lookup.is_batched ? lookup.tables : 1;
  if (tables * lookup.dim >= INT32_MAX || tables * lookup.index_count > INT32_MAX)
    return lk_no_cuda_kernel();
  int64_t count = LK_SORT_TILE;
  while (count < tables * lookup.index_count)
    count *= 2;
  lk_cuda_tensor keys = *out = lk_cuda_scratch(request, LK_I64, LK_SHAPE(count), NULL);
  lk_launch launch = {.file = "lookup",
                      .function = "make_keys",
                      .width = 1,
                      .blocks = lk_blocks_for((size_t)count),
                      .arguments.lookup = lookup};
  LK_TRY(lk_cuda_launch(request, &launch, LK_TENSORS(indices, keys)));
  lk_lookup_arguments *stage = &launch.arguments.lookup;
  for (stage->run = LK_SORT_TILE; stage->run <= count; stage->run *= 2) {
    launch.function = "sort_across_tiles";
    launch.blocks = lk_blocks_for((size_t)count / 2);
    for (stage->stride = stage->run / 2; stage->stride >= LK_SORT_TILE; stage->stride /= 2)
      LK_TRY(lk_cuda_launch(request, &launch, 1, &keys));
    launch.function = "sort_within_tiles";
    launch.blocks = (size_t)count / LK_SORT_TILE;
    LK_TRY(lk_cuda_launch(request, &launch, 1, &keys));
  }
  return LK_OK;
}

/* `launch` is over the rows. */
static lk_status add_sorted_rows(const lk_cuda_request *request, const lk_launch *launch,
                                 lk_cuda_tensor rows, lk_cuda_tensor keys, lk_cuda_tensor table) {
  const lk_lookup_arguments *lookup = &launch->arguments.lookup;
  lk_shape shape = LK_SHAPE(lookup->tables, (lookup->index_count - 1) / LK_STRETCH, lookup->width);
  lk_cuda_tensor carried = lk_cuda_scratch(request, LK_F32, shape, NULL);
  lk_launch stretches = *launch;
  stretches.function = "add_stretches";
  stretches.blocks = lk_blocks_for(lk_elements(&shape) / (size_t)launch->width);
  LK_TRY(lk_cuda_launch(request, &stretches, LK_TENSORS(rows, keys, carried)));
  return lk_cuda_launch(request, launch, LK_TENSORS(rows, keys, carried, table));
}

lk_status lk_cuda_scatter_add(const lk_cuda_request *request) {
  enum { ROWS, INDICES, ADDEND, TABLE, OPERANDS };
  lk_cuda_tensor all[OPERANDS];
  lk_cuda_operands(request, OPERANDS, all);
  lk_launch launch = over_rows(request, "add_rows", all[TABLE], all[ROWS]);
  lk_lookup_arguments *lookup = &launch.arguments.lookup;
  lk_cuda_tensor keys;
  LK_TRY(sort_keys(request, *lookup, all[INDICES], &keys));
  /* Tables with indices of their own are sorted and summed as one long table. */
  if (lookup->is_batched)
    *lookup = (lk_lookup_arguments){1, lookup->tables * lookup->dim, lookup->width,
                                    lookup->tables * lookup->index_count};
  LK_TRY(lk_cuda_start_from(request, all[ADDEND], all[TABLE]));
  return add_sorted_rows(request, &launch, all[ROWS], keys, all[TABLE]);
}

/* A GPU is a group of one, and so always takes the whole table. */
lk_status lk_cuda_table_rows(const lk_cuda_request *request) {
  enum { TABLE, INDICES, ROWS };
  const lk_node *node = request->node;
  lk_cuda_tensor table = lk_cuda_operand(request, TABLE);
  if (node->attrs.start != 0 || node->attrs.end != table.type.shape.dims[0])
    return lk_no_cuda_kernel();
  if (node->op == &lk_op_clear_rows) return lk_cuda_start_from(request, LK_NO_TENSOR, table);
  lk_cuda_tensor rows = lk_cuda_operand(request, ROWS);
  lk_launch launch = over_rows(request, "add_rows", table, rows);
  lk_cuda_tensor keys;
  LK_TRY(sort_keys(request, launch.arguments.lookup, lk_cuda_operand(request, INDICES), &keys));
  return add_sorted_rows(request, &launch, rows, keys, table);
}

lk_status lk_cuda_link_indices(const lk_cuda_request *request) {
  enum { INDICES, LAST, PREVIOUS, OPERANDS };
  lk_cuda_tensor all[OPERANDS];
  lk_cuda_operands(request, OPERANDS, all);
  lk_lookup links = lk_links_of(request->node, &all[INDICES].type);
  lk_launch launch = {.file = "lookup",
                      .function = "clear_links",
                      .width = 1,
                      .blocks = lk_blocks_for(links.rows * LK_MAX(links.dim, links.index_count)),
                      .arguments.lookup = {(int64_t)links.rows, (int64_t)links.dim, 1,
                                           (int64_t)links.index_count, true}};
  lk_cuda_tensor keys;
  LK_TRY(sort_keys(request, launch.arguments.lookup, all[INDICES], &keys));
  LK_TRY(lk_cuda_launch(request, &launch, LK_TENSORS(all[LAST], all[PREVIOUS])));
  launch.function = "link_keys";
  launch.blocks = lk_blocks_for(links.rows * links.index_count);
  return lk_cuda_launch(request, &launch, LK_TENSORS(keys, all[LAST], all[PREVIOUS]));
}

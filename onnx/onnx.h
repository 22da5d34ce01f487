/* ONNX files. Saving is lk_graph_save(). */
#ifndef LK_ONNX_ONNX_H
#define LK_ONNX_ONNX_H

#include "runtime/file.h"
#include "runtime/graph.h"

/* Lists every op that is not supported in one message. A model that would train wrongly still
 * loads, with its `objection` set. The caller owns `*out`. */
lk_status lk_onnx_load(const char *path, lk_graph **out);

/* The same, but a model that is refused for its ops is still given, to be looked at and not run. */
lk_status lk_onnx_load_to_describe(const char *path, lk_graph **out);

/* lk_onnx_load() for the bytes of `path`. `external` holds all its external data; if it is NULL,
 * that is read from the files beside `path`. */
lk_status lk_onnx_parse(const char *path, lk_mapping file, const lk_mapping *external,
                        lk_graph **out);

/* lk_graph_save(), which moves the weights to PATH.data if they take more than `inline_limit`. */
lk_status lk_onnx_save(const lk_graph *graph, lk_purpose purpose, const char *path,
                       size_t inline_limit);

/* Which of the node's outputs its file names so, or -1. */
int lk_onnx_find_output(const lk_node *node, const char *name, lk_arena *scratch);

#endif

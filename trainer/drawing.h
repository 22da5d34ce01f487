/* Graphs as Graphviz DOT. */
#ifndef LK_TRAINER_DRAWING_H
#define LK_TRAINER_DRAWING_H

#include "runtime/graph.h"

/* Writes one digraph with a cluster for `model` and, unless it is NULL, one for `step`, which is
 * laid out. The text depends on the graphs alone. `path` may be a pipe. */
lk_status lk_draw_graphs(const lk_graph *model, const lk_graph *step, const char *path);

#endif

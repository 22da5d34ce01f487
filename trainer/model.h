/* Adapting models, and telling them apart. Loading one, from a file or a run, is lk_graph_load().
 */
#ifndef LK_TRAINER_MODEL_H
#define LK_TRAINER_MODEL_H

#include "runtime/graph.h"
#include "trainer/settings.h"

/* Points `*graph` at the model that the settings ask to train. If that is a new graph, which
 * borrows from the old, the caller owns it as `*made`. */
lk_status lk_adapt_model(const lk_settings *settings, const lk_graph **graph, lk_graph **made);

/* Of the nodes and the weights' names and shapes. It may change between releases. */
uint64_t lk_hash_structure(const lk_graph *graph);

/* Of the weights' names, shapes and values. Runs store it, so it must never change. */
uint64_t lk_hash_weights(const lk_graph *graph);

/* Sets the graph's `run_settings`. `classes` may be NULL, and is otherwise added to `settings`. */
lk_status lk_attach_run_settings(lk_graph *graph, json_t *settings, json_t *classes);

#endif

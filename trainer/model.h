/* Telling models apart. Loading one, from a file or a run, is lk_graph_load(). */
#ifndef LK_TRAINER_MODEL_H
#define LK_TRAINER_MODEL_H

#include "runtime/graph.h"

/* Of the nodes and the weights' names and shapes. It may change between releases. */
uint64_t lk_hash_structure(const lk_graph *graph);

/* Of the weights' names, shapes and values. Runs store it, so it must never change. */
uint64_t lk_hash_weights(const lk_graph *graph);

#endif

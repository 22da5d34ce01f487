/* The graphs that If, Loop and Scan hold. The schema keeps them as bytes, so they are unpacked one
 * level at a time. A subgraph reads the values around it by name; such *captures* are appended to
 * the inputs of the node that holds it, so that nothing else needs to look inside. */
#ifndef LK_ONNX_SUBGRAPHS_H
#define LK_ONNX_SUBGRAPHS_H

#include "onnx/proto.h"

enum { LK_MAX_NESTING = 8 };

/* Appends the captures of an If, Loop or Scan to its inputs, in `arena`. Other nodes stay as they
 * are. Refuses subgraphs that are malformed or nested too deeply. */
lk_status lk_add_captures(Pb__Node *node, lk_arena *arena);

/* Whether lk_add_captures() changes it. */
bool lk_has_subgraphs(const Pb__Node *node);

/* How many inputs come before the captures. */
size_t lk_own_input_count(const Pb__Node *node);

/* Unpacks the attribute `name`. The graph's own nodes have their captures added. */
lk_status lk_open_subgraph(const Pb__Node *node, const char *name, lk_arena *arena,
                           Pb__Graph **out);

/* Calls `edit` on each subgraph that the node itself holds, and packs it again. */
lk_status lk_edit_own_subgraphs(Pb__Node *node, lk_arena *arena,
                                lk_status (*edit)(Pb__Graph *, void *context), void *context);

#endif

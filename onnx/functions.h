/* Model-local functions. */
#ifndef LK_ONNX_FUNCTIONS_H
#define LK_ONNX_FUNCTIONS_H

#include "onnx/proto.h"

/* Replaces each call in the model's graph, and in its subgraphs, by the function's own nodes.
 * Refuses calls that nest too deeply or unfold beyond the limits of a file. */
lk_status lk_inline_functions(Pb__Model *model, lk_arena *arena);

#endif

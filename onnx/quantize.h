/* Quantization of whole models, built or imported. */
#ifndef LK_ONNX_QUANTIZE_H
#define LK_ONNX_QUANTIZE_H

#include "onnx/draft.h"

/* The first with a scale per channel. */
enum { LK_QUANTIZED_OPSET = 13 };

/* A copy of `model` with quantizers on both operands of each convolution and matrix product that
 * has a weight. It borrows the model's data and names. The caller owns `*out`. */
lk_status lk_quantize_model(const lk_graph *model, int bits, lk_graph **out);

/* A node as the builder made it, also after it has been saved and loaded. */
typedef struct lk_quantizer {
  const lk_op_def *op; /* NULL if the node is no quantizer. */
  int axis, bits;
} lk_quantizer;
lk_status lk_quantizer_of(const lk_node *node, lk_arena *scratch, lk_quantizer *out);

/* ---- export_quantized.c ---- */

/* Fills draft->is_replaced. */
lk_status lk_onnx_find_replaced(lk_onnx_draft *draft);

/* For inference, adds a quantizer as QuantizeLinear and DequantizeLinear, with its limits as they
 * stand. Any other node, and a quantizer that those cannot express, is left to the caller. */
lk_status lk_onnx_freeze_quantizer(lk_onnx_draft *draft, const lk_node *node, bool *is_added);

#endif

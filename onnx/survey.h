/* What an ONNX file says about training it. Exporters mean their files for inference, and by
 * default fold and merge weights in ways that keep the forward pass right and training wrong. */
#ifndef LK_ONNX_SURVEY_H
#define LK_ONNX_SURVEY_H

#include "onnx/proto.h"

#include <jansson.h>

typedef enum lk_initializer_role {
  LK_IS_CONSTANT,
  LK_IS_BUFFER,
  LK_IS_PARAMETER
} lk_initializer_role;

typedef struct lk_survey {
  const Pb__Model *model;
  enum { LK_BY_LIST, LK_BY_DYNAMO, LK_BY_TORCHSCRIPT, LK_BY_GUESS } source;
  json_t *roles; /* By initializer name, where the file says. */
} lk_survey;

/* Free `roles` with json_decref(), even if this fails. */
lk_status lk_survey_model(const Pb__Model *model, lk_survey *out);

lk_initializer_role lk_role_of(const lk_survey *survey, const char *name, const lk_type *type);

/* Whether this Constant node counts as an initializer. */
bool lk_is_weight_in_node(const lk_survey *survey, const Pb__Node *node);

/* Whether this node, whose input is a parameter, stands for another one with equal first values. */
bool lk_is_merged_parameter(const lk_survey *survey, const Pb__Node *node);

/* Sets the imported graph's objection and remarks. */
void lk_judge_export(const lk_survey *survey, lk_graph *graph);

#endif

/* What the optimizer ops read. */
#ifndef LK_OPS_UPDATE_H
#define LK_OPS_UPDATE_H

#include <stdbool.h>
#include <stddef.h>

/* An optimizer op's inputs. Any number of gradients follow, and are summed in their order. */
enum {
  LK_UPDATE_FACTORS,
  LK_UPDATE_SQUARES, /* float64 parts of the squared gradient norm, for clipping; optional. */
  LK_UPDATE_MASTER,
  LK_UPDATE_COPY, /* The weights in the low precision; optional. */
  LK_UPDATE_FIRST_MOMENT,
  LK_UPDATE_SECOND_MOMENT,
  LK_UPDATE_GRADIENTS
};

/* The float64 vector LK_UPDATE_FACTORS, which changes from step to step. */
enum { LK_FACTOR_RATE, LK_FACTOR_STEP, LK_FACTOR_COUNT };

/* An optimizer op's payload. */
typedef struct lk_update_rule {
  double weight_decay, momentum, beta1, beta2, epsilon;
  double clip_norm; /* 0 for none. */
  bool is_adam, nesterov, decoupled_decay;
} lk_update_rule;

/* The constants in one step's formula, with every option folded into a number. */
typedef struct lk_update_terms {
  float clip, coupled_decay, kept_share, rate;
  float beta1, rest1, beta2, rest2, root_correction, epsilon;
  float gradient_share, velocity_share;
} lk_update_terms;

lk_update_terms lk_update_terms_of(const lk_update_rule *rule, const double *factors,
                                   const double *squares, size_t square_count);

#endif

/* What the optimizer ops read. */
#ifndef LK_OPS_SHARED_UPDATE_H
#define LK_OPS_SHARED_UPDATE_H

#include <math.h>
#include <stdbool.h>
#include <stddef.h>

/* An optimizer op's inputs. Any number of gradients follow, and are summed in their order. */
enum {
  LK_UPDATE_FACTORS,
  LK_UPDATE_SQUARES, /* float64 parts of the squared gradient norm, if the rule needs it. */
  LK_UPDATE_MASTER,
  LK_UPDATE_COPY, /* The weights in the low precision; optional. */
  LK_UPDATE_FIRST_MOMENT,
  LK_UPDATE_SECOND_MOMENT,
  LK_UPDATE_GRADIENTS
};

/* The float64 vector LK_UPDATE_FACTORS, which changes from step to step. */
enum { LK_FACTOR_RATE, LK_FACTOR_STEP, LK_FACTOR_LOSS_SCALE, LK_FACTOR_COUNT };

/* An optimizer op's payload. */
typedef struct lk_update_rule {
  double weight_decay, momentum, beta1, beta2, epsilon;
  double clip_norm; /* 0 for none. */
  bool is_adam, nesterov, decoupled_decay;
  bool skips_overflow; /* Changes nothing if the gradient is not finite. */
} lk_update_rule;

static inline bool lk_needs_gradient_norm(const lk_update_rule *rule) {
  return rule->clip_norm > 0 || rule->skips_overflow;
}

/* The constants in one step's formula, with every option folded into a number. */
typedef struct lk_update_terms {
  float clip, coupled_decay, kept_share, rate;
  float beta1, rest1, beta2, rest2, root_correction, epsilon;
  float gradient_share, velocity_share;
  bool skips;
} lk_update_terms;

static inline lk_update_terms lk_update_terms_of(const lk_update_rule *rule, const double *factors,
                                                 const double *squares, size_t square_count) {
  double rate = factors[LK_FACTOR_RATE];
  double total = 0;
  for (size_t i = 0; lk_needs_gradient_norm(rule) && i < square_count; i++)
    total += squares[i];
  double unscale = 1 / factors[LK_FACTOR_LOSS_SCALE];
  double clip = rule->clip_norm > 0 ? rule->clip_norm / (sqrt(total) * unscale + 1e-6) : 1;

  lk_update_terms terms = {0};
  terms.skips = rule->skips_overflow && !isfinite(total);
  terms.clip = (float)(unscale * (clip > 1 ? 1 : clip));
  terms.coupled_decay = (float)(rule->decoupled_decay ? 0 : rule->weight_decay);
  terms.kept_share = (float)(rule->decoupled_decay ? 1 - rate * rule->weight_decay : 1);
  if (!rule->is_adam) {
    terms.rate = (float)rate;
    terms.beta1 = (float)rule->momentum;
    terms.gradient_share = rule->nesterov ? 1 : 0;
    terms.velocity_share = rule->nesterov ? terms.beta1 : 1;
    return terms;
  }
  double step = factors[LK_FACTOR_STEP];
  terms.rate = (float)(rate / (1 - pow(rule->beta1, step)));
  terms.beta1 = (float)rule->beta1;
  terms.rest1 = (float)(1 - rule->beta1);
  terms.beta2 = (float)rule->beta2;
  terms.rest2 = (float)(1 - rule->beta2);
  terms.root_correction = (float)(1 / sqrt(1 - pow(rule->beta2, step)));
  terms.epsilon = (float)rule->epsilon;
  return terms;
}

#endif

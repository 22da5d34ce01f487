/* Small models, and data for them. The image classifiers have batch norm and dropout. */
#ifndef TESTS_SUPPORT_MODELS_H
#define TESTS_SUPPORT_MODELS_H

#include "tests/support/training.h"

typedef lk_value activation(lk_graph *g, lk_value x);

lk_graph *residual_net(activation *activate);
/* Grouped convolutions, with squeeze and excitation. */
lk_graph *se_resnext(activation *activate);
samples labelled_images(int64_t count);

/* With --loss model and SGD, a step lowers w[i] by lr / batch for each time that it sees row i. */
lk_graph *sample_counter(int64_t count);
samples one_hot_samples(int64_t count);

/* Like GPT-2, with the output projection tied to the token embedding. */
typedef struct decoder_size {
  int64_t vocabulary, context, width, heads, depth;
} decoder_size;
lk_graph *decoder(decoder_size size);

/* On ragged tokens, with dropout. The classifier also takes a mean over its padding. */
lk_graph *sequence_classifier(int64_t length);
lk_graph *sequence_tagger(void);
/* The second sequence is empty. */
samples ragged_tokens(int64_t count, int64_t longest, bool labels_each_token);

/* A product with 1 makes a table COMPUTED, which changes no result but keeps its gradient dense. */
typedef enum table_use { LOOKED_UP, COMPUTED, TIED } table_use;
enum { TABLE_ROWS = 8195, TABLE_WIDTH = 33 };
lk_value large_table(lk_graph *g, const char *name, table_use use);
/* Two large tables and a small one. With TIED, the second is also a layer's weights. */
lk_graph *recommender(table_use use);
/* Four ids per sample: some negative, many repeated, and from every part of the tables. */
samples clicks(int64_t count);

/* ---- Layers, whose weights' names start with `name` ---- */

typedef struct convolution {
  int64_t channels, size, stride;
  int groups;
} convolution;

lk_value conv_norm(lk_graph *g, const char *name, lk_value x, convolution layer);
lk_value dense(lk_graph *g, const char *name, lk_value x, int64_t width);
lk_value mean_pixel(lk_graph *g, lk_value x);
lk_value squeeze_and_excite(lk_graph *g, const char *name, lk_value x, int64_t width,
                            activation *activate);

/* Batch norm named `name`, with momentum 0.1 and a scale of 1. */
lk_value add_batch_norm(lk_graph *g, const char *name, lk_value x);

#endif

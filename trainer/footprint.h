/* The memory that a training job would take, worked out by one process that plans as its rank 0. */
#ifndef LK_TRAINER_FOOTPRINT_H
#define LK_TRAINER_FOOTPRINT_H

#include "trainer/engine.h"

/* lk_engine_open() in a world of one, for the job of the settings `ranks` and `hosts`. The engine
 * can plan, and must not reserve or run. */
lk_status lk_engine_open_as_first_rank(lk_engine *engine, lk_world *world, const lk_graph *graph,
                                       const lk_settings *settings);

/* Adds the prediction to `report`. It takes this process as the measure of a rank's, so free the
 * graph first. `data` is what the task was added with, and may be NULL. */
lk_status lk_predict_memory(lk_engine *engine, const lk_task *task, const lk_data *data,
                            bool resumes, json_t *report);

#endif

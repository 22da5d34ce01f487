/* What a run records of its model and data, and how a resume names a change in either. */
#ifndef LK_TRAINER_PROVENANCE_H
#define LK_TRAINER_PROVENANCE_H

#include "trainer/task.h"

/* Adds the model's hashes to a run's description. */
lk_status lk_record_model(json_t *description, const lk_graph *graph);

/* Refuses a graph that the run was not started from. */
lk_status lk_check_model(const char *folder, const json_t *description, const lk_graph *graph);

/* The sources of the data, and the shape and checksum of each array that the task reads. */
lk_status lk_describe_data(const lk_task *task, json_t **out);

/* Refuses data whose description differs from the stored one. */
lk_status lk_check_data(const char *folder, const json_t *stored, const json_t *given);

#endif

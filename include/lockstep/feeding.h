/* Training on a frontend's own batches, and looking into its steps. */
#ifndef LOCKSTEP_FEEDING_H
#define LOCKSTEP_FEEDING_H

#include <lockstep/train.h>

/* lk_trainer_step() for a job with `feeding`. The batch holds arrays like a data set's, which are
 * read in place, and only during the call. Any dim that the model leaves open may differ from the
 * batch before. A batch that does not suit the model gives LK_INVALID and takes no step, and the
 * trainer goes on. Collective.
 *
 * Without the setting "steps" the run has no end, so `total_steps` is 0 and the schedule cannot be
 * cosine or linear; save it with lk_trainer_save(). After a resume, go on from the batch that
 * follows the progress's `step`. */
LK_API LK_MUST_USE lk_status lk_trainer_feed(lk_trainer *trainer, const lk_data *batch);

/* What the last step computed for one of the job's `fetches`. It lasts until the next step.
 *
 * A value with the samples, or their ragged rows, on axis 0 has those of this process, in order:
 * with LK_OWN_SHARES, those that it fed. If the parts of an accumulated batch were padded to
 * different lengths, zeros fill up the shorter. "NAME.grad" is the gradient of the global batch's
 * loss by the parameter NAME, before clipping. Any other value is as the first of this process's
 * replicas with a sample had it. Not collective. */
LK_API LK_MUST_USE lk_status lk_trainer_fetch(const lk_trainer *trainer, const char *name,
                                              lk_array_view *out);

#endif

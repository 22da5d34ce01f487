/* Trains y = scale * batch_norm(w . x) + bias with gradients of its own. From Lockstep it takes
 * only the sum over ranks, batch norm's statistics and checkpoints. Run again, it resumes.
 *
 * usage: [mpirun -np N] own_autograd FOLDER */
#include <lockstep/lockstep.h>
#include <math.h>
#include <stdio.h>

enum { BATCH = 15, STEPS_PER_LAUNCH = 40 };

typedef struct model {
  float w[2], scale, bias, running_mean, running_var;
} model;

/* Ranks may have uneven shares of the batch, or none. */
static bool take_step(const lk_world *world, lk_reducer *reducer, model *m, float *loss) {
  int first = BATCH * lk_world_rank(world) / lk_world_size(world);
  int count = BATCH * (lk_world_rank(world) + 1) / lk_world_size(world) - first;
  float x[BATCH][2];
  float h[BATCH] = {0};
  for (int i = 0; i < count; i++) {
    x[i][0] = sinf((float)(first + i));
    x[i][1] = cosf((float)(first + i));
    h[i] = m->w[0] * x[i][0] + m->w[1] * x[i][1];
  }
  float mean = 0;
  float inverse = 0;
  lk_norm_input input = {h, .outer = (size_t)count, .channels = 1, .inner = 1};
  lk_norm_statistics norm = {0.1, 1e-5, &m->running_mean, &m->running_var, &mean, &inverse, 0};
  if (lk_sync_norm_forward(reducer, &input, &norm)) return true;

  float dy[BATCH] = {0};
  *loss = 0;
  for (int i = 0; i < count; i++) {
    float error = m->scale * (h[i] - mean) * inverse + m->bias - (1 + x[i][0] - x[i][1]);
    *loss += error * error / BATCH;
    dy[i] = 2 * error / BATCH;
  }
  float dscale = 0;
  float dbias = 0;
  if (lk_sync_norm_backward(reducer, &input, &norm, dy, &dscale, &dbias)) return true;

  float dw[2] = {0, 0};
  for (int i = 0; i < count; i++) {
    float shared = (dbias + (h[i] - mean) * inverse * dscale) * (float)norm.inverse_count;
    for (int k = 0; k < 2; k++)
      dw[k] += m->scale * inverse * (dy[i] - shared) * x[i][k];
  }
  if (lk_reducer_sum(reducer, 2, (lk_float_array[]){{dw, 2}, {loss, 1}}, 1)) return true;

  const float rate = 0.05F;
  for (int k = 0; k < 2; k++)
    m->w[k] -= rate * dw[k];
  m->scale -= rate * dscale;
  m->bias -= rate * dbias;
  return false;
}

int main(int argc, char **argv) {
  if (argc != 2) return 2;
  model m = {.w = {1, 0.5F}, .scale = 1, .running_var = 1};
  const lk_named_array arrays[] = {{"w", LK_F32, LK_SHAPE(2), m.w},
                                   {"scale", LK_F32, LK_SHAPE(1), &m.scale},
                                   {"bias", LK_F32, LK_SHAPE(1), &m.bias},
                                   {"running_mean", LK_F32, LK_SHAPE(1), &m.running_mean},
                                   {"running_var", LK_F32, LK_SHAPE(1), &m.running_var}};
  const int count = sizeof arrays / sizeof *arrays;
  lk_world *world = NULL;
  lk_reducer *reducer = NULL;
  lk_store *store = NULL;
  int64_t step = 0;
  float loss = 0;
  bool failed = lk_world_create(&world) || lk_reducer_create(world, 0, &reducer) ||
                lk_store_open(world, argv[1], 2, &store) ||
                lk_store_restore(store, count, arrays, &step);
  for (int i = 0; !failed && i < STEPS_PER_LAUNCH; i++, step++)
    failed = take_step(world, reducer, &m, &loss);
  failed = failed || lk_store_save(store, step, count, arrays);
  if (failed) fprintf(stderr, "%s\n", lk_error_message());
  if (!failed && lk_world_rank(world) == 0) printf("step %d, loss %.4f\n", (int)step, loss);
  lk_store_close(store);
  lk_reducer_destroy(reducer);
  lk_world_destroy(world);
  return failed;
}

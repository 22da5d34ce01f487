#include "runtime/pulse.h"

#include <pthread.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <time.h>

enum { CACHE_LINE = 128 };

/* Only its thread writes it. A reader may see one activity's kind with the next one's name. */
typedef struct pulse {
  alignas(CACHE_LINE) atomic_bool is_taken;
  _Atomic clockid_t clock;
  _Atomic lk_doing doing;
  _Atomic(const char *) what;
  _Atomic uint64_t beats;
} pulse;

/* The slots are static, so that a reader needs no care for threads that end. */
static pulse pulses[LK_MAX_PULSES];
static atomic_int pulses_ever_used;
static _Thread_local pulse *own;
static _Thread_local pulse unwatched;
static pthread_key_t thread_end;
static pthread_once_t once = PTHREAD_ONCE_INIT;

static void vacate(void *slot) {
  pulse *self = slot;
  own = &unwatched;
  self->doing = LK_RESTING;
  self->is_taken = false;
}

static void create_key(void) {
  pthread_key_create(&thread_end, vacate);
}

static pulse *take_slot(void) {
  clockid_t clock = 0;
  pthread_once(&once, create_key);
  pthread_getcpuclockid(pthread_self(), &clock);
  for (int index = 0; index < LK_MAX_PULSES; index++) {
    if (atomic_exchange(&pulses[index].is_taken, true)) continue;
    pulses[index].clock = clock;
    pthread_setspecific(thread_end, &pulses[index]);
    int used = pulses_ever_used;
    while (used <= index && !atomic_compare_exchange_weak(&pulses_ever_used, &used, index + 1))
      continue;
    return &pulses[index];
  }
  return &unwatched;
}

static pulse *own_pulse(void) {
  if (!own) own = take_slot();
  return own;
}

static void beat(pulse *self) {
  uint64_t beats = atomic_load_explicit(&self->beats, memory_order_relaxed);
  atomic_store_explicit(&self->beats, beats + 1, memory_order_relaxed);
}

static void change(pulse *self, lk_activity activity) {
  atomic_store_explicit(&self->what, activity.what, memory_order_relaxed);
  atomic_store_explicit(&self->doing, activity.doing, memory_order_release);
  beat(self);
}

lk_activity lk_begin_activity(lk_doing doing, const char *what) {
  pulse *self = own_pulse();
  lk_activity before = {self->doing, self->what};
  if (doing == LK_CALLING && before.doing == LK_PREPARING) doing = LK_PREPARING;
  if (before.doing != LK_WAITING) change(self, (lk_activity){doing, what});
  return before;
}

void lk_end_activity(lk_activity before) {
  if (before.doing != LK_WAITING) change(own_pulse(), before);
}

void lk_pulse(void) {
  beat(own_pulse());
}

bool lk_read_pulse(int index, lk_pulse_reading *out) {
  if (index >= pulses_ever_used) return false;
  const pulse *self = &pulses[index];
  out->activity.doing = self->doing;
  out->activity.what = self->what;
  out->beats = self->beats;
  struct timespec used = {0};
  if (out->activity.doing == LK_WORKING) clock_gettime(self->clock, &used);
  out->processor_seconds = (double)used.tv_sec + 1e-9 * (double)used.tv_nsec;
  return true;
}

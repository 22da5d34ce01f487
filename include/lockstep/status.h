/* Errors and notices. The library never prints, exits or aborts. */
#ifndef LOCKSTEP_STATUS_H
#define LOCKSTEP_STATUS_H

#ifdef __cplusplus
#define LK_API extern "C" __attribute__((visibility("default")))
#else
#define LK_API __attribute__((visibility("default")))
#endif
#define LK_MUST_USE __attribute__((warn_unused_result))

typedef enum lk_status {
  LK_OK = 0,
  LK_INVALID,     /* Wrong usage or bad input. */
  LK_UNSUPPORTED, /* Sound input that this build or machine cannot run. */
  LK_NO_MEMORY,
  LK_IO,          /* A file could not be written. */
  LK_TIMEOUT,     /* Another rank stayed silent for too long. */
  LK_PEER_FAILED, /* Another rank failed, and the message is its own. */
  LK_DIVERGED,    /* The loss or the weights stopped being finite. */
  LK_FAILED,      /* A library, or one of our own invariants, failed. */
  LK_STOPPED      /* Stopped on request, after saving. */
} lk_status;

/* The calling thread's last error. It stays valid until that thread's next call. */
LK_API const char *lk_error_message(void);

/* Sets that message and returns `status`, so that lk_world_agree() can pass on a frontend's error.
 */
LK_API __attribute__((format(printf, 2, 3))) lk_status lk_error(lk_status status,
                                                                const char *format, ...);

/* Receives what a user should know but that is no error, such as a skipped checkpoint. Every
 * process gets its own notices. Set it before any other call; by default they are dropped. */
typedef void lk_notice_handler(const char *message, void *context);
LK_API void lk_set_notice_handler(lk_notice_handler *handler, void *context);

LK_API const char *lk_version(void);

#endif

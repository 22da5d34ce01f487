#include "runtime/base.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

static _Thread_local char message[LK_MESSAGE_BYTES];
static lk_notice_handler *notice_handler;
static void *notice_context;

const char *lk_version(void) {
  return LK_VERSION;
}

const char *lk_error_message(void) {
  return message;
}

lk_status lk_error(lk_status status, const char *format, ...) {
  char next[LK_MESSAGE_BYTES];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(next, sizeof next, format, arguments);
  va_end(arguments);
  memcpy(message, next, strlen(next) + 1);
  return status;
}

lk_status lk_context(lk_status status, const char *format, ...) {
  if (status == LK_OK) return LK_OK;
  char context[LK_MESSAGE_BYTES / 4];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(context, sizeof context, format, arguments);
  va_end(arguments);
  return lk_fail(status, "%s: %s", context, message);
}

void lk_set_notice_handler(lk_notice_handler *handler, void *context) {
  notice_handler = handler;
  notice_context = context;
}

void lk_notice(const char *format, ...) {
  if (!notice_handler) return;
  char notice[LK_MESSAGE_BYTES];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(notice, sizeof notice, format, arguments);
  va_end(arguments);
  notice_handler(notice, notice_context);
}

void lk_text_add(lk_text *text, const char *separator, const char *format, ...) {
  char item[sizeof text->text];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(item, sizeof item, format, arguments);
  va_end(arguments);

  size_t room = sizeof text->text - text->length;
  int wanted =
      snprintf(text->text + text->length, room, "%s%s", text->length ? separator : "", item);
  text->length += LK_MIN((size_t)wanted, room - 1);
  if ((size_t)wanted >= room) memcpy(text->text + text->length - 3, "...", sizeof "...");
}

void *lk_calloc(size_t count, size_t size) {
  return calloc(LK_MAX(count, 1), LK_MAX(size, 1));
}

double lk_seconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

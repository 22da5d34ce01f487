#include "trainer/ragged.h"

#include "ops/sequences.h"

#include <inttypes.h>
#include <math.h>

lk_status lk_measure_sequences(lk_sequence_set *set) {
  const lk_type *type = &set->offsets->type;
  LK_REQUIRE(!lk_is_float(type->dtype) && type->shape.rank == 1 && type->shape.dims[0] >= 2,
             "'%s" LK_OFFSETS_ENDING "' must be a vector of two integers or more, not %s%s",
             set->name, lk_dtype_name(type->dtype), LK_SHOW(type->shape));
  set->rows = lk_get_integer(set->offsets, 0);
  LK_REQUIRE(set->rows == 0, "'%s" LK_OFFSETS_ENDING "' starts at %" PRId64 ", not at 0", set->name,
             set->rows);
  set->shortest = INT64_MAX;
  set->longest = 1;
  for (size_t i = 1; i < lk_size(set->offsets); i++) {
    int64_t end = lk_get_integer(set->offsets, i);
    LK_REQUIRE(end >= set->rows,
               "'%s" LK_OFFSETS_ENDING "' falls from %" PRId64 " to %" PRId64
               " at entry %zu: it must hold where each sequence starts, not lengths",
               set->name, set->rows, end, i);
    set->shortest = LK_MIN(set->shortest, end - set->rows);
    set->longest = LK_MAX(set->longest, end - set->rows);
    set->rows = end;
  }
  LK_REQUIRE(set->rows > 0, "every sequence of '%s' is empty", set->name);
  return LK_OK;
}

bool lk_offsets_are_equal(const lk_tensor *a, const lk_tensor *b) {
  if (lk_size(a) != lk_size(b)) return false;
  for (size_t i = 0; i < lk_size(a); i++)
    if (lk_get(a, i) != lk_get(b, i)) return false;
  return true;
}

lk_range lk_rows_of_samples(const lk_sequence_set *set, int64_t begin, int64_t end) {
  if (!set) return (lk_range){(size_t)begin, (size_t)end};
  return (lk_range){(size_t)lk_get_integer(set->offsets, (size_t)begin),
                    (size_t)lk_get_integer(set->offsets, (size_t)end)};
}

static lk_range sequence_at(const lk_sequence_set *set, int64_t sample) {
  return lk_rows_of_samples(set, sample, sample + 1);
}

lk_extent lk_extent_at(const lk_sequence_set *set, const lk_sampler *sampler, lk_batch samples) {
  enum { PIECE = 256 };
  lk_extent extent = {0};
  for (size_t first = samples.places.begin; first < samples.places.end; first += PIECE) {
    int64_t numbers[PIECE];
    lk_range piece = {first, LK_MIN(first + PIECE, samples.places.end)};
    lk_list_samples(sampler, (lk_batch){samples.epoch, piece}, numbers);
    for (size_t i = 0; i < lk_range_size(piece); i++) {
      int64_t length = (int64_t)lk_range_size(sequence_at(set, numbers[i]));
      extent.rows += length;
      extent.longest = LK_MAX(extent.longest, length);
    }
  }
  return extent;
}

static int64_t rows_at_level(const lk_sequence_set *set, int64_t samples, int level) {
  enum { MULTIPLE = 8 };
  static const double quarter_octaves[] = {1, 1.19, 1.41, 1.68};
  double mean = (double)set->rows / (double)(lk_size(set->offsets) - 1);
  if (set->is_one_batch) mean = exp2(floor(log2(mean)));
  double rows = ldexp(1.1 * mean * (double)samples * quarter_octaves[level % 4], level / 4);
  double most = fmin((double)set->rows, (double)samples * (double)set->longest);
  return (int64_t)lk_round_up((size_t)ceil(set->is_one_batch ? rows : fmin(rows, most)), MULTIPLE);
}

void lk_round_extents(const lk_sequence_set *sets, int count, int64_t samples, lk_extent *extents) {
  int level = 0;
  for (int i = 0; i < count; i++)
    while (rows_at_level(&sets[i], samples, level) < extents[i].rows)
      level++;
  for (int i = 0; i < count; i++) {
    int64_t longest = LK_MAX(extents[i].longest, 1);
    if (sets[i].need == LK_ROUNDED_LENGTH) longest = lk_round_length(longest);
    if (sets[i].need == LK_ANY_LENGTH || longest > sets[i].longest) longest = sets[i].longest;
    extents[i] = (lk_extent){rows_at_level(&sets[i], samples, level), longest};
  }
}

void lk_gather_offsets(const lk_sequence_set *set, const int64_t *samples, const lk_tensor *out) {
  int64_t end = 0;
  for (size_t i = 0; i < lk_size(out); i++) {
    if (i > 0) end += (int64_t)lk_range_size(sequence_at(set, samples[i - 1]));
    lk_store_integer(out->data, out->type.dtype, i, end);
  }
}

static void copy_rows(const lk_tensor *array, lk_range rows, const lk_tensor *out, size_t place) {
  size_t width = lk_span(&array->type.shape, 1, array->type.shape.rank);
  lk_convert((char *)out->data + place * width * lk_dtype_size(out->type.dtype), out->type.dtype,
             (const char *)array->data + rows.begin * width * lk_dtype_size(array->type.dtype),
             array->type.dtype, lk_range_size(rows) * width);
}

size_t lk_gather_rows(const lk_sequence_set *set, const lk_tensor *array, const int64_t *samples,
                      int64_t count, const lk_tensor *out) {
  size_t filled = 0;
  lk_range last = {0, 1};
  for (int64_t i = 0; i < count; i++) {
    lk_range rows = sequence_at(set, samples[i]);
    copy_rows(array, rows, out, filled);
    filled += lk_range_size(rows);
    if (lk_range_size(rows)) last = (lk_range){rows.end - 1, rows.end};
  }
  for (size_t spare = filled; spare < (size_t)out->type.shape.dims[0]; spare++)
    copy_rows(array, last, out, spare);
  return filled;
}

/* The file formats of arrays. A tensor points into the bytes that it was parsed from if it can,
 * and else into `arena`. Messages leave out the file's name. */
#ifndef LK_DATA_FORMATS_H
#define LK_DATA_FORMATS_H

#include "data/data.h"

/* No file may claim to unpack to more times its size; deflate's own limit is 1032. */
enum { LK_MAX_EXPANSION = 1100, LK_MAX_ARRAYS = 4096 };

/* .npy or IDX by its content, and gzipped or not. */
lk_status lk_parse_array(lk_mapping bytes, lk_arena *arena, lk_tensor *out);

bool lk_is_npy(lk_mapping bytes);
lk_status lk_parse_npy(lk_mapping bytes, lk_arena *arena, lk_tensor *out);

enum { LK_NPY_HEADER_BYTES = 256 };
/* Fills a whole header. Fails for a dtype that NumPy lacks. */
lk_status lk_format_npy_header(const lk_type *type, char *header);

bool lk_is_idx(lk_mapping bytes);
lk_status lk_parse_idx(lk_mapping bytes, lk_arena *arena, lk_tensor *out);

/* Both give a vector. Text loses its byte order mark, and its line ends become '\n'. */
lk_status lk_parse_text(lk_mapping bytes, lk_arena *arena, lk_tensor *out);
lk_status lk_parse_tokens(lk_mapping bytes, lk_tensor *out);

bool lk_is_gzip(lk_mapping bytes);
lk_status lk_gunzip(lk_mapping bytes, lk_arena *arena, lk_mapping *out);

/* Calls `found` for each .npy in the archive, with the status of parsing it. Since a message may
 * be kept for later, these do start with `path`. */
typedef lk_status lk_array_found(lk_data *data, const char *name, lk_status parsed,
                                 const lk_tensor *tensor);
bool lk_is_zip(lk_mapping bytes);
lk_status lk_parse_npz(const char *path, lk_mapping bytes, lk_data *data, lk_array_found *found);

/* Refuses, ahead of the work, a path that cannot be written or that `data` (or NULL) is read from.
 */
lk_status lk_check_npz_path(const lk_data *data, const char *path);
/* Replaces the file whole or not at all. */
lk_status lk_write_npz(const char *path, int count, const lk_array *arrays);

/* Checks that `bytes` holds a tensor of `type`, and makes it row-major in the host's byte order. */
lk_status lk_adopt_elements(lk_mapping bytes, lk_type type, bool big_endian, bool column_major,
                            lk_arena *arena, lk_tensor *out);

#endif

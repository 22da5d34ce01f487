#include "ops/cpu/vector/multiply.h"

static const lk_cpu_entry *const files[] = {
    LK_OF_BUILD(lk_amx_filter_entries), /* Before the other convolutions. */
    LK_OF_BUILD(lk_amx_image_entries),
    LK_OF_BUILD(lk_attention_entries),
    LK_OF_BUILD(lk_batch_norm_entries),
    LK_OF_BUILD(lk_dropout_entries),
    LK_OF_BUILD(lk_gelu_entries), /* Before the other pointwise kernels. */
    LK_OF_BUILD(lk_gemm_entries),
    LK_OF_BUILD(lk_group_norm_entries),
    LK_OF_BUILD(lk_layer_norm_entries),
    LK_OF_BUILD(lk_narrow_conv_entries),
    LK_OF_BUILD(lk_pad_entries),
    LK_OF_BUILD(lk_pointwise_entries),
    LK_OF_BUILD(lk_pool_entries),
    LK_OF_BUILD(lk_running_sum_entries),
    LK_OF_BUILD(lk_scatter_entries),
    LK_OF_BUILD(lk_sequence_entries),
    LK_OF_BUILD(lk_softmax_entries),
    LK_OF_BUILD(lk_sum_entries),
    LK_OF_BUILD(lk_reduce_chain_entries), /* After those, which take the simplest chains. */
    LK_OF_BUILD(lk_top_k_entries),
    LK_OF_BUILD(lk_update_entries),
    LK_OF_BUILD(lk_winograd_filter_entries),
    LK_OF_BUILD(lk_winograd_image_entries),
    NULL,
};

/* Storing panels pays only with vectors that fill a cache line, and so can go past the cache. */
const lk_vector_build LK_OF_BUILD(lk_vector_kernels) = {files, lk_panel_form_of,
                                                        LK_LANES == 16 ? lk_pack_bands : NULL};

/* The ops that have CUDA kernels, besides the pointwise ones. It needs no CUDA header, so that the
 * op reference can be written from it anywhere. */
#ifndef LK_OPS_CUDA_KERNEL_TABLE_H
#define LK_OPS_CUDA_KERNEL_TABLE_H

/* X(op, its preparer, the operands that may be float64) */
// clang-format off
#define LK_CUDA_KERNELS(X) \
  X(store, lk_cuda_store, ~0U) \
  X(unslice, lk_cuda_unslice, ~0U) \
  X(concat, lk_cuda_concat, ~0U) \
  X(gather, lk_cuda_gather, ~0U) \
  X(scatter_add, lk_cuda_scatter_add, 0) \
  X(add_rows, lk_cuda_table_rows, 0) \
  X(clear_rows, lk_cuda_table_rows, 0) \
  X(check_offsets, lk_cuda_offsets, 0) \
  X(add_up_lengths, lk_cuda_offsets, 0) \
  X(pad_rows, lk_cuda_sequence_rows, ~0U) \
  X(unpad_rows, lk_cuda_sequence_rows, ~0U) \
  X(spread_rows, lk_cuda_sequence_rows, ~0U) \
  X(pool_rows, lk_cuda_sequence_rows, 0) \
  X(link_indices, lk_cuda_link_indices, 0) \
  X(sum, lk_cuda_sum, ~0U) \
  X(max, lk_cuda_sum, ~0U) \
  X(reduce_chain, lk_cuda_sum_of_products, 0) \
  X(top_k, lk_cuda_top_k, ~0U) \
  X(sum_squares, lk_cuda_sum, ~0U) \
  X(gemm, lk_cuda_gemm, 0) \
  X(conv, lk_cuda_conv, 0) \
  X(conv_input_grad, lk_cuda_conv_input_grad, 0) \
  X(conv_filter_grad, lk_cuda_conv_filter_grad, 0) \
  X(max_pool, lk_cuda_pool, 0) \
  X(average_pool, lk_cuda_pool, 0) \
  X(max_pool_grad, lk_cuda_pool_grad, 0) \
  X(average_pool_grad, lk_cuda_pool_grad, 0) \
  X(channel_moments, lk_cuda_channel_moments, LK_BIT(1)) \
  X(batch_statistics, lk_cuda_batch_statistics, LK_BIT(0)) \
  X(normalize, lk_cuda_normalize, 0) \
  X(normalize_sums, lk_cuda_normalize_sums, LK_BIT(5)) \
  X(normalize_grad, lk_cuda_normalize_grad, LK_BIT(4)) \
  X(rectified_sums, lk_cuda_normalize_sums, LK_BIT(5)) \
  X(rectified_grad, lk_cuda_normalize_grad, LK_BIT(5)) \
  X(layer_norm, lk_cuda_layer_norm, 0) \
  X(layer_norm_grad, lk_cuda_layer_norm_grad, 0) \
  X(row_softmax, lk_cuda_softmax_rows, 0) \
  X(row_softmax_grad, lk_cuda_softmax_rows, 0) \
  X(cross_entropy, lk_cuda_softmax_rows, 0) \
  X(cross_entropy_grad, lk_cuda_softmax_rows, 0) \
  X(is_top_class, lk_cuda_softmax_rows, 0) \
  X(attention, lk_cuda_attention, 0) \
  X(attention_grad, lk_cuda_attention_grad, 0) \
  X(random_drop, lk_cuda_random_drop, 0) \
  X(update, lk_cuda_update, LK_BIT(LK_UPDATE_FACTORS) | LK_BIT(LK_UPDATE_SQUARES))
// clang-format on

#endif

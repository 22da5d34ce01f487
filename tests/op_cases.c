/* Expected values are worked by hand or taken from PyTorch. Random rows have odd sizes, and some
 * are large enough to be split between threads. */
#include "tests/op_cases.h"

#include "executor/buckets.h"
#include "ops/chain.h"
#include "ops/shared/update.h"

#define X "f32[3]=-1,0.5,2"
#define DY "f32[3]=1,2,3"
#define GRID "f32[2,3]=1,2,3,4,5,6"
#define IMAGE "f32[1,1,3,3]=1,2,3,4,5,6,7,8,9"
#define FILTER "f32[1,1,2,2]=1,0,0,-1"
#define PADDED(rows, columns) .pad_before = {rows, columns}, .pad_after = {rows, columns}
#define DIMS(rank, ...) .shape = {rank, {__VA_ARGS__}}
#define PAYLOAD(object) .data = &(object), .bytes = sizeof(object)
#define NOT_FLOAT "i64[3] ! must hold floats"
#define UNEVEN "f32[2,3] f32[2] ! do not broadcast"

/* relu(x0 * x1 + x2) */
static const lk_chain affine_relu = {3,
                                     {{LK_FORMULA_MUL, {0, 1}},
                                      {LK_FORMULA_ADD, {LK_CHAIN_INPUTS, 2}},
                                      {LK_FORMULA_RELU, {LK_CHAIN_INPUTS + 1}}}};
static const lk_update_rule adamw = {.weight_decay = 0.5,
                                     .beta1 = 0.9,
                                     .beta2 = 0.999,
                                     .epsilon = 1e-8,
                                     .is_adam = true,
                                     .decoupled_decay = true};
static const lk_update_rule clipped_nesterov = {
    .weight_decay = 0.1, .momentum = 0.9, .clip_norm = 1, .nesterov = true};

static const lk_update_rule scaled_sgd = {.skips_overflow = true};

// clang-format off
const op_case op_cases[] = {
    /* ---- Pointwise ---- */
    {&lk_op_add, GRID " f32[3]=10,20,30", "f32[2,3]=11,22,33,14,25,36", UNEVEN},
    {&lk_op_add, "f32[7,1,131] f32[57,1]", NULL, "f32[2] i64[2] ! cast one of them"},
    {&lk_op_add, "i64[2]=9223372036854775807,2 i64[]=1", "i64[2]=-9223372036854775808,3", .is_rare = true},
    {&lk_op_sub, "f32[]=1 " X, "f32[3]=2,0.5,-1", "bool[2] bool[2] ! not bool"},
    {&lk_op_mul, GRID " f32[2,1]=2,-1", "f32[2,3]=2,4,6,-4,-5,-6", UNEVEN},
    {&lk_op_mul, "f32[5,33,17,19] f32[33,1,1]"},
    {&lk_op_mul, "f32[3,5,2,16] f32[5,1,1]"},
    {&lk_op_mul, "f32[0,3] f32[3]", .is_rare = true},
    {&lk_op_div, X " f32[]=4", "f32[3]=-0.25,0.125,0.5", UNEVEN},
    {&lk_op_div, "i64[3]=1,2,-3 i64[3]=-2,1,2", "i64[3]=0,2,-1", .is_rare = true},
    {&lk_op_mod, "i64[3]=-7,7,-9223372036854775808 i64[3]=2,-2,-1", "i64[3]=1,-1,0",
     "f32[2] f32[2] ! must be integers", .is_rare = true},
    {&lk_op_pow, "f32[3]=4,2,9 f32[3]=0.5,3,-0.5", "f32[3]=2,8,0.3333333", UNEVEN},
    {&lk_op_pow, "f32[3,37]~0.5:3 f32[37]"},
    {&lk_op_equal, X " f32[]=0.5", "bool[3]=0,1,0", UNEVEN},
    {&lk_op_less, X " f32[]=0.5", "bool[3]=1,0,0", UNEVEN},
    {&lk_op_where, "bool[3]=1,0,1 " X " f32[]=7", "f32[3]=-1,7,2", "f32[3] f32[3] f32[3] ! must be bool"},
    {&lk_op_where, "bool[19,1] f32[19,35] f32[35]"},
    {&lk_op_cast, "u8[3]=0,128,255", "f32[3]=0,128,255", .attrs = {.dtype = LK_F32}},
    {&lk_op_cast, "f32[3]=-1.75,0.5,2.5", "i64[3]=-1,0,2", .attrs = {.dtype = LK_I64}, .is_rare = true},
    {&lk_op_cast, "f32[3]=-1,0,0.25", "bool[3]=1,0,1", .attrs = {.dtype = LK_BOOL}},
    {&lk_op_cast, "f32[5]", .attrs = {.dtype = LK_F64}, .is_rare = true},
    {&lk_op_cast, NULL, NULL, "f32[3] ! is not a dtype"},
    {&lk_op_copy, X, X, "- ! input 0 is missing"},
    {&lk_op_neg, X, "f32[3]=1,-0.5,-2", "bool[3] ! not bool"},
    {&lk_op_sqrt, "f32[3]=0.25,4,2", "f32[3]=0.5,2,1.414214", NOT_FLOAT},
    {&lk_op_exp, X, "f32[3]=0.3678794,1.648721,7.389056", NOT_FLOAT},
    {&lk_op_exp, "f32[101]~-100:80", .exceeds_fp16 = true},
    {&lk_op_log, "f32[3]=0.5,1,10", "f32[3]=-0.6931472,0,2.302585", NOT_FLOAT},
    {&lk_op_erf, X, "f32[3]=-0.8427008,0.5204999,0.9953223", NOT_FLOAT},
    {&lk_op_tanh, X, "f32[3]=-0.7615942,0.4621172,0.9640276", NOT_FLOAT},
    {&lk_op_sigmoid, X, "f32[3]=0.2689414,0.6224593,0.8807971", NOT_FLOAT},
    {&lk_op_sigmoid, "f32[1001]~-200:200"},
    {&lk_op_relu, X, "f32[3]=0,0.5,2", NOT_FLOAT},
    {&lk_op_relu, "f32[2]=nan,-inf", "f32[2]=nan,0", .constants = ~0U},
    {&lk_op_gelu, X, "f32[3]=-0.1586553,0.3457312,1.9545", NOT_FLOAT},
    {&lk_op_gelu, "f32[101]~-20:20"},
    {&lk_op_gelu_tanh, X, "f32[3]=-0.158808,0.345714,1.954598", NOT_FLOAT},
    {&lk_op_gelu_tanh, "f32[50001]~-20:20"},
    {&lk_op_binary_cross_entropy, "f32[3]=-100,0.5,100 f32[3]=1,0.25,1", "f32[3]=100,0.849077,0", UNEVEN},
    {&lk_op_relu_grad, "f32[3]=0,0.5,2 " DY, "f32[3]=0,2,3", UNEVEN},
    {&lk_op_gelu_grad, X " " DY, "f32[3]=-0.08331547,1.73499,3.255695", UNEVEN},
    {&lk_op_gelu_tanh_grad, X " " DY, "f32[3]=-0.08296408,1.73474,3.258298", UNEVEN},
    {&lk_op_chain, X " f32[]=2 f32[3]=1,1,-1", "f32[3]=0,2,3", "f32[2,3] f32[2] f32[] ! do not broadcast",
     {.dtype = LK_F32, PAYLOAD(affine_relu)}},
    {&lk_op_chain, "f32[71,3,259] f32[3,1] f32[259]", .attrs = {.dtype = LK_F32, PAYLOAD(affine_relu)}},

    /* ---- Views and indexing ---- */
    {&lk_op_reshape, GRID, "f32[3,2]=1,2,3,4,5,6", "f32[2,2] ! do not fill", {DIMS(2, 3, LK_UNKNOWN)}},
    {&lk_op_reshape, "f32[5,3,4]", .attrs = {DIMS(3, LK_SAME_DIM, 2, 6)}},
    {&lk_op_transpose, GRID, "f32[3,2]=1,4,2,5,3,6", "f32[2] ! 2 axes are given", {.axis_count = 2, .axes = {1, 0}}},
    {&lk_op_transpose, "f32[3,35,2,19]", .attrs = {.axis_count = 4, .axes = {2, 0, -1, 1}}},
    {&lk_op_slice, GRID, "f32[2,2]=3,1,6,4", "f32[3] ! axis 1 is outside rank 1",
     {.axis = 1, .start = -1, .end = INT64_MIN, .step = -2}},
    {&lk_op_slice, "f32[5,40,3]", .attrs = {.axis = -2, .start = 3, .end = INT64_MAX, .step = 3}},
    {&lk_op_expand, "f32[2,1]=1,2", "f32[2,3]=1,1,1,2,2,2", "f32[2] ! do not broadcast", {DIMS(2, 1, 3)}},
    {&lk_op_concat, GRID " f32[2,1]=7,8", "f32[2,4]=1,2,3,7,4,5,6,8", "f32[2,3] f32[3,3] ! each part must be", {.axis = -1}},
    {&lk_op_concat, "f32[9,17,130] f32[9,1,130] f32[9,30,130]", .attrs = {.axis = 1}},
    {&lk_op_concat, "i64[2]=1,2 i64[0] i64[1]=3", "i64[3]=1,2,3", .is_rare = true},
    {&lk_op_unslice, "f32[2]=1,2 f32[4]=10,20,30,40", "f32[4]=10,21,30,42", "f32[3] ! the part must be",
     {DIMS(1, 4), .start = 1, .end = 4, .step = 2}},
    {&lk_op_gather, GRID " i64[2]=-1,0", "f32[2,2]=3,1,6,4", "f32[2,3] f32[2] ! must be int32 or int64", {.axis = 1}},
    {&lk_op_gather, "f32[11,301] i32[13,17]~-11:10"},
    {&lk_op_gather, "f32[2,700,8] i64[4500]~0:699", .attrs = {.axis = 1}},
    {&lk_op_scatter_add, "f32[3,1]=1,2,4 i64[3]=2,0,2", "f32[3,1]=2,0,5", "f32[3,2] i64[3] ! the rows must be", {DIMS(2, 3, 1)}},
    {&lk_op_scatter_add, "f32[7,19] i64[7]~0:4 f32[5,19]", .attrs = {DIMS(2, 5, 19)}},

    /* ---- Sums ---- */
    {&lk_op_reduce, GRID, "f32[2]=2,5", "f32[] ! axis -1 is outside rank 0", {.axis_count = 1, .axes = {-1}, .mean = true}},
    {&lk_op_reduce, GRID, "f32[1,1]=21", NOT_FLOAT, {.keep_dim = true}},
    {&lk_op_reduce, "f32[23,37,7,9]", NULL, "f32[2,2,2] ! given twice", {.axis_count = 2, .axes = {2, -1}, .mean = true}},
    {&lk_op_sum, GRID, "f32[1,3]=10,14,18", NOT_FLOAT, {.axis_count = 1, .scale = 2}},
    {&lk_op_sum, "f32[301,3,67]", .attrs = {.axis_count = 2, .axes = {0, 2}, .scale = 1}},
    {&lk_op_sum, "f32[13,3,4100]", .attrs = {.axis_count = 1, .axes = {0}, .scale = 1}},
    {&lk_op_sum, "f32[3,700,2,24]", .attrs = {.axis_count = 1, .axes = {1}, .scale = 1}},
    {&lk_op_sum, "f32[3,2,9000]", .attrs = {.axis_count = 2, .axes = {0, 2}, .scale = 1}},
    {&lk_op_sum, "f32[0,3]", "f32[1,3]=0,0,0", .attrs = {.axis_count = 1, .scale = 1}, .is_rare = true},
    {&lk_op_sum_squares, X, "f64[1]=5.25", "f32[2,2] ! must have rank 1"},
    {&lk_op_sum_squares, "f32[60001]"},

    /* ---- Products ---- */
    {&lk_op_matmul, GRID " f32[3]=1,0,-1", "f32[2]=-2,-2", "f32[2,3] f32[2,3] ! the inner dims differ"},
    {&lk_op_matmul, "f32[5] f32[3,5,7]", NULL, "f32[2,1,3] f32[3,3,1] ! the batch dims"},
    {&lk_op_matmul, "f32[5] f32[5]", NULL, "f32[] f32[3] ! neither may be a scalar"},
    {&lk_op_matmul, "f32[2,1,9,33] f32[3,33,5]"},
    {&lk_op_matmul, "f32[3,21,67] f32[67,35]"},
    {&lk_op_matmul, "f32[2,1,3,4,8] f32[1,2,3,8,16]"},
    {&lk_op_matmul, "f32[7,1] f32[1,1]"},
    {&lk_op_gemm, GRID " " GRID " f32[2]=100,200 f32[2,2]=1,2,3,4", "f32[2,2]=115,234,135,281",
     "f32[2,3] f32[2,3] f32[3] ! the bias must be", {.transpose_b = true}, LK_BIT(2) | LK_BIT(3)},
    {&lk_op_gemm, "f32[7,5,131] f32[7,67,5]", .attrs = {.transpose_a = true, .transpose_b = true}},
    {&lk_op_gemm, "f32[19,1] f32[19,6]", .attrs = {.transpose_a = true}},

    /* ---- Convolution and pooling ---- */
    {&lk_op_conv, IMAGE " " FILTER " f32[1]=10", "f32[1,1,2,2]=6,6,6,6",
     "f32[1,2,3,3] f32[1,1,2,2] ! as many channels", {.groups = 1}},
    {&lk_op_conv, "f32[2,3,11,9] f32[17,3,3,3]", NULL, "f32[1,1,2,2] f32[1,1,5,5] ! does not fit",
     {.window = {.stride = {2, 2}, PADDED(1, 1)}, .groups = 1}},
    {&lk_op_conv, "f32[2,8,8,8] f32[12,2,3,2] f32[12]", NULL, "f32[1,4,5,5] f32[6,1,1,1] ! do not split into 4 groups",
     {.window = {.stride = {2, 1}, .dilation = {1, 2}, .pad_before = {0, 2}, .pad_after = {1, 0}}, .groups = 4}},
    {&lk_op_conv, "f32[3,16,6,6] f32[16,1,3,3]", .attrs = {.window = {PADDED(1, 1)}, .groups = 16}},
    {&lk_op_conv, "f32[1,5,8,8] f32[4,5,3,3] - f32[1,4,2,2]", .attrs = {.window = {.stride = {3, 3}}, .groups = 1},
     .constants = LK_BIT(3)},
    {&lk_op_conv_input_grad, "f32[1,1,2,2]=1,2,3,4 " FILTER " " IMAGE, "f32[1,1,3,3]=2,4,3,7,8,4,7,5,5",
     "f32[1,1,3,3] f32[1,1,2,2] ! the output's gradient must be", {DIMS(4, 1, 1, 3, 3), .groups = 1}},
    {&lk_op_conv_filter_grad, "f32[1,1,2,2]=1,0,0,1 " IMAGE, "f32[1,1,2,2]=6,8,12,14",
     "f32[1,1,3,3] f32[1,1,3,3] ! the output's gradient must be", {DIMS(4, 1, 1, 2, 2), .groups = 1}},
    {&lk_op_max_pool, IMAGE, "f32[1,1,2,2]=5,6,8,9", "f32[3,3] ! must have rank 4", {.window = {.size = {2, 2}}}},
    {&lk_op_max_pool, "f32[1,1,1,9]=-1,-2,-3,-4,-5,-6,-7,-8,-9", "f32[1,1,1,3]=-1,-3,-7",
     .attrs = {.window = {.size = {1, 4}, .stride = {1, 4}, PADDED(0, 2), .ceil_mode = true}}},
    {&lk_op_max_pool, "f32[5,37,17,16]", .attrs = {.window = {.size = {3, 3}, .stride = {2, 2}, PADDED(1, 1)}}},
    {&lk_op_max_pool, "f32[2,16,9,8]", .attrs = {.window = {.size = {2, 3}, .stride = {3, 2}, .ceil_mode = true}}},
    {&lk_op_max_pool_grad, "f32[1,1,1,3]=5,5,1 f32[1,1,1,2]=1,2", "f32[1,1,1,3]=1,2,0",
     "f32[1,1,1,3] f32[1,1,1,3] ! the output's gradient must be", {.window = {.size = {1, 2}}}},
    {&lk_op_average_pool, IMAGE, "f32[1,1,2,2]=3,4.5,7.5,9", NOT_FLOAT,
     {.window = {.size = {2, 2}, .stride = {2, 2}, .ceil_mode = true}}},
    {&lk_op_average_pool, IMAGE, "f32[1,1,2,2]=0.25,1.25,2.75,7",
     .attrs = {.window = {.size = {2, 2}, .stride = {2, 2}, PADDED(1, 1), .count_padding = true}}},
    {&lk_op_average_pool, "f32[5,37,17,16]", .attrs = {.window = {.size = {3, 2}, .stride = {2, 1}, PADDED(1, 1)}}},
    {&lk_op_average_pool, "f32[2,16,9,8]",
     .attrs = {.window = {.size = {3, 3}, .stride = {2, 2}, PADDED(1, 1), .ceil_mode = true, .count_padding = true}}},
    {&lk_op_average_pool, NULL, NULL, "f32[1,1,4,4] ! smaller than the window", {.window = {.size = {2, 2}, PADDED(2, 0)}}},
    {&lk_op_average_pool_grad, "f32[1,1,1,3] f32[1,1,1,2]=2,4", "f32[1,1,1,3]=1,3,2",
     "f32[1,1,1,3] f32[1,1,1,3] ! the output's gradient must be", {.window = {.size = {1, 2}}}},

    /* ---- Norms ---- */
    {&lk_op_batch_norm, "f32[4,1]=0,2,4,6 f32[1]=2 f32[1]=1 f32[1]=0 f32[1]=1", "f32[4,1]=-1,0.3333333,1.666667,3",
     "f32[4,2] f32[3] f32[2] f32[2] f32[2] ! the scale must be", {.epsilon = 4, .momentum = 0.5}},
    {&lk_op_batch_norm, "f32[9,19,17,18] f32[19] f32[19] f32[19] f32[19]~1:2", .attrs = {.epsilon = 0x1p-16}},
    {&lk_op_batch_norm, "f32[11,300] f32[300] f32[300] f32[300] f32[300]~1:2", .attrs = {.epsilon = 0x1p-16}},
    {&lk_op_batch_norm, "f32[5,24,21,20] f32[24] f32[24] f32[24] f32[24]~1:2", .attrs = {.epsilon = 0x1p-16}},
    {&lk_op_channel_moments, GRID, "f64[7]=5,7,9,17,29,45,2", "f32[3] ! must have rank 2 to 5"},
    {&lk_op_batch_statistics, "f64[3]=12,56,4 f32[1]=1 f32[1]=2", "f32[3]=3,0.3333333,0.25 f32[1]=2 f32[1]=4.333333",
     "f64[4] f32[1] f32[1] ! the moments must be", {.epsilon = 4, .momentum = 0.5}},
    {&lk_op_batch_statistics, "f64[3]=0,0,0 f32[1]=1 f32[1]=5", "f32[3]=1,0.3333333,0 f32[1]=1 f32[1]=5",
     .attrs = {.epsilon = 4, .momentum = 0.5}},
    {&lk_op_normalize, "f32[3,1]=0,2,6 f32[3]=3,0.5,0 f32[1]=2 f32[1]=1 f32[3,1]=1,1,1", "f32[3,1]=0,1,5",
     "f32[3,1] f32[2] f32[1] f32[1] ! the statistics must be", {.relu = true}, LK_BIT(1)},
    {&lk_op_normalize_sums, "f32[3,1]=1,2,4 f32[3,1]=0,2,6 f32[3]=3,0.5,0.25 f32[3,1]=0,1,5",
     "f32[3,1]=0,2,4 f64[2]=6,5 f32[1]=5 f32[1]=6", "f32[2,1] f32[3,1] f32[3] ! the output's gradient must be"},
    {&lk_op_normalize_sums, "f32[9,19,17,18] f32[9,19,17,18] f32[39] f32[9,19,17,18]"},
    {&lk_op_normalize_grad, "f32[2,1]=1,2 f32[2,1]=1,7 f32[3]=3,0.5,0.25 f32[1]=2 f64[2]=4,8", "f32[2,1]=2,-3",
     "f32[2,1] f32[2,1] f32[3] f32[1] f64[3] ! the sums must be"},
    {&lk_op_layer_norm, "f32[3]=1,2,6 f32[3]=1,2,3 f32[3]=0,1,0", "f32[3]=-0.9258201,0.0741799,4.16619 f32[2]=3,0.46291",
     "f32[2,3] f32[2] f32[2] ! the scale must be"},
    {&lk_op_layer_norm, "f32[7,59,131] f32[131] f32[131]", .attrs = {.epsilon = 0x1p-16}},
    {&lk_op_layer_norm, "f32[9,2056] f32[2056] f32[2056]", .attrs = {.epsilon = 0x1p-16}},
    {&lk_op_layer_norm_grad, "f32[3]=1,0,0 f32[3]=1,2,6 f32[2]=3,0.46291005 f32[3]=1,2,3 f32[3]=1,1,1",
     "f32[3]=1.176347,0.7795666,1.044087 f32[3]=-0.9258201,0,0 f32[3]=1,0,0",
     "f32[3] f32[3] f32[3] f32[3] ! the statistics must be"},

    /* ---- Softmax, attention and dropout ---- */
    {&lk_op_softmax, "f32[3,1]=-1,0.5,2", "f32[3,1]=0.03911257,0.1752904,0.785597", "f32[] ! outside rank 0"},
    {&lk_op_softmax, "f32[3,17,5]", .attrs = {.axis = -2}},
    {&lk_op_row_softmax, X, "f32[3]=0.03911257,0.1752904,0.785597", "f32[] ! must not be a scalar"},
    {&lk_op_row_softmax, "f32[401,133]~90:110"},
    {&lk_op_row_softmax, "f32[3,2304]"},
    {&lk_op_row_softmax_grad, "f32[3]=0.03911257,0.1752904,0.785597 " DY, "f32[3]=-0.0683095,-0.1308516,0.1991611",
     "f32[3] f32[2] ! the output's gradient must be"},
    {&lk_op_attention, "f32[1,1,2,2]=1,0,0,1 f32[1,1,2,2]=1,2,3,4 f32[1,1,2,1]=10,20", "f32[1,1,2,1]=10,17.31059 f32[1,1,2]=0.5,2.313262",
     "f32[1,1,2,2] f32[1,1,2,3] f32[1,1,2,1] ! the keys must be", {.scale = 0.5, .causal = true}},
    {&lk_op_attention, "f32[1,3,131,8] f32[1,3,131,8] f32[1,3,131,8]", .attrs = {.scale = 0.25, .causal = true}},
    {&lk_op_attention, "f32[2,1,133,5] f32[2,1,21,5] f32[2,1,21,7]", .attrs = {.scale = 0.5}},
    {&lk_op_attention, "f32[2,2,9,16] f32[2,2,21,16] f32[2,2,21,16]", .attrs = {.scale = 0.25}},
    {&lk_op_attention_grad, "f32[1,1,1,1]=0 f32[1,1,2,1]=1,3 f32[1,1,2,1]=10,20 f32[1,1,1,1]=1"
     " f32[1,1,1,1]=15 f32[1,1,1]=0.6931472",
     "f32[1,1,1,1]=5 f32[1,1,2,1]=0,0 f32[1,1,2,1]=0.5,0.5",
     "f32[1,1,1,1] f32[1,1,2,1] f32[1,1,2,1] f32[1,1,2,1] f32[1,1,1,1] f32[1,1,1] ! the output's gradient must be", {.scale = 1}},
    {&lk_op_dropout, X, X, NOT_FLOAT},
    {&lk_op_dropout, "f32[7,7151]", .attrs = {.rate = 0.25}},
    {&lk_op_dropout, "f32[3,64]", .attrs = {.rate = 0.5}},
    {&lk_op_dropout, NULL, NULL, "f32[3] ! the rate must be from 0 to 1", {.rate = 1.5}},
    {&lk_op_random_drop, X " i64[2]", "f32[3]=0,0,0", "f32[3] i64[1] ! the key must be", {.rate = 1}},
    /* The elements' places in the global batch cross 2^32. */
    {&lk_op_random_drop, "f32[3,45] i64[2]=7,95443716", .attrs = {.rate = 0.5, .index = 3, .step = 45}},

    /* ---- Losses ---- */
    {&lk_op_cross_entropy, "f32[3,3]=1,2,3,0,0,5,1,1,1 i64[3]=2,0,-100",
     "f32[3]=0.657606,4.596719,0 f32[3]=3.407606,5.013386,0", "f32[2,3] i64[3] ! the labels must be", {.rate = 0.25}},
    {&lk_op_cross_entropy, "f32[53,1001]~-30:30 i64[53]~0:1000"},
    {&lk_op_cross_entropy, "f32[3,2051] i64[3]~0:2050", .attrs = {.rate = 0.125}},
    {&lk_op_cross_entropy_grad, "f32[2,2]=0,0,1,2 i64[2]=1,-100 f32[2]=0.69314718,0 f32[2]=4,4", "f32[2,2]=2,-2,0,0",
     "f32[2,2] i64[2] f32[1] f32[2] ! the log-sum-exp must be"},
    {&lk_op_is_top_class, "f32[5,2]=1,2,1,2,3,3,3,3,nan,0 i64[5]=1,-100,0,1,0", "f32[5]=1,0,1,0,0",
     "f32[2] i64[2] ! must have rank 2"},

    /* ---- State, and the collectives of a lone replica ---- */
    {&lk_op_update, "f64[3]=0.1,1,1 - f32[2]=1,-2 - f32[2]=0,0 f32[2]=0,0 f32[2]=1,-1 f32[2]=2,0.5",
     "f32[2]=0.85,-1.8 f32[2]=0.3,-0.05 f32[2]=0.009,0.00025",
     "f64[3] - f32[2] - - - f32[3] ! each vector must be", {PAYLOAD(adamw)}},
    {&lk_op_update, "f64[3]=0.1,3,2 f64[2]=9,16 f32[50003] - f32[50003] - f32[50003]", .attrs = {PAYLOAD(clipped_nesterov)}},
    {&lk_op_update, "f64[3]=0.1,1,8 f64[1]=256 f32[1]=1 - - - f32[1]=16", "f32[1]=0.8", .attrs = {PAYLOAD(scaled_sgd)}},
    {&lk_op_update, "f64[3]=0.1,1,8 f64[1]=inf f32[1]=1 - - - f32[1]=inf", "f32[1]=1", .attrs = {PAYLOAD(scaled_sgd)}},
    {&lk_op_state, "", "f32[3]=2,3,4", .attrs = {.dtype = LK_F32, DIMS(1, 3), .index = LK_WEIGHTS, .start = 8}},
    {&lk_op_state, NULL, NULL, "! is not a dtype"},
    {&lk_op_store, X " " DY, DY, "f32[3] f32[2] ! the value must be"},
    {&lk_op_store, X " " DY, "f32[3]=0,2.5,5", .attrs = {.accumulate = true}},
    {&lk_op_all_reduce, "f64[2]=1,2", "f64[2]=1,2", "f32[2] ! the input must be float64"},
    {&lk_op_reduce_scatter, X " " DY, X " " DY, "f32[3] f32[2] ! the bucket must be"},
    {&lk_op_all_gather, X, X, "f32[2,2] ! the bucket must be"},
    {&lk_op_barrier, "", ""},
};
// clang-format on

const size_t op_case_count = LK_COUNT(op_cases);

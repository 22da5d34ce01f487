#include "tests/onnx_cases/cases.h"

// clang-format off
static const onnx_case cases[] = {
    {"QuantizeLinear f32[5]{1,3,5,-inf,1000} f32[]{2} u8[]{1}", "u8[5]{1,3,3,0,255}"},
    {"QuantizeLinear f32[2,2]{4,-4,4,-400} f32[2]{1,2} axis=0 output_dtype=3", "i8[2,2]{4,-4,2,-128}", 21},
    {"DequantizeLinear i8[2,2]{4,-4,2,-128} f32[2]{1,2} i8[2]{1,0}", "f32[2,2]{3,-8,1,-256}"},
    {"DequantizeLinear u8[1,3]{1,2,3} f32[1,2]{10,100} block_size=2", "f32[1,3]{10,20,300}", 21},
    {"DynamicQuantizeLinear f32[3]{-10,0.9,500}", "u8[3]{0,5,255} f32[]{2} u8[]{5}"},
    {"MatMulInteger u8[2,2] i8[2,2]{1,-2,3,4} u8[2]{0,1} i8[2]{1,0}", "i32[2,2]{2,4,4,6}"},
    {"a = Expand u8[]{255} i64[2]{1,3001}; b = Expand u8[]{254} i64[2]{3001,1}; y = MatMulInteger a b - u8[]{1}; Sub y i32[]{193609515}", "i32[1,1]{0}"},
    {"ConvInteger u8[1,1,1,2]{3,4} u8[2,1,1,2]{1,2,3,4} u8[]{1} u8[2]{0,2} pads=[0,1,0,0]", "i32[1,2,1,2]{4,8,4,8}"},
    {"QLinearMatMul u8[1,2]{3,5} f32[]{0.5} u8[]{1} i8[2,1]{2,-3} f32[]{3} i8[]{0} f32[]{2} u8[]{10}", "u8[1,1]{4}"},
    {"QLinearConv u8[1,1,1,1]{3} f32[]{1} u8[]{1} i8[2,1,1,1]{2,-3} f32[2]{1,2} i8[]{0} f32[]{2} i8[]{0} i32[2]{2,1}", "i8[1,2,1,1]{3,-5}"},
};

static const onnx_case refusals[] = {
    {"QuantizeLinear f32[2,2] f32[3]", "the scale must be"},
    {"QuantizeLinear f32[2] f32[] output_dtype=17", "ONNX type 17, is not supported", 21},
    {"MatMulInteger i32[1,1] i32[1,1]", "tensors of bytes"},
    {"QLinearMatMul i8[1,1] f32[] i8[] i8[1,1] f32[] i8[] f32[] i8[]", "an int8 output"},
};
// clang-format on

ONNX_FAMILY(cases, refusals)

#include "tests/onnx_cases/cases.h"

// clang-format off
static const onnx_case cases[] = {
    {"Greater f32[3] f32[]{1}", "bool[3]{0,0,1}"},
    {"Not bool[2]{0,1}", "bool[2]{1,0}"},
    {"LessOrEqual f32[4]{0,1,2,nan} f32[]{1}", "bool[4]{1,1,0,0}"},
    {"GreaterOrEqual f32[4]{0,1,2,nan} f32[]{1}", "bool[4]{0,1,1,0}"},
    {"GreaterOrEqual i64[3] i64[]{1}", "bool[3]{0,1,1}"},
    {"And bool[2,1] bool[2]", "bool[2,2]{0,0,0,1}"},
    {"Or bool[2,1] bool[2]", "bool[2,2]{0,1,1,1}"},
    {"Xor bool[2,1] bool[2]", "bool[2,2]{0,1,1,0}"},
    {"IsNaN f32[3]{1,nan,inf}", "bool[3]{0,1,0}"},
    {"IsInf f32[4]{1,nan,inf,-inf}", "bool[4]{0,0,1,1}"},
    {"IsInf f32[2]{inf,-inf} detect_positive=0", "bool[2]{0,1}"},
    {"BitwiseNot u8[2]{0,5}", "u8[2]{255,250}"},
    {"BitShift u8[3]{129,129,129} u8[3]{0,1,8} direction='LEFT'", "u8[3]{129,2,0}"},
    {"BitShift u8[3]{129,129,129} u8[3]{0,7,8} direction='RIGHT'", "u8[3]{129,1,0}"},
};

static const onnx_case refusals[] = {
    {"BitShift u8[1] u8[1]", "LEFT or RIGHT"},
    {"And f32[1] f32[1]", "must be bool"},
};
// clang-format on

ONNX_FAMILY(cases, refusals)

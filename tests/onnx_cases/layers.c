#include "tests/onnx_cases/cases.h"

// clang-format off
static const onnx_case cases[] = {
    {"Conv f32[1,1,2,3] f32[1,1,2,2] f32[1]{100}", "f32[1,1,1,2]{119,125}"},
    {"Conv f32[1,1,2,2]{1,2,3,4} f32[1,1,1,1]{2} pads=[1,0,0,1]", "f32[1,1,3,3]{0,0,0,2,4,0,6,8,0}"},
    {"Conv f32[1,1,3,3] f32[1,1,1,1]{1} strides=[2,1]", "f32[1,1,2,3]{0,1,2,6,7,8}"},
    {"Conv f32[1,2,1,1]{3,4} f32[2,1,1,1]{10,100} group=2", "f32[1,2,1,1]{30,400}"},
    {"Conv f32[1,1,4] f32[1,1,2]{1,10} dilations=[2] pads=[1,0]", "f32[1,1,3]{10,20,31}"},
    {"Conv f32[1,1,3]{1,2,3} f32[1,1,2]{1,10} auto_pad='SAME_UPPER'", "f32[1,1,3]{21,32,3}"},
    {"Conv f32[1,1,3]{1,2,3} f32[1,1,2]{1,10} auto_pad='SAME_LOWER' strides=[2]", "f32[1,1,2]{10,32}"},
    {"Conv f32[1,1,3]{1,2,3} f32[1,1,2]{1,10} auto_pad='VALID'", "f32[1,1,2]{21,32}"},
    {"MaxPool f32[1,1,3,3] kernel_shape=[2,2]", "f32[1,1,2,2]{4,5,7,8}"},
    {"MaxPool f32[1,1,5] kernel_shape=[2] strides=[2] ceil_mode=1", "f32[1,1,3]{1,3,4}"},
    {"MaxPool f32[1,1,2]{-3,-4} kernel_shape=[2] pads=[1,1]", "f32[1,1,3]{-3,-3,-4}"},
    {"AveragePool f32[1,1,2]{2,4} kernel_shape=[2] pads=[1,1]", "f32[1,1,3]{2,3,4}"},
    {"AveragePool f32[1,1,2]{2,4} kernel_shape=[2] pads=[1,1] count_include_pad=1", "f32[1,1,3]{1,3,2}"},
    {"GlobalAveragePool f32[1,2,2,2]", "f32[1,2,1,1]{1.5,5.5}"},
    {"BatchNormalization f32[2,1]{1,7} f32[1]{2} f32[1]{10} f32[1]{3} f32[1]{9} epsilon=7.0", "f32[2,1]{9,12}"},
    {"BatchNormalization f32[2,1]{1,7} f32[1]{2} f32[1]{10} f32[1]{3} f32[1]{1} epsilon=16.0 training_mode=1",
     "f32[2,1]{8.8,11.2}"},
    {"LayerNormalization f32[2,2]{1,7,4,4} f32[2]{5,10} f32[2]{1,2} epsilon=16.0", "f32[2,2]{-2,8,1,2}"},
    {"LayerNormalization f32[1,2,2]{1,1,7,7} f32[2]{5,10} axis=1 epsilon=16.0", "f32[1,2,2]{-3,-6,3,6}"},
    {"Softmax f32[1,2,2]{0,1.0986123,0,0}", "f32[1,2,2]{0.25,0.75,0.5,0.5}"},
    {"Softmax f32[1,2,2]{0,1.0986123,0,0} axis=1", "f32[1,2,2]{0.5,0.75,0.5,0.25}"},
    {"Softmax f32[1,2,2]{0,1.6094379,0,0}", "f32[1,2,2]{0.125,0.625,0.125,0.125}", 12},
    {"Attention f32[1,1,1,4]{2.1972246,0,0,0} f32[1,1,2,4]{0,0,0,0,1,0,0,0} f32[1,1,2,1]{4,8}", "f32[1,1,1,1]{7}", 23},
    {"Attention f32[1,1,2,1]{1,1} f32[1,1,2,1] f32[1,1,2,1]{4,8} scale=1.0986123 is_causal=1", "f32[1,1,2,1]{4,7}", 23},
    {"lockstep:CrossEntropy f32[2,2]{0,1.0986123,0,0} i64[2]{0,-100}", "f32[2]{1.3862944,0}"},
    {"lockstep:CrossEntropy f32[1,2]{0,1.0986123} i64[1]{0} label_smoothing=0.5", "f32[1]{1.1116413}"},
    {"lockstep:Softmax f32[1,2,2]{0,1.0986123,0,0}", "f32[1,2,2]{0.25,0.75,0.5,0.5}", 12},
};

static const onnx_case refusals[] = {
    {"Softmax f32[2] axis=4294967296", "outside rank 1"},
    {"Conv f32[1,1,2] f32[1,1,1] strides=[0]", "out of range"},
    {"Conv f32[1,1,2] f32[1,1,1] pads=[1]", "1 entries, not 2"},
    {"Conv f32[1,1,2] f32[1,1,1] auto_pad='SAME'", "auto_pad"},
    {"MaxPool f32[1,1,2]", "no kernel_shape"},
};
// clang-format on

ONNX_FAMILY(cases, refusals)

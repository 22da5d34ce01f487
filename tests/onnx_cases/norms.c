/* The normalizations. The values are those of ONNX Runtime or ONNX's reference. */
#include "tests/onnx_cases/cases.h"

// clang-format off
static const onnx_case cases[] = {
    {"BatchNormalization f32[2,1]{1,7} f32[1]{2} f32[1]{10} f32[1]{3} f32[1]{1} epsilon=16.0 "
     "momentum=0.75 training_mode=1",
     "f32[2,1]{8.8,11.2} f32[1]{3.25} f32[1]{3}"},
    {"LayerNormalization f32[2,2]{1,7,4,4} f32[2]{5,10} epsilon=16.0",
     "f32[2,2]{-3,6,0,0} f32[2,1]{4,4} f32[2,1]{0.2,0.25}"},
    {"LayerNormalization f32[2,3]{8,-5,-8,-4,-2,5} f32[2,1]{2,3} f32[3]",
     "f32[2,3]{2.784089,0.03996938,0.1759419,-2.850765,-0.2958022,6.146567}"},
    {"RMSNormalization f32[2,3]{-5,-9,8,5,4,7} f32[3]{1,2,3}",
     "f32[2,3]{-0.6642111,-2.39116,3.188213,0.9128708,1.460593,3.834058}", 23},
    {"RMSNormalization f32[1,2,2]{-4,9,8,-2} f32[2]{1,2} axis=1 epsilon=0.5",
     "f32[1,2,2]{-0.6190586,2.785764,1.238117,-0.6190586}", 23},
    {"InstanceNormalization f32[1,2,3]{3,-2,2,-1,4,-4} f32[2]{2,3} f32[2]{10,20}",
     "f32[1,2,3]{11.85164,7.222542,10.92582,19.39391,23.93959,16.6665}"},
    {"GroupNormalization f32[1,4,2]{4,5,2,-3,-4,-9,-8,-1} f32[4]{1,2,3,4} f32[4] num_groups=2",
     "f32[1,4,2]{0.6488854,0.973328,1,-2.244427,3.405563,-1.279647,-0.1234739,8.622253}", 21},
    {"GroupNormalization f32[1,4]{1,7,2,8} f32[2]{5,10} f32[2] num_groups=2 epsilon=16.0", "f32[1,4]{-3,3,-5,7}", 18},
    {"LpNormalization f32[2,2]{3,-4,5,12}", "f32[2,2]{0.6,-0.8,0.3846154,0.9230769}"},
    {"LpNormalization f32[2,2]{3,-4,1,12} axis=0 p=1", "f32[2,2]{0.75,-0.25,0.25,0.75}"},
    {"LpNormalization f32[2]{0,0}", "f32[2]{0,0}", .is_rough = true},
    {"MeanVarianceNormalization f32[2,2,1,2]{-6,3,-7,8,7,4,-3,1}",
     "f32[2,2,1,2]{-1.650274,0.2062842,-1.218493,1.489269,1.031421,0.4125685,-0.4964231,0.2256468}"},
    {"MeanVarianceNormalization f32[2,3]{-2,9,6,-4,4,7} axes=[1]",
     "f32[2,3]{-1.364121,1.005141,0.358979,-1.36412,0.3589791,1.005141}"},
};

static const onnx_case refusals[] = {
    {"GroupNormalization f32[1,3] f32[3] f32[3] num_groups=2", "do not split", 21},
    {"InstanceNormalization f32[1,2,2] f32[3] f32[2]", "the scale"},
    {"LayerNormalization f32[2]", "no scale"},
    {"LpNormalization f32[2] p=3", "1 or 2"},
    {"MeanVarianceNormalization f32[2,2]", "outside rank"},
};
// clang-format on

ONNX_FAMILY(cases, refusals)

/* Convolutions, pools, pads and resizes. The values are those of ONNX Runtime or ONNX's reference.
 */
#include "tests/onnx_cases/cases.h"

// clang-format off
static const onnx_case cases[] = {
    {"Conv f32[2,1,3,1,2] f32[2,1,2,1,2]{4,-8,3,7,2,-2,8,6} f32[2]{10,20} strides=[2,1,1] "
     "pads=[1,0,0,0,0,0]",
     "f32[2,2,2,1,1]{17,41,26,80,77,77,110,164}"},
    {"Conv f32[1,2,3,1,1] f32[2,1,2,1,1]{-6,3,-7,-9} group=2 dilations=[2,1,1] pads=[0,0,0,1,0,0]",
     "f32[1,2,2,1,1]{6,-6,-66,-28}"},
    {"ConvTranspose f32[1,1,2,2] f32[1,1,2,2]{4,8,-1,1} f32[1]{100}",
     "f32[1,1,3,3]{100,104,108,108,127,125,98,99,103}"},
    {"ConvTranspose f32[1,2,3] f32[2,1,2]{4,5,1,-1} group=2 strides=[2] dilations=[2] pads=[1,0]",
     "f32[1,2,6]{0,4,0,13,0,10,0,1,0,1,0,-5}"},
    {"ConvTranspose f32[1,1,2]{1,2} f32[1,1,3]{1,4,3} f32[1]{100} strides=[2] output_padding=[1]",
     "f32[1,1,6]{101,104,105,108,106,100}"},
    {"ConvTranspose f32[1,1,2]{1,2} f32[1,1,3]{-5,-2,4} strides=[2] auto_pad='SAME_UPPER'",
     "f32[1,1,4]{-5,-2,-6,-4}"},
    {"ConvTranspose f32[1,1,2]{1,2} f32[1,1,3]{-5,7,6} strides=[2] auto_pad='SAME_LOWER'",
     "f32[1,1,4]{7,-4,14,12}"},
    {"ConvTranspose f32[1,1,2]{1,2} f32[1,1,3]{-6,7,-4} strides=[2] output_shape=[4]",
     "f32[1,1,4]{7,-16,14,-8}"},
    {"ConvTranspose f32[2,1,2,1,1]{9,4,5,-5} f32[1,2,3,1,1]{-4,-3,5,6,4,-2} strides=[2,1,1] "
     "pads=[1,0,0,0,0,0]",
     "f32[2,2,4,1,1]{-27,29,-12,20,36,6,16,-8,-15,45,15,-25,20,-40,-20,10}"},

    {"MaxPool f32[1,1,6]{-4,-5,5,-6,-7,-9} kernel_shape=[2] dilations=[2] strides=[2] pads=[1,0] "
     "ceil_mode=1",
     "f32[1,1,3]{-5,-5,-6}"},
    {"MaxPool "
     "f32[1,2,2,2,3]{-2,5,10,21,-7,-17,-10,-24,-11,-23,23,17,-3,9,-1,2,13,-22,-6,12,14,-19,-8,22} "
     "kernel_shape=[2,1,2]",
     "f32[1,2,1,2,2]{5,10,23,23,12,14,13,22}"},
    {"MaxPool f32[2,1,2,3]{-5,-12,1,3,-7,9,5,6,12,11,-10,-4} kernel_shape=[2,2]",
     "f32[2,1,1,2]{3,9,11,12} i64[2,1,1,2]{3,5,9,8}"},
    {"MaxPool f32[1,1,2,3]{-3,-4,1,3,9,6} kernel_shape=[2,2] pads=[0,1,0,0] storage_order=1",
     "f32[1,1,1,3]{3,9,9} i64[1,1,1,3]{1,3,3}"},
    {"MaxPool u8[1,1,4]{3,200,7,9} kernel_shape=[2] strides=[2]", "u8[1,1,2]{200,9}"},
    {"AveragePool f32[1,1,6]{-4,-2,2,-9,9,1} kernel_shape=[2] dilations=[2] pads=[1,1]",
     "f32[1,1,6]{-2,-1,-5.5,5.5,-4,9}"},
    {"AveragePool f32[1,1,6]{4,-2,-8,3,-7,9} kernel_shape=[2] dilations=[2] pads=[1,1] "
     "count_include_pad=1",
     "f32[1,1,6]{-1,-2,0.5,-7.5,6,-3.5}"},
    {"AveragePool f32[1,2,3,1,2] kernel_shape=[2,1,2] strides=[2,1,1] ceil_mode=1",
     "f32[1,2,2,1,1]{1.5,4.5,7.5,10.5}"},
    {"LpPool f32[1,1,4]{3,-4,5,12} kernel_shape=[2] strides=[2]", "f32[1,1,2]{5,13}"},
    {"LpPool f32[1,1,1,3]{-4,2,-5} kernel_shape=[1,2] pads=[0,1,0,0] p=3",
     "f32[1,1,1,3]{4,4.160168,5.104469}"},
    {"GlobalMaxPool f32[1,2,3]{7,8,-7,-8,-2,9}", "f32[1,2,1]{8,9}"},
    {"GlobalLpPool f32[1,2,2]{3,-4,1,2} p=1", "f32[1,2,1]{7,3}"},
    {"LRN f32[1,4,1,1]{-5,5,-1,-2} size=3 alpha=0.5 beta=0.5 bias=2.0",
     "f32[1,4,1,1]{-1.555427,1.543033,-0.3779645,-1.188177}"},

    {"Pad f32[2,2] i64[4]{1,0,0,1} f32[]{9}", "f32[3,3]{9,9,9,0,1,9,2,3,9}"},
    {"Pad f32[2,3] i64[2]{-1,2} - i64[1]{-1}", "f32[2,4]{1,2,0,0,4,5,0,0}"},
    {"Pad f32[2] pads=[1,0] value=7.0", "f32[3]{7,0,1}", 10},
    {"Pad i64[2]{5,6} i64[2]{0,1}", "i64[3]{5,6,0}"},
    {"Pad f32[1,2,1,3] i64[8]{0,0,0,2,0,0,0,1} mode='reflect'",
     "f32[1,2,1,6]{2,1,0,1,2,1,5,4,3,4,5,4}"},
    {"Pad f32[3] i64[2]{5,0} mode='reflect'", "f32[8]{1,0,1,2,1,0,1,2}"},
    {"Pad f32[2,2] i64[4]{1,0,0,2} mode='edge'", "f32[3,4]{0,1,1,1,0,1,1,1,2,3,3,3}"},
    {"Pad f32[3] i64[2]{4,1} mode='wrap'", "f32[8]{2,0,1,2,0,1,2,0}"},

    {"Resize f32[1,2,1,2] - f32[4]{1,1,2,1.5}", "f32[1,2,2,3]{0,0,1,0,0,1,2,2,3,2,2,3}"},
    {"Resize f32[5] - - i64[1]{3} nearest_mode='ceil' coordinate_transformation_mode='asymmetric'",
     "f32[3]{0,2,4}"},
    {"Resize i32[4] - - i64[1]{2} nearest_mode='round_prefer_ceil'", "i32[2]{1,3}"},
    {"Resize f32[3] - f32[1]{1.75} mode='linear' coordinate_transformation_mode='align_corners'",
     "f32[5]{0,0.5,1,1.5,2}"},
    {"Resize f32[1,1,2,2] - f32[4]{1,1,1,2} mode='linear'",
     "f32[1,1,2,4]{0,0.25,0.75,1,2,2.25,2.75,3}"},
    {"Resize f32[2,3]{1,-3,-5,2,6,-9} - - i64[1]{5} axes=[1] mode='linear' "
     "coordinate_transformation_mode='align_corners'",
     "f32[2,5]{1,-1,-3,-4,-5,2,4,6,-1.5,-9}"},
    {"Resize f32[1,4]{-9,1,2,-5} - f32[2]{1,0.6} mode='linear' "
     "coordinate_transformation_mode='half_pixel_symmetric'",
     "f32[1,2]{-2.333333,-0.3333328}"},
    {"Resize f32[1,4]{-9,8,-6,6} - - i64[2]{1,1} mode='linear' "
     "coordinate_transformation_mode='pytorch_half_pixel'",
     "f32[1,1]{-9}"},
    {"Resize f32[6]{-8,-5,3,-7,8,-4} - - i64[1]{2} mode='linear' antialias=1",
     "f32[2]{-4.444445,0.1111111}"},
    {"Resize f32[1,3]{1,-1,4} - f32[2]{1,2} mode='cubic'",
     "f32[1,6]{1.210938,0.3710938,-1.074219,-0.078125,2.796875,4.527344}"},
    {"Resize f32[1,3]{2,1,3} - f32[2]{1,2} mode='cubic' cubic_coeff_a=-0.5 exclude_outside=1",
     "f32[1,6]{2.088235,1.766423,1.083969,1.374046,2.59854,3.17647}"},
    {"Resize f32[5] f32[2]{0.5,1.25} - i64[1]{4} mode='linear' extrapolation_value=9.0 "
     "coordinate_transformation_mode='tf_crop_and_resize'",
     "f32[4]{2,3,4,9}"},
    {"Resize f32[2,4] - - i64[2]{2,2} keep_aspect_ratio_policy='not_larger'", "f32[1,2]{0,2}"},
    {"CenterCropPad f32[2,5] i64[2]{5,2}", "f32[5,2]{0,0,1,2,6,7,0,0,0,0}"},
    {"GridSample f32[2,2,2,2] f32[2,1,2,2]{0.25,-0.375,1.25,0,-1,1,0.125,0.75}",
     "f32[2,2,1,2]{1,0.5,5,1.5,2.5,7.96875,3.5,10.96875}"},
    {"GridSample f32[1,1,2,3]{8,-5,-8,-4,-2,5} f32[1,1,2,2]{0.375,-0.75,2.25,-1.5} mode='nearest' "
     "padding_mode='border'",
     "f32[1,1,1,2]{-8,-8}"},
    {"GridSample f32[1,1,2,3]{-5,-9,8,5,4,7} f32[1,1,2,2]{0.375,-0.75,2.25,-1.5} mode='bicubic' "
     "padding_mode='reflection' align_corners=1",
     "f32[1,1,1,2]{-1.876543,-7.606812}", 16},
    {"AffineGrid f32[2,2,3] i64[4]{2,1,1,2}", "f32[2,1,2,2]{2,3.5,2,6.5,5,6.5,11,15.5}"},
    {"Col2Im f32[1,4,3] i64[2]{1,3} i64[2]{1,2} pads=[0,1,0,1] dilations=[1,2]",
     "f32[1,2,1,3]{1,5,4,7,17,10}"},
    {"Resize f32[1,3] f32[2]{1,2} mode='linear'", "f32[1,6]{0,0.5,1,1.5,2,2}", 10},
    {"Upsample f32[1,2] f32[2]{1,2}", "f32[1,4]{0,0,1,1}", 9},
};

static const onnx_case refusals[] = {
    {"Conv f32[1,1,1,1,1,1] f32[1,1,1,1,1,1]", "1-D to 3-D only"},
    {"Conv f32[1,1,1,1,1] f32[1,1,2,1,1]", "does not fit a depth of 1"},
    {"Conv f32[1,1,3] f32[1,1,2] kernel_shape=[3]", "not that of its filter"},
    {"ConvTranspose f32[1,1,1] f32[1,1,2] pads=[1,1]", "leave no output"},
    {"ConvTranspose f32[1,1,1] f32[1,2,2] f32[1]", "the bias"},
    {"LpPool f32[1,1,2] kernel_shape=[1] p=0", "must be positive"},
    {"LRN f32[1,2]", "size is missing"},
    {"Pad f32[2,2] i64[2]{1,1}", "2 pads for 2 axes"},
    {"Pad f32[2] i64[2]{-2,-1}", "leave too little"},
    {"Pad f32[0] i64[2]{1,0} mode='edge'", "leave too little"},
    {"Pad f32[2] i64[2]{1e18,0}", "out of range"},
    {"Pad f32[2] i64[2]{1,1} mode='mirror'", "its mode, 'mirror'"},
    {"GridSample f32[1,1,2,2] f32[1,1,1,3]", "does not suit"},
    {"AffineGrid f32[1,2,2] i64[4]{1,1,2,2}", "theta must be"},
    {"Col2Im f32[1,2,3] i64[1]{3} i64[1]{2}", "2 blocks of 2"},
    {"CenterCropPad f32[2,2] i64[1]{1}", "a size for each"},
    {"Resize f32[2]", "either scales or sizes"},
    {"Resize f32[2] - f32[1]{1e30}", "a size of"},
    {"Resize f32[2] - f32[2]{1,1}", "2 entries, not 1"},
    {"Resize i32[2] - f32[1]{2} mode='linear'", "on integers"},
};
// clang-format on

ONNX_FAMILY(cases, refusals)

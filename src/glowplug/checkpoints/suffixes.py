"""What exporters append to a module's name to name each of its tensors."""

VALUES = (".weight", ".weight_packed")
# `weight_scale_inv` multiplies, in spite of its name.
WEIGHT_SCALES = (".weight_scale", ".weight_scale_inv")
# DeepSeek-V4's name for a weight's scale. Beside a float weight it is some other parameter.
SHORT_SCALE = ".scale"
SCALES = (*WEIGHT_SCALES, SHORT_SCALE)
# ModelOpt's name, then compressed-tensors'.
GLOBAL_SCALES = (".weight_scale_2", ".weight_global_scale")
INPUT_SCALES = (".input_scale", ".input_global_scale", ".activation_scale")
# compressed-tensors divides by these scales. All others multiply.
DIVISORS = (".weight_global_scale", ".input_global_scale")
ZERO_POINT = ".weight_zero_point"

# gpt-oss stores stacked experts as parameters, not modules, so these have no dot.
GPT_OSS_VALUES = "_blocks"
GPT_OSS_SCALES = "_scales"
GPT_OSS_BIAS = "_bias"

# To overlook one of these tensors would give a weight that looks right and is not.
UNSUPPORTED = {
    ".qweight": "AWQ and GPTQ weights",
    ".weight_g_idx": "weights with reordered groups",
    ".pre_quant_scale": "weights for smoothed inputs (AWQ, SmoothQuant)",
    ".svdquant_lora_a": "SVDQuant weights",
    ".weight.absmax": "bitsandbytes weights",
    ".bitmask": "packed sparse weights",
}

# The field of a `QuantizedWeight` that a tensor is for. The exception is a format with no block
# scales, whose global scale is stored under one of the names in `SCALES`.
FIELD_OF_SUFFIX = {
    **dict.fromkeys(VALUES, "values"),
    **dict.fromkeys(SCALES, "scales"),
    **dict.fromkeys(GLOBAL_SCALES, "global_scale"),
    **dict.fromkeys(INPUT_SCALES, "input_scale"),
}

# Every suffix that belongs to a weight, whether it is read, skipped or refused with a reason.
SUFFIXES = (
    *FIELD_OF_SUFFIX,
    *UNSUPPORTED,
    ZERO_POINT,
    ".weight_shape",
    GPT_OSS_VALUES,
    GPT_OSS_SCALES,
    GPT_OSS_BIAS,
)

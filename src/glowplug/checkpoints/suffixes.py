"""What exporters append to a module's name to name each of its tensors."""

# AWQ and GPTQ share these names.
QWEIGHT = ".qweight"
QSCALES = ".scales"
QZEROS = ".qzeros"
G_IDX = ".g_idx"

VALUES = (".weight", ".weight_packed", QWEIGHT)
# `weight_scale_inv` multiplies, in spite of its name. Names with `qscale` are Mistral's.
WEIGHT_SCALES = (".weight_scale", ".weight_scale_inv", ".qscale_weight")
# DeepSeek-V4's name for a weight's scale. Beside a float weight it is some other parameter.
SHORT_SCALE = ".scale"
SCALES = (*WEIGHT_SCALES, SHORT_SCALE)
# ModelOpt's name, then compressed-tensors'.
GLOBAL_SCALES = (".weight_scale_2", ".weight_global_scale")
INPUT_SCALES = (
    ".input_scale",
    ".input_global_scale",
    ".activation_scale",
    # The first FP8 exports.
    ".act_scale",
    # Quark's NVFP4.
    ".input_scale_2",
    ".qscale_act",
)
# compressed-tensors divides by these scales. All others multiply.
DIVISORS = (".weight_global_scale", ".input_global_scale")
ZERO_POINT = ".weight_zero_point"
INPUT_ZERO_POINT = ".input_zero_point"
WEIGHT_G_IDX = ".weight_g_idx"
WEIGHT_SHAPE = ".weight_shape"

# gpt-oss stores stacked experts as parameters, not modules, so these have no dot.
GPT_OSS_VALUES = "_blocks"
GPT_OSS_SCALES = "_scales"
GPT_OSS_BIAS = "_bias"

# To overlook one of these tensors would give a weight that looks right and is not.
UNSUPPORTED = {
    ".pre_quant_scale": "weights for smoothed inputs (AWQ, SmoothQuant)",
    ".input_quantizer._pre_quant_scale": "weights for smoothed inputs (AWQ, SmoothQuant)",
    ".input_rotation": "weights for rotated inputs",
    ".svdquant_lora_a": "SVDQuant weights",
    ".weight.absmax": "bitsandbytes weights",
    ".bitmask": "packed sparse weights",
}

# The field of a `QuantizedWeight` that a tensor is for. The exception is a format with no block
# scales, whose global scale is stored under one of the names in `SCALES`.
FIELD_OF_SUFFIX = {
    **dict.fromkeys(VALUES, "values"),
    **dict.fromkeys((*SCALES, QSCALES), "scales"),
    **dict.fromkeys(GLOBAL_SCALES, "global_scale"),
    **dict.fromkeys(INPUT_SCALES, "input_scale"),
}
# The same for the tensors that only int4 has a use for.
GROUP_FIELD_OF_SUFFIX = {
    **dict.fromkeys((ZERO_POINT, QZEROS), "zero_points"),
    **dict.fromkeys((WEIGHT_G_IDX, G_IDX), "input_order"),
}

# Other stacked experts are parameters too, whose scales have the usual names after an underscore.
DOTTED_OF_FLAT = {
    **{
        suffix.replace(".", "_"): suffix
        for suffix in (*FIELD_OF_SUFFIX, ZERO_POINT, WEIGHT_G_IDX, WEIGHT_SHAPE)
        if suffix not in (QWEIGHT, QSCALES)
    },
    # transformers' own FP8 experts.
    "_scale_inv": ".weight_scale_inv",
}

# Every suffix that belongs to a weight, whether it is read, skipped or refused with a reason.
SUFFIXES = (
    *FIELD_OF_SUFFIX,
    *UNSUPPORTED,
    *DOTTED_OF_FLAT,
    *GROUP_FIELD_OF_SUFFIX,
    INPUT_ZERO_POINT,
    WEIGHT_SHAPE,
    GPT_OSS_VALUES,
    GPT_OSS_SCALES,
    GPT_OSS_BIAS,
)

# The names of the scales of a KV cache, under the attention module. `kv_scale` stands for both.
KV_SCALES = {
    spelling.format(kind): f"{kind}_scale"
    for kind in ("k", "v", "kv")
    for spelling in (
        # compressed-tensors, and the first FP8 exports.
        "{}_scale",
        # ModelOpt, which puts them on a projection.
        "{0}_proj.{0}_scale",
        "qkv_proj.{}_scale",
        "qkqkv_proj.{}_scale",
        # Quark, and compressed-tensors' older exports.
        "{}_proj.output_scale",
        # Models that were saved from vLLM.
        "attn.{}_scale",
        "attn._{}_scale",
        "_{}_scale",
        # Hunyuan.
        "{}_cache.scale",
        # Mistral.
        "{}_fake_quantizer.qscale_act",
    )
}
# A regex for the ends of names that exporters write, and that a model need have no place for.
UNUSED_REGEX = "|".join(
    [
        *(name.replace(".", r"\.") for name in KV_SCALES),
        # Queries, attention probabilities and outputs are never quantized here.
        r"_?(q|prob|prob_output|output)_scale|q\.scale|q_fake_quantizer\.qscale_act",
        r"(q|k|v|kv|prob|prob_output|output)_zero_point",
        # FBGEMM's upper bound on dynamic input scales.
        r"input_scale_ub",
        # What is left of ModelOpt's calibration.
        r"(input|weight|output|[qkv]_bmm)_quantizer\._(amax|scale|double_scale)",
    ]
)

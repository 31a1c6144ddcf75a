"""Each listed wrapper does what `models/wrappers.py` says of it, and no other one is paged."""

import ast
import copy
import inspect

import pytest
import torch

import glowplug as gp
from glowplug.models.wrappers import CAUSAL_WRAPPERS, KNOWN_WRAPPERS
from tests.hf.media.support import CASES, prompt, prompt_logits, stock_model
from tests.hf.support import SIZES, error, transformers

media = pytest.importorskip("glowplug.hf.media")


def meta_model(model_type):
    """Build the default config, with one block in its decoder and in each tower."""
    if model_type in CASES:
        return stock_model(model_type).to("meta")
    config = transformers.AutoConfig.for_model(model_type)
    for name in config.sub_configs:
        part = getattr(config, name)
        for key in "num_hidden_layers", "depth":
            if isinstance(vars(part or config).get(key), int):
                setattr(part, key, 1)
    config.get_text_config().pad_token_id = 0
    if model_type == "aya_vision":
        # The default does not divide the tower's width.
        config.vision_config.num_attention_heads = 16
    auto = transformers.AutoModelForImageTextToText
    if type(config) not in auto._model_mapping:
        auto = transformers.AutoModelForSeq2SeqLM
    with torch.device("meta"):
        try:
            return auto.from_config(config).eval()
        except ImportError as missing:
            pytest.skip(str(missing).strip().splitlines()[0])


@pytest.mark.full
@pytest.mark.parametrize("model_type", sorted(KNOWN_WRAPPERS))
def test_a_step_of_text_reads_nothing_on_the_host_and_skips_the_towers(model_type):
    model, received = meta_model(model_type), {}
    decoder = model.get_decoder()
    assert media.why_not_paged(model, decoder) is None
    for module in media.tower_modules(model, decoder):
        module.register_forward_pre_hook(lambda *_: pytest.fail("a tower has run"))

    class DecoderReachedError(Exception):
        pass

    def stop(module, args, kwargs):
        received.update(kwargs)
        raise DecoderReachedError

    decoder.register_forward_pre_hook(stop, with_kwargs=True)
    # Reading a meta tensor's values raises.
    ids, positions = torch.empty(2, 2, 1, dtype=torch.long, device="meta")
    mask = torch.empty_like(ids) if model_type in CAUSAL_WRAPPERS else {}
    with pytest.raises(DecoderReachedError):
        model(input_ids=ids, position_ids=positions, attention_mask=mask, glowplug_step="given")
    assert received["attention_mask"] is mask
    assert received["position_ids"] is positions
    assert received["glowplug_step"] == "given"

    if model_type in CAUSAL_WRAPPERS:
        # Nor does it make or change a mask when it has media.
        for wrapper in model, model.base_model:
            source = inspect.getsource(inspect.unwrap(type(wrapper).forward))
            for node in ast.walk(ast.parse(f"if True:\n{source}")):
                if isinstance(node, ast.Name):
                    assert not (node.id.startswith("create_") and "mask" in node.id)
                    assert node.id != "attention_mask" or isinstance(node.ctx, ast.Load)


def test_a_wrapper_with_other_masks_keeps_transformers_attention():
    config = transformers.AutoConfig.for_model(
        "paligemma",
        text_config={**SIZES, "model_type": "gemma", "use_bidirectional_attention": False},
        vision_config={**CASES["gemma3"][2], "model_type": "siglip_vision_model"},
        image_token_index=90,
        projection_dim=64,
    )
    stock = transformers.AutoModelForImageTextToText.from_config(config).eval()
    with pytest.warns(gp.errors.UnsupportedWarning, match="paligemma may need masks"):
        model = gp.hf.convert(copy.deepcopy(stock))
    assert not any(isinstance(module, gp.PagedAttention) for module in model.modules())


def test_so_does_a_class_that_only_borrows_a_known_config():
    stock = stock_model("llava")

    class Inner(transformers.PreTrainedModel):
        def __init__(self, inner):
            super().__init__(inner.config)
            self.language_model = inner.language_model

    model = copy.deepcopy(stock)
    model.model = Inner(model.model)
    assert "Inner may need masks" in media.why_not_paged(model, model.model.language_model)

    model = copy.deepcopy(stock)
    model.__class__ = type("Subclass", (type(stock),), {})
    inputs = prompt("llava")
    gp.hf.convert(model)
    assert not model.glowplug_report.unsupported
    assert error(prompt_logits(model, inputs), prompt_logits(stock, inputs)) < 1e-4

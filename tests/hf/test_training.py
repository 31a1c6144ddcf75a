"""Training adapters on a whole model, against the same adapters on decoded weights."""

import pytest
import torch

import glowplug as gp
from tests.hf.adapter_support import (
    ATTENTION,
    MLP,
    adapted_pair,
    gradients_of,
    lora,
    peft,
    quantized_and_decoded,
    record_on_tapes,
)
from tests.hf.support import FAMILIES, cache_of, error, padded, transformers
from tests.hf.test_generation import CACHE
from tests.support import BF16, FORMATS

full = pytest.mark.full
pytestmark = pytest.mark.filterwarnings("ignore:.*gradient_checkpointing:FutureWarning")


def with_labels(batch):
    """Neither padding nor the token after it is scored."""
    mask = batch["attention_mask"].bool()
    return batch | {"labels": batch["input_ids"].masked_fill(~(mask & mask.roll(1, 1)), -100)}


def errors_of(ours, theirs, batch):
    """Return the errors of the tokens' logits and of the adapters' gradients."""
    kept = batch.get("attention_mask", torch.ones_like(batch["input_ids"])).bool()
    results = []
    for model in ours, theirs:
        output = model(
            **{k: v.to(model.device) if torch.is_tensor(v) else v for k, v in batch.items()}
        )
        output.loss.backward()
        results.append((output.logits.detach().cpu()[kept], gradients_of(model)))
    return [error(*pair) for pair in zip(*results, strict=True)]


def config_for(family, **options):
    has_experts = family in ("qwen3_moe", "mixtral", "granitemoe", "gpt_oss")
    return lora(ATTENTION if has_experts else ATTENTION + MLP, **options)


@pytest.mark.parametrize(
    ("family", "form"),
    [
        ("gemma2", "nvfp4"),
        ("gpt_oss", "mxfp4"),
        *(pytest.param(f, form, marks=full) for f in ("llama", "qwen3_moe") for form in FORMATS),
        *(pytest.param(family, "fp8_block", marks=full) for family in FAMILIES),
    ],
)
def test_logits_and_gradients_match(family, form):
    ours, theirs = adapted_pair(*quantized_and_decoded(family, form), config_for(family))
    for lengths in (9, 9), (9, 2, 5):
        assert max(errors_of(ours, theirs, with_labels(padded(*lengths)))) < 1e-4


def test_packed_sequences_and_padding_on_the_right():
    ours, theirs = adapted_pair(*quantized_and_decoded("qwen3"), config_for("qwen3"))
    ids = torch.randint(2, 96, (2, 11))
    positions = torch.tensor([[0, 1, 2, *range(8)], [*range(11)]])
    packed = {"input_ids": ids, "position_ids": positions, "use_cache": False, "labels": ids}
    right = with_labels({name: tensor.flip(1) for name, tensor in padded(9, 4).items()})
    for batch in packed, right:
        assert max(errors_of(ours, theirs, batch)) < 1e-4


@pytest.mark.parametrize("reentrant", [False, pytest.param(True, marks=full)])
def test_checkpointing_gives_the_same_gradients_and_leaves_other_caches_alone(reentrant):
    ours, theirs = adapted_pair(*quantized_and_decoded("llama"), lora(MLP))
    ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    ours.enable_input_require_grads()
    batch, ids = with_labels(padded(9, 4)), torch.randint(2, 96, (2, 7))
    loss = ours.train()(**batch, use_cache=False).loss
    with torch.no_grad():
        # This takes the pages that the training step has given back.
        cache = cache_of(ours(ids[:, :-1], use_cache=True))
    loss.backward()
    theirs(**batch).loss.backward()
    assert error(gradients_of(ours), gradients_of(theirs)) < 1e-4
    with torch.no_grad():
        found = ours(ids[:, -1:], **{CACHE: cache}).logits
        assert error(found, theirs(ids).logits[:, -1:]) < 1e-4


@pytest.mark.parametrize("targets", [["q_proj"], ["v_proj"]])
def test_a_step_goes_on_from_one_with_gradients_but_has_no_backward_pass(targets, monkeypatch):
    events = record_on_tapes(monkeypatch)
    model, stock = quantized_and_decoded("llama", sizes={"num_hidden_layers": 1})
    (ours, theirs), ids = adapted_pair(model, stock, lora(targets)), torch.randint(2, 96, (1, 6))
    gp.warm_up(ours, cudagraph_capture_sizes=[1], max_seq_len=16)
    logits = ours(ids[:, -1:], **{CACHE: cache_of(ours(ids[:, :-1]))}).logits
    assert events == ["capture"]
    assert error(logits.detach(), theirs(ids).logits[:, -1:].detach()) < 1e-4
    with pytest.raises(RuntimeError, match=r"no backward pass.*cache is empty"):
        logits.sum().backward()


@full
def test_attention_dropout_applies_in_training():
    model, _ = quantized_and_decoded("llama", sizes={"attention_dropout": 0.5})
    ours, ids = peft.get_peft_model(model, lora()), torch.randint(2, 96, (1, 9))
    assert torch.equal(ours.eval()(ids).logits, ours(ids).logits)
    assert not torch.equal(ours.train()(ids).logits, ours(ids).logits)


@full
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_a_compiled_model_has_the_same_gradients(family):
    torch.compiler.reset()
    ours, theirs = adapted_pair(*quantized_and_decoded(family), config_for(family))
    ours.compile(backend="aot_eager")
    assert max(errors_of(ours, theirs, with_labels(padded(9, 4)))) < 1e-4


def losses_of_training(model, steps=8, autocast=False):
    batch = {name: t.to(model.device) for name, t in with_labels(padded(9, 4)).items()}
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-2)
    losses = []
    for _ in range(steps):
        with torch.autocast(model.device.type, BF16, enabled=autocast):
            loss = model.train()(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize(
    ("family", "prepare", "autocast"),
    [
        ("qwen3_moe", True, False),
        *(
            pytest.param(family, prepare, autocast, marks=full)
            for family in ("llama", "gpt_oss")
            for prepare in (False, True)
            for autocast in (False, True)
        ),
    ],
)
def test_a_few_steps_lower_the_loss_of_a_16_bit_model(family, prepare, autocast):
    model, _ = quantized_and_decoded(family, dtype=BF16, ignore=["*.0.self_attn.o_proj"])
    ids = torch.randint(2, 96, (1, 5))
    plain = model(ids).logits
    if prepare:
        model = peft.prepare_model_for_kbit_training(model)
    ours = peft.get_peft_model(model, config_for(family, init_lora_weights=True))
    losses = losses_of_training(ours, autocast=autocast)
    assert losses[-1] < 0.8 * losses[0]
    with ours.eval().disable_adapter(), torch.no_grad():
        assert error(ours(ids).logits, plain.float()) < 0.1
        assert ours.generate(input_ids=ids, max_new_tokens=2).shape == (1, 7)


@full
@pytest.mark.parametrize("through_peft_model", [True, False])
def test_trainer_trains_and_saves_an_adapter(through_peft_model, tmp_path):
    pytest.importorskip("accelerate")
    _, stock = quantized_and_decoded("llama")
    stock.save_pretrained(tmp_path / "base")
    model = gp.hf.load(tmp_path / "base", quantize="nvfp4", device="cpu")
    config = lora("all-linear", init_lora_weights=True)
    if through_peft_model:
        model = peft.get_peft_model(peft.prepare_model_for_kbit_training(model), config)
    else:
        model.add_adapter(config)
    ids = torch.randint(2, 96, (2, 9))
    arguments = transformers.TrainingArguments(
        tmp_path / "out",
        max_steps=8,
        learning_rate=1e-2,
        logging_steps=1,
        bf16=True,
        gradient_checkpointing=True,
        use_cpu=True,
        report_to=[],
    )
    data = [{"input_ids": row, "labels": row} for row in ids]
    trainer = transformers.Trainer(model, arguments, train_dataset=data)
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert losses[-1] < 0.9 * losses[0]

    trained = peft.PeftModel.from_pretrained(stock, tmp_path / "out" / "checkpoint-8")
    with torch.no_grad():
        assert trained(ids, labels=ids).loss < 0.9 * losses[0]


@full
def test_two_padded_batches_share_a_checkpointed_backward_pass():
    """As in preference training, where the frozen model runs in between."""
    batches = [with_labels(padded(*lengths)) for lengths in ((9, 3, 5), (2, 9, 7), (4, 9, 2))]
    gradients = []
    for model in adapted_pair(*quantized_and_decoded("llama"), config_for("llama")):
        model.train().gradient_checkpointing_enable()
        loss = model(**batches[0]).loss - model(**batches[1]).loss
        with torch.no_grad(), model.disable_adapter():
            model(**batches[2])
        loss.backward()
        gradients.append(gradients_of(model))
    assert error(*gradients) < 1e-4

"""A user's code around a step still runs, although graphs and the greedy loop skip Python."""

from functools import wraps

import pytest
import torch

from tests.hf.support import error, padded, transformers
from tests.hf.test_decode_step import reads, warmed  # noqa: F401
from tests.hf.test_generation import pair, replays  # noqa: F401

pytestmark = pytest.mark.usefixtures("replays")


def counted(function, calls):
    @wraps(function)
    def wrapper(*args, **kwargs):
        calls.append(1)
        return function(*args, **kwargs)

    return wrapper


def own_class(model):
    """Move the model to a subclass, as libraries that add behaviour to a model do."""
    model.__class__ = type("Subclass", (type(model),), {})
    return type(model)


@pytest.mark.parametrize(
    ("find_owner", "name", "num_calls"),
    [
        (lambda model: model, "forward", 3),
        (type, "forward", 3),
        (own_class, "forward", 3),
        (own_class, "__call__", 3),
        (lambda _: transformers.GenerationMixin, "prepare_inputs_for_generation", 3),
        (lambda _: transformers.GenerationMixin, "_sample", 1),
    ],
    ids=["instance", "class", "subclass", "call", "mixin", "loop"],
)
def test_a_wrapper_runs_at_every_step(find_owner, name, num_calls, monkeypatch, request):
    (model, stock), batch, calls = warmed(), padded(5, 3), []
    expected = stock.generate(**batch, max_new_tokens=3)
    # The stand-in for a graph runs Python again. A real one does not, so this graph must not run.
    if name == "forward" and find_owner in (type, own_class):
        graph = model.model.forward.state.current_graphs(with_head=True).for_rows(2)
        monkeypatch.setitem(vars(graph), "replay", None)
    owner, greedy_steps = find_owner(model), request.getfixturevalue("reads")

    with monkeypatch.context() as patch:
        patch.setattr(owner, name, counted(getattr(owner, name), calls))
        assert torch.equal(model.generate(**batch, max_new_tokens=3), expected)
    assert (len(calls), greedy_steps) == (num_calls, [])


def test_a_mask_that_a_hook_changes_in_generate_is_not_ignored():
    model, _ = warmed()

    def hide_first_token(module, args, kwargs):
        if kwargs["input_ids"].shape[1] == 1:
            kwargs["attention_mask"] = kwargs["attention_mask"].index_fill(1, torch.tensor(0), 0)
        return args, kwargs

    model.register_forward_pre_hook(hide_first_token, with_kwargs=True)
    with pytest.raises(ValueError, match="differs from the one"):
        model.generate(**padded(5, 3), max_new_tokens=3)


def test_a_hook_may_run_the_model_on_another_prompt():
    model, stock = pair("llama", cache_tokens=512)
    outer, inner = torch.randint(96, (2, 1, 7))
    inner_logits = []

    def run_once(*_):
        handle.remove()
        inner_logits.append(model(inner).logits)

    handle = model.model.layers[0].register_forward_hook(run_once)
    assert error(model(outer).logits, stock(outer).logits) < 1e-4
    assert error(inner_logits[0], stock(inner).logits) < 1e-4

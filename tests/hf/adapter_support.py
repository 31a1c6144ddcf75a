"""A model on Glowplug and its twin with decoded weights, LoRA adapters for both, and graphs."""

import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import glowplug as gp
from tests.hf.support import tiny

peft = pytest.importorskip("peft")

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
MLP = ["gate_proj", "up_proj", "down_proj"]


def quantized_and_decoded(family, form="nvfp4", dtype=torch.float32, sizes=None, **options):
    """The second is stock transformers in float32 on the CPU, with the first one's weights."""
    stock = tiny(family, **sizes or {}).to(dtype)
    model = gp.hf.convert(copy.deepcopy(stock), quantize=form, **options)
    stock.float()
    for path, layer in model.named_modules():
        if not isinstance(layer, gp.Linear | gp.MoE):
            continue
        dense = {role: weight.to("cpu").dequantize() for role, weight in layer.unpack().items()}
        if isinstance(layer, gp.Linear):
            stock.get_submodule(path).weight.data = dense["weight"].clone()
            continue
        experts = stock.get_submodule(path.removesuffix(".moe"))
        if family == "gpt_oss":
            gate_up = torch.stack([dense["gate"].mT, dense["up"].mT], -1).flatten(-2)
            down = dense["down"].mT
        else:
            gate_up, down = torch.cat([dense["gate"], dense["up"]], 1), dense["down"]
        experts.gate_up_proj.data, experts.down_proj.data = gate_up, down.contiguous()
    return model, stock


def lora(targets=ATTENTION, **options):
    """A config whose adapter starts with random weights, so that it has an effect."""
    defaults = {"r": 4, "init_lora_weights": False, "task_type": "CAUSAL_LM"}
    return peft.LoraConfig(target_modules=copy.copy(targets), **defaults | options)


def save_adapter(folder, stock, config):
    """Make an adapter for the dense model, as its publisher would."""
    peft.get_peft_model(copy.deepcopy(stock), config).save_pretrained(folder)
    return str(folder)


def adapted_pair(model, stock, config):
    """Give both models one new adapter."""
    theirs = peft.get_peft_model(stock, copy.deepcopy(config))
    ours = peft.get_peft_model(model, config)
    state = peft.get_peft_model_state_dict(theirs, save_embedding_layers=False)
    peft.set_peft_model_state_dict(ours, state)
    return ours, theirs


def gradients_of(model):
    """Return the gradients of all trained parameters in one vector, and clear them."""
    found = [p.grad.flatten().float().cpu() for p in model.parameters() if p.requires_grad]
    model.zero_grad()
    return torch.cat(found)


def step_logits(model, batch, **options):
    """The logits of a prefill and three decode steps, whose tokens do not depend on them."""
    options |= {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    batch = {name: tensor.to(model.device) for name, tensor in batch.items()}
    output = model.generate(**batch, **options, sequence_bias=[[[5], 1e4]])
    return torch.stack(output.logits).float().cpu()


class Tape(TorchDispatchMode):
    """Like a CUDA graph on the CPU: a replay runs no Python of the model, only the same operators.

    They get the same numbers as arguments, and read and write the same memory.
    """

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op is not torch.ops.aten._local_scalar_dense.default, "a graph reads on the host"
        result = op(*args, **kwargs or {})
        if not op.is_view:
            # An alias keeps the memory that a parameter had, even if it is given other data.
            args = [each.detach() if isinstance(each, torch.Tensor) else each for each in args]
            self.calls.append((op, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        for op, args, kwargs, result in self.calls:
            for old, new in zip(tree_leaves(result), tree_leaves(op(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and not op._schema.is_mutable:
                    old.copy_(new)


def record_on_tapes(monkeypatch):
    """Put tapes in the place of CUDA graphs. Return a list that gains each capture and replay."""
    events = []

    class Recorder:
        supports = staticmethod(lambda device: True)

        def __init__(self, device):
            events.append("capture")

        def __call__(self, run):
            run()
            with Tape() as tape:
                output = run()
            return lambda: (events.append("replay"), tape.replay()), output

    monkeypatch.setattr("glowplug.hf.graphs.CudaRecorder", Recorder)
    return events


def switching_steps(first, second):
    """Yield a name, and a change for a `PeftModel` that has the adapter saved in `first`."""
    from peft.helpers import rescale_adapter_scale
    from peft.utils.hotswap import hotswap_adapter, prepare_model_for_compiled_hotswap

    def scale(model):
        for module in model.modules():
            if isinstance(module, peft.tuners.lora.LoraLayer):
                module.set_scale("default", 3.0)

    def train_in_place(model):
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                parameter.data.mul_(-1.5)

    def replace_data(model):
        for name, parameter in model.named_parameters():
            if "lora_A" in name:
                parameter.data = parameter.data.flip(0)

    def swap_in(folder):
        return lambda model: hotswap_adapter(model, folder, "default", torch_device="cpu")

    yield "as loaded", lambda model: None
    yield "disabled", lambda model: model.disable_adapter()
    yield "rescaled for a while", lambda model: rescale_adapter_scale(model, 0.25)
    yield "scaled", scale
    yield "trained", train_in_place
    yield "new data", replace_data
    yield "hot swap", swap_in(second)
    yield "tensor scales", prepare_model_for_compiled_hotswap
    yield "hot swap of a tensor scale", swap_in(first)
    yield "another loaded", lambda model: model.load_adapter(second, "other", torch_device="cpu")
    yield "switched", lambda model: model.set_adapter("other")
    yield "both", lambda model: model.base_model.set_adapter(["default", "other"])
    yield "switched back", lambda model: model.set_adapter("default")
    yield "deleted", lambda model: model.delete_adapter("other")
    yield "unloaded", lambda model: model.unload()

"""An RL loop: an FP8 copy of a model samples, the dense model learns, and its weights go back.

The model is tiny and starts from random weights. It is rewarded for each even token.
"""

import copy

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import glowplug as gp

BATCH, NEW_TOKENS = 16, 6
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)

config = LlamaConfig(
    vocab_size=32,
    hidden_size=128,
    intermediate_size=256,
    num_hidden_layers=2,
    num_attention_heads=2,
    eos_token_id=None,
)
trainer = LlamaForCausalLM(config).to(device)
optimizer = torch.optim.Adam(trainer.parameters(), lr=3e-3)

sampler = gp.hf.convert(copy.deepcopy(trainer).bfloat16(), quantize="fp8_block")
gp.warm_up(sampler, max_tokens=512, cudagraph_capture_sizes=[BATCH], max_seq_len=4096)
manager = gp.WeightManager(sampler)
prompts = torch.full((BATCH, 1), config.bos_token_id, device=device)

for step in range(10):
    with gp.freeze():
        ids = sampler.generate(prompts, do_sample=True, max_new_tokens=NEW_TOKENS)
    rewards = (ids[:, 1:] % 2 == 0).float()

    # REINFORCE, with the batch's mean as the baseline.
    policy = torch.distributions.Categorical(logits=trainer(ids[:, :-1]).logits)
    loss = -(policy.log_prob(ids[:, 1:]) * (rewards - rewards.mean())).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

    # The weights are quantized on the way, into the storage that the CUDA graphs point to.
    with gp.freeze():
        report = manager.reload(trainer.state_dict())
    print(f"step {step}: reward {rewards.mean():.2f}, graphs valid: {report.graphs_valid}")

"""An RL loop: an FP8 copy of a model samples, the original learns, and its weights go back.

The model is tiny and starts from random weights. It is rewarded for each even token.
See docs/reloading.md.
"""

import copy

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import glowplug as gp

STEPS = 10
BATCH_SIZE = 16
NEW_TOKENS = 6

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
gp.warm_up(sampler, max_tokens=512, cudagraph_capture_sizes=[BATCH_SIZE], max_seq_len=4096)
manager = gp.WeightManager(sampler)


def train(sequences: torch.Tensor, rewards: torch.Tensor) -> None:
    """Take one step of REINFORCE, with the batch's mean reward as the baseline."""
    inputs, sampled_tokens = sequences[:, :-1], sequences[:, 1:]
    policy = torch.distributions.Categorical(logits=trainer(inputs).logits)
    advantages = rewards - rewards.mean()
    loss = -(policy.log_prob(sampled_tokens) * advantages).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


prompts = torch.full((BATCH_SIZE, 1), config.bos_token_id, device=device)
for step in range(STEPS):
    with gp.freeze():
        sequences = sampler.generate(prompts, do_sample=True, max_new_tokens=NEW_TOKENS)

    is_even = sequences[:, 1:] % 2 == 0
    rewards = is_even.float()
    train(sequences, rewards)

    # The weights are quantized on the way, into the storage that the CUDA graphs point to.
    with gp.freeze():
        report = manager.reload(trainer.state_dict())
    print(f"step {step}: reward {rewards.mean():.2f}, graphs valid: {report.graphs_valid}")

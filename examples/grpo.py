"""TRL's GRPO trainer, with rollouts from an FP8 copy of the model on Glowplug.

The copy sleeps while the trainer learns. For each step it wakes, takes the trainer's weights with
the LoRA adapter merged in, and samples. The model is tiny and starts from random weights. It is
rewarded for even numbers. This needs `pip install trl peft`. See docs/rl.md.
"""

import copy
import os
import tempfile

import torch
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
from trl import GRPOConfig, GRPOTrainer

import glowplug as gp

STEPS = 5
BATCH_SIZE = 32
NEW_TOKENS = 6
WORDS = ["<pad>", "<eos>", *map(str, range(30))]

# TRL warns that `rollout_func` is experimental.
os.environ.setdefault("TRL_EXPERIMENTAL_SILENCE", "1")
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)

words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "<pad>"))
words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
tokenizer = PreTrainedTokenizerFast(
    tokenizer_object=words, pad_token="<pad>", eos_token="<eos>", padding_side="left"
)
config = LlamaConfig(
    vocab_size=len(WORDS),
    hidden_size=128,
    intermediate_size=256,
    num_hidden_layers=2,
    num_attention_heads=2,
    pad_token_id=tokenizer.pad_token_id,
    bos_token_id=None,
    eos_token_id=tokenizer.eos_token_id,
)
policy = LlamaForCausalLM(config).to(device)

sampler = gp.hf.convert(copy.deepcopy(policy).bfloat16(), quantize="fp8_channel")
gp.warm_up(sampler, max_tokens=512, cudagraph_capture_sizes=[BATCH_SIZE], max_seq_len=512)
manager = gp.WeightManager(sampler)
gp.sleep(sampler, keep_weights=False)

# For each step, the mean difference between the sampler's log-probabilities and the trainer's.
gaps: list[float] = []


def log_probs_of(tokens: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
    return logits.float().log_softmax(-1).gather(-1, tokens[..., None])[..., 0]


@torch.no_grad()
def rollout(prompts: list[str], trainer: GRPOTrainer) -> dict[str, list]:
    """Sample one completion for each prompt. TRL has repeated the prompts of a group already."""
    inputs = tokenizer(prompts, padding=True, return_tensors="pt").to(device)
    with gp.freeze():
        gp.wake(sampler)
        with manager.updating() as update:
            update.add(trainer.model)
        output = sampler.generate(
            **inputs,
            do_sample=True,
            top_k=0,
            max_new_tokens=NEW_TOKENS,
            output_logits=True,
            return_dict_in_generate=True,
        )
    gp.sleep(sampler, keep_weights=False)

    tokens = output.sequences[:, inputs.input_ids.shape[1] :]
    log_probs = log_probs_of(tokens, torch.stack(output.logits, dim=1))
    # A completion ends with its first <eos>, and `generate` pads it from there.
    is_eos = tokens == tokenizer.eos_token_id
    in_completion = is_eos.cumsum(1) - is_eos.long() == 0
    in_prompt = inputs.attention_mask.bool()

    # A real run would skip this check, which costs a forward pass.
    mask = torch.cat([in_prompt, in_completion], dim=1)
    logits = trainer.model(output.sequences, attention_mask=mask).logits
    expected = log_probs_of(tokens, logits[:, -tokens.shape[1] - 1 : -1])
    gaps.append(float((log_probs - expected)[in_completion].abs().mean()))

    return {
        "prompt_ids": unpadded(inputs.input_ids, in_prompt),
        "completion_ids": unpadded(tokens, in_completion),
        "logprobs": unpadded(log_probs, in_completion),
    }


def unpadded(batch: torch.Tensor, mask: torch.Tensor) -> list[list]:
    return [row[is_real].tolist() for row, is_real in zip(batch, mask, strict=True)]


def even_numbers(completions: list[str], **_: object) -> list[float]:
    """The share of the tokens that are even numbers."""
    return [sum(int(word) % 2 == 0 for word in text.split()) / NEW_TOKENS for text in completions]


with tempfile.TemporaryDirectory() as folder:
    trainer = GRPOTrainer(
        model=policy,
        processing_class=tokenizer,
        reward_funcs=even_numbers,
        rollout_func=rollout,
        train_dataset=Dataset.from_dict({"prompt": [f"{n} {n + 1}" for n in range(24)]}),
        peft_config=LoraConfig(r=8, target_modules="all-linear", modules_to_save=["lm_head"]),
        args=GRPOConfig(
            output_dir=folder,
            max_steps=STEPS,
            per_device_train_batch_size=BATCH_SIZE,
            num_generations=8,
            max_completion_length=NEW_TOKENS,
            learning_rate=2e-2,
            use_cpu=device == "cpu",
            bf16=False,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        ),
    )
    trainer.train()

rewards = [entry["reward"] for entry in trainer.state.log_history if "reward" in entry]
for step, (reward, gap) in enumerate(zip(rewards, gaps, strict=True)):
    print(f"step {step}: reward {reward:.2f}, log-probabilities differ by {gap:.4f}")

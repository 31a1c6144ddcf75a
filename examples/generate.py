"""Generate text with a transformers model, quantized to FP8 while it loads.

See docs/serving.md.
"""

from transformers import AutoTokenizer

import glowplug as gp

name = "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(name)
model = gp.hf.load(name, quantize="fp8_channel")  # on the GPU, if there is one

# Compile and load every kernel that a call of up to 512 tokens can need.
gp.warm_up(model, max_tokens=512)

inputs = tokenizer("The planets are Mercury, Venus,", return_tensors="pt").to(model.device)
with gp.freeze():  # a compile now raises gp.LateCompileError
    output = model.generate(**inputs, max_new_tokens=6)
print(tokenizer.decode(output[0]))

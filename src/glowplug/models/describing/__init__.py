"""Describe a model whose family is not in the table, by building it on the meta device.

Only the installed transformers builds it. No code from the model's folder is ever run.

1. `limits.py` refuses a config that would take too long to build, and `skeleton.py` builds it.
   `fetching.py` sees to it that nothing is downloaded meanwhile.
2. `modules.py` lists its layers, which `structure.py` recognises.
3. `experts.py` and `attention.py` find out what those modules compute. They run them on meta
   tensors, under the mode in `tracing.py`. `attention_function.py` tries attention on values.

All files but `limits.py` import transformers, so known families never import them.
"""

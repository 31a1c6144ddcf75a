"""Runs the decoder blocks of a transformers model as `DecoderBlock`s.

families.py     the transformers classes whose arithmetic is known
originals.py    whether a module is one of those classes, with nobody's code in its place
recognition.py  from a transformers block to a `DecoderBlock` on the same modules
survey.py       which blocks of a decoder can run fused at present, and why the others cannot
decoder.py      the decoder's loop
install.py      sets all this up on a model, with warmup and the report
"""

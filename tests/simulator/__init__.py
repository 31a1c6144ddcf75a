"""A simulator that runs Triton's PTX on a CPU, with numpy. It is test equipment, and not shipped.

    runtime        sends Glowplug's launches here
    compiling      binary -> PTX, cached on disk
    parsing        PTX -> instructions
    execution      launches, branches and divergence
    blocks         the registers of the thread blocks that run together
    global_memory  bounds and alignment checks
    shared_memory  the same, and checks for missing waits, barriers and fences
    outputs        the check that kernels write every element of a result
    instructions/  what each opcode does
    floats         bfloat16, FP8, FP4 and their scales
    coverage       which binaries ran, and how many of their instructions
    comparing      runs the launches of a GPU here too, and compares the results
    job            `python -m tests.simulator`: a whole model, from loading to reloading
    checkpoints    the weights that the job loads
    lockstep       how the job compares a model with the torch back end
    fused_lockstep  the same for a model whose blocks run fused
    planting       plants faults in PTX, for the simulator's own tests

Those tests are the `test_*.py` files here. They run only with `pytest --simulate`.

To add an instruction, write a function under `@instruction(pattern)` from its page in the PTX ISA.

What the simulator cannot show:
- Speed, or anything that the assembler does: it runs PTX, not machine code.
- A GPU's rounding in tensor-core sums and in approximate instructions. It is more exact than both.
- Races between blocks, between the lanes of one warp, or through global memory. Nor a `cp.async`
  that races with another write to the same bytes.
- SM100's `tcgen05`, TMA, mbarriers, atomics and clusters. All of these raise `Unsupported`.
"""

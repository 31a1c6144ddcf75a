"""What the simulator raises."""


class SimulatorError(Exception):
    """The base of all the others."""


class Unsupported(SimulatorError):
    """The PTX holds something that is not simulated. Nothing is ever skipped."""


class KernelFault(SimulatorError):
    """The kernel did something that is an error, or undefined, on a GPU."""


class OutOfBounds(KernelFault):
    """An access outside the tensor that its pointer came from, or outside shared memory."""


class Misaligned(KernelFault):
    """An address that is not a multiple of the size of the access."""


class MissingWait(KernelFault):
    """A use of memory or registers that a `cp.async` or a `wgmma` may still be using."""


class MissingBarrier(KernelFault):
    """Two warps use the same shared memory, one of them writes, and no barrier lies between."""


class MissingFence(KernelFault):
    """A `wgmma` that is not ordered after the writes that it depends on."""


class BeforeGridWait(KernelFault):
    """A thread uses global memory, or ends, before its kernel's `griddepcontrol.wait`."""


class UnwrittenOutput(KernelFault):
    """A result has an element that no kernel wrote."""


class JobFailed(SimulatorError):
    """A whole model ran without a fault, and one of the job's checks did not hold."""

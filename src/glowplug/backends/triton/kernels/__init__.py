"""`@triton.jit` code. It makes no policy decisions.

Helpers read no global constexpr: on Triton 3.6 that makes cache keys depend on compile order.
Their parameters are Triton tensors, which have no useful Python type.
"""

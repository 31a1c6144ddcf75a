"""The fused decoder block. `plan.py` puts the other files' launchers in order.

split.py       the plan of a block that is split over ranks
base.py        what the launchers share
norms.py       the residual addition, the norm and the quantizer in one launch
products.py    chooses the product for several layers that read the same input
product.py     the contract of such a product
joined.py      one launch for one to three Triton layers
separate.py    a launch for each layer, on any back end
attention.py   q/k norm, RoPE, the cache write and attention
gated.py       gate, up and the activation in one launch
activation.py  a dense MLP's activation, where no product does it
mlp.py         a dense MLP: its two products, and the activation between them
experts.py     the experts, after the router
router.py      each token's choice of experts
"""

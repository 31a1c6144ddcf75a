"""The kinds of fusion for a model that is split over ranks.

They run after the other kinds, one after another, and all work on one op. `all_reduce_norm` puts it
into the graph, `sequence_parallel` lets it divide the tokens, and `async_tp` gives it the product
before it.
"""

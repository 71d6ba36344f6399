"""Turns an offline PyTorch model into a Program that computes one hop of it.

`tracing` runs the model at several lengths, called probes, and lines the traces up, which shows
the axis of time. `lowering` then visits each traced call and applies its rule from `rules`. A rule
works on `Signal`s: one hop of a tensor, with its rate, delay and length. `analysis` repeats this
until the hop and the probes suffice, and `verification` compares the result with the model.
"""

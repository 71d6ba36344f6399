"""Finds Python loops over time in traces, and rolls each up into one call.

A trace has no loops, only the calls of every turn in a row. `sites` finds the places in the model
that run more often on a longer input. `pieces` follows the pieces that they cut from a signal until
they are joined again. `turns` checks that all turns are alike, `body` makes one function of them,
and `rolling` puts that in their place. A `needless` loop becomes one pass over the signal instead.
"""

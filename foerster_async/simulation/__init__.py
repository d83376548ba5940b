"""From a `Task` to a `Bank`.

A *row* is one run of the simulator. Workers are handed rows in *chunks*, and finished rows travel
in *pieces* to the *collector*, which is the thread of the caller's process that fills the bank.
"""

"""Turns a simulator into a `Task`.

1. `prober` runs it on plain numbers, which gives its sites. `design` finds its `given` inputs.
2. `tracing` runs it on stand-ins, once for each path, which gives a `Program` of expressions.
3. `verify` compares that program with plain runs, which `coverage` sends down every branch.
4. `assembly` reads the supports, the graph and the symmetries off the program.

`plan` runs a program on batches of rows, `stored` makes it plain data, and `identity` tells whether
a file was made by the same simulator.
"""

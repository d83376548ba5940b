"""Follows a `scan` one reading at a time.

`tracker` is the loop that users iterate, and `readings` turns each reading into a table. Where the
step has densities, `particles` filters it, with the help of `step`, `proposals` and `kernel`.
Otherwise `learned` asks the network.
"""

"""From simulated rows to a `Fitted`.

`train` checks the request, `data` gathers the rows, and `session` builds the network and its
batches (`feed`) and keeps the checkpoint. `fit` is the loop, which source estimation uses too. It
follows a `schedule`, runs the compiled `updates`, and scores its states on the `holdout`. `soap` is
the default optimizer, and `cost` says how many updates training can afford without a budget.
`emulation` spends spare seconds on the rows of an `emulator`.
"""

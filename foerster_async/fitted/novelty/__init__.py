"""Out-of-distribution detection: notices an observation that is unlike anything simulated.

The `detector` runs many small tests, each on a few slots: the range of one slot, occupancy `grids`
over up to three, and linear `regressions` of one on others. A test applies only when all its slots
are observed. Half of the training rows fit the tests. The other half, fully observed, sets one
threshold for all the tests of a kind. A gap only removes tests, so it cannot add false alarms.
"""

FALSE_ALARMS = 0.001
"""The rate that each kind of test is allowed, on fully observed rows."""
CHUNK_VALUES = 2**20
"""The most numbers to work on at once."""
FEW_SLOTS = 8
"""Among up to so many slots, every triple is tested."""

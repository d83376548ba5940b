"""What a user writes: names, supports, distributions and effects, and the driver that runs them."""

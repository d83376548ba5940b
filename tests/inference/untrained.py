"""Models whose networks have their starting weights, which costs no compilation."""

from unittest import mock

import foerster_async as fa
from foerster_async.training import session


async def untrained(model, backend=None, bank=None, rows=600, **options):
    task = model if isinstance(model, fa.Task) else await fa.compile(model, **options)
    with mock.patch.object(session, "carry_on", lambda start, *_: start):
        return await fa.train(
            task,
            backend or fa.backends.Flow(),
            simulations=rows if bank is None else bank,
            holdout=fa.Holdout(simulations=0),
        )

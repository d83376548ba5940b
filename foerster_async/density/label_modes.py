"""Starting points for a model whose few labels are summed out.

In the sum, one setting of the labels may have a broad term that hides the slope towards another's
narrow peak. So the modes are also sought with the labels held at each setting.
"""

from typing import TYPE_CHECKING

import numpy as np

from foerster_async.model.supports import Array
from foerster_async.samplers.modes import peaks_from
from foerster_async.samplers.starts import candidates, spread_of
from foerster_async.samplers.target import Section

if TYPE_CHECKING:
    from foerster_async.density.joint import Joint

FEW_LABELS = 4
"""With more coordinates than this for labels, there are too many settings to try."""
CANDIDATES, MOST_SETTINGS, STARTS_A_SETTING = 64, 16, 3


def modes_given_labels(joint: "Joint", rng: np.random.Generator) -> Array:
    """(modes, other coordinates), for a `joint` in which the labels have coordinates."""
    roles = [joint.unknowns.roles[index] for index in joint.unknowns.labels]
    is_other = np.ones(joint.size, bool)
    for role in roles:
        assert role.columns is not None
        is_other[role.columns[role.placed]] = False
    found = [np.zeros((0, int(is_other.sum())))]
    points = candidates(joint, CANDIDATES, 0, rng).points
    if not len(points):
        return found[0]
    names = [role.site.name for role in roles]
    columns, _ = joint.complete(points, len(points), names, rng)
    settings: dict[str, list[int]] = {}
    for row in range(len(points)):
        settings.setdefault(repr([columns[name][row] for name in names]), []).append(row)
    for rows in list(settings.values())[:MOST_SETTINGS]:
        given = Section(joint, points[rows[0]], is_other)
        starts = points[rows[:STARTS_A_SETTING]][:, is_other]
        starts = starts[given.log_density(starts) > -np.inf]
        if peaks := peaks_from(given, starts, spread_of(points[:, is_other])):
            found.append(peaks.means)
    return np.concatenate(found)

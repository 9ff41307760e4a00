"""Put lines of text in the order in which a person reads them."""

import numpy as np

_SAME_SLANT = np.radians(8)
_SLANTED_SHARE = 0.8
# A box must be this many times as long as it is thick to show which way its text runs.
_ELONGATED = 1.5


def reading_order(boxes: np.ndarray) -> list[int]:
    """Order boxes in rows from the top, and each row from the left. The rows follow the slant of the page.

    Args:
        boxes: `(n, 4, 2)`: the x and y of each box's corners, clockwise from the top left.
    """
    slant = _page_slant(boxes)
    along = boxes @ np.array([np.cos(slant), np.sin(slant)])
    down = boxes @ np.array([-np.sin(slant), np.cos(slant)])
    middle, height = down.mean(axis=1), np.ptp(down, axis=1)
    rows: list[list[int]] = []
    for line in np.argsort(middle, kind="stable").tolist():
        # The smaller height decides, so that one tall box does not draw several rows together.
        if rows and any(middle[line] - middle[other] < min(height[line], height[other]) / 2 for other in rows[-1]):
            rows[-1].append(line)
        else:
            rows.append([line])
    return [line for row in rows for line in sorted(row, key=lambda line: along[line].mean())]


def _page_slant(boxes: np.ndarray) -> float:
    """The angle that nearly all the text shares, or else 0: a chart's tilted labels do not tilt the chart."""
    top, side = boxes[:, 1] - boxes[:, 0], boxes[:, 3] - boxes[:, 0]
    lengths = np.hypot(*top.T)
    elongated = lengths > _ELONGATED * np.hypot(*side.T)
    if not elongated.any():
        return 0.0
    angles, lengths = np.arctan2(top[elongated, 1], top[elongated, 0]), lengths[elongated]
    order = np.argsort(angles)
    median = angles[order][np.searchsorted(lengths[order].cumsum(), lengths.sum() / 2)]
    agrees = abs(angles - median) < _SAME_SLANT
    is_shared = min(agrees.mean(), lengths[agrees].sum() / lengths.sum()) >= _SLANTED_SHARE
    return float(median) if is_shared else 0.0

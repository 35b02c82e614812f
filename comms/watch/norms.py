"""The norms of the tensors that one rank has given to one sum, and which sums hold gradients."""

from dataclasses import dataclass, field

from comms.watch.logged_steps import Stretch
from comms.watch.totals import FIRST_OPTIMIZER_STEP, Site

_LEAST_SHARE = 0.1  # of the largest sum's values, for a line to count as one that sums gradients


@dataclass(slots=True)
class Norms:
    site: Site
    names: tuple[str, ...]  # of each tensor's parameter, or none
    numel: int
    is_half: bool  # in float16
    is_in_backward: bool
    scaler_steps: int | None  # so far, with those that it skipped. None without a `GradScaler`.
    step: int  # as `Steps` numbers it
    stretch: Stretch
    counts: dict[str, int]  # by group: the sums that this rank had started, with this one
    values: list[float] = field(default_factory=list)

    @property
    def logged_step(self) -> int:
        return max(self.stretch.step, (self.scaler_steps or 0) + 1)

    @property
    def group(self) -> str:
        return str(self.site.about["group"])

    def what(self, place: int) -> str:
        """Names one of the tensors."""
        if self.names:
            return f"the gradient of {self.names[place]}"
        about = self.site.about
        source = f" at {about['source']}" if about["source"] else ""
        return f"the input of {about['kind']} on {about['group_name']!r}{source}"


class GradientSites:
    """Tells sums of gradients from those of metrics. Ask it only once a step has ended.

    A sum holds gradients if it has names, or runs in a backward pass. In a job without names, so do
    the lines that sum the largest tensors.
    """

    def __init__(self) -> None:
        self._certain: set[Site] = set()
        self._sizes: dict[Site, int] = {}
        self._has_names, self._largest = False, 0

    def add(self, norms: Norms) -> None:
        if norms.names or norms.is_in_backward:
            self._certain.add(norms.site)
        self._has_names |= bool(norms.names)
        self._sizes[norms.site] = max(self._sizes.get(norms.site, 0), norms.numel)
        self._largest = max(self._largest, norms.numel)

    def __contains__(self, site: Site) -> bool:
        is_large = self._sizes[site] >= _LEAST_SHARE * self._largest
        return site in self._certain or (is_large and not self._has_names)


def optimizer_step(step: int) -> int:
    return step // FIRST_OPTIMIZER_STEP + 1
